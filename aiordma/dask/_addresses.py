"""`rdma://` addresses, and which of ours to give out."""

import socket
from collections.abc import Iterator
from ipaddress import ip_address
from pathlib import Path

import psutil
from distributed.comm.addressing import unparse_host_port

from .._core.hosts import port_addresses
from .._core.inventory import nics_to_try
from .._drivers import select_driver, verbs_driver
from .._drivers.interface import IPAddress
from .._errors import RdmaError

PREFIX = "rdma://"


def address_of(host: str, port: int) -> str:
    return f"{PREFIX}{unparse_host_port(host, port)}"


def own_host(device: str | None, like: str) -> str:
    """An address of a local RDMA port, of the same IP version as `like` if there is one.

    Dask's own way, asking for the route to a public address, would find the wrong network.
    """
    driver, nic = select_driver(device)
    candidates = port_addresses(driver, nic)
    if driver is verbs_driver:
        candidates += _interface_addresses(nics_to_try(driver, nic))
    if not candidates:
        raise RdmaError(
            "no active RDMA port has an IP address. Give one an address, "
            "or name it to Dask with --host or --interface."
        )
    version = ip_address(like).version
    return str(min(candidates, key=lambda address: address.version != version))


def _interface_addresses(nics: list[str]) -> Iterator[IPAddress]:
    """An InfiniBand port's GIDs are not IP addresses; its IPoIB interface has those."""
    addresses, states = psutil.net_if_addrs(), psutil.net_if_stats()
    for nic in nics:
        for interface in sorted(Path("/sys/class/infiniband", nic).glob("device/net/*")):
            if interface.name not in states or not states[interface.name].isup:
                continue
            for entry in addresses.get(interface.name, ()):
                if entry.family in (socket.AF_INET, socket.AF_INET6):
                    address = ip_address(entry.address)
                    if not address.is_link_local:
                        yield address
