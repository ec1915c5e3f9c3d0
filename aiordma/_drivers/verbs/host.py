"""What the host's settings and network interfaces mean for a NIC."""

import re
import resource
from collections.abc import Iterable
from ipaddress import ip_address
from pathlib import Path
from typing import NamedTuple

from ..interface import Gid, GidType, IPAddress, best_first

_CAP_IPC_LOCK = 1 << 14
_LOCALHOST = {ip_address("127.0.0.1"), ip_address("::1")}


class Interface(NamedTuple):
    """A network interface of this namespace."""

    is_up: bool
    hardware_address: bytes
    addresses: list[IPAddress]


def locked_memory_limit() -> int | None:
    """None if there is none, or this process may exceed it."""
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    return None if limit == resource.RLIM_INFINITY or may_exceed_locked_memory_limit() else limit


def may_exceed_locked_memory_limit() -> bool:
    """CAP_IPC_LOCK counts only in the first user namespace, which maps every id."""
    try:
        effective = re.search(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())
        ids = Path("/proc/self/uid_map")
        is_first = not ids.exists() or ids.read_text().split() == ["0", "0", "4294967295"]
    except OSError:  # out of fds, or no /proc
        return False
    return bool(is_first and effective and int(effective[1], 16) & _CAP_IPC_LOCK)


def without_neighbours(gids: list[Gid], interfaces: Iterable[Interface]) -> list[Gid]:
    """The kernel also lists the GIDs of other network namespaces, such as other pods'."""
    ours = {address for interface in interfaces for address in interface.addresses}
    return [
        gid
        for gid in gids
        if gid.type is GidType.IB or gid.ip.is_link_local or gid.ip.is_loopback or gid.ip in ours
    ]


def addresses_of(gids: list[Gid], interfaces: Iterable[Interface]) -> list[IPAddress]:
    """A port's routable addresses. `localhost` is none: to rdma_cm it means every address."""
    found = [gid.ip for gid in best_first(gids) if gid.type is not GidType.IB]
    for interface in interfaces:
        if interface.is_up and any(_is_on(interface, gid) for gid in gids):
            found += sorted(interface.addresses, key=lambda address: address.version)
    return [one for one in dict.fromkeys(found) if not (one.is_link_local or one in _LOCALHOST)]


def _is_on(interface: Interface, gid: Gid) -> bool:
    """As the kernel matches them: an IPoIB interface's address ends with its port's GID, and an
    iWARP port's GID begins with its interface's address."""
    hardware = interface.hardware_address
    return gid.type is GidType.IB and gid.raw in (hardware[4:], hardware + bytes(10))
