"""Which of this host's NICs can reach an address."""

import socket
import sys
from contextlib import suppress
from ipaddress import IPv4Network, IPv6Network, ip_address, ip_network
from pathlib import Path

from .._core import describe_nic, explained
from .._drivers import Driver, IPAddress
from .._runtime import Runtime
from .dispatcher import lane_of

ROUTES = Path("/proc/net/route")

Addresses = dict[str, list[IPAddress]]  # by NIC


async def addresses_by_nic(runtime: Runtime, driver: Driver, nic: str | None) -> Addresses:
    """Those of every port, best first, for one NIC or for all."""

    def find() -> Addresses:
        with explained("listing the RDMA devices"):
            names = [name for name in driver.nic_names() if nic in (None, name)]
        found = [describe_nic(driver, name) for name in names]
        return {one.name: [ip for port in one.addresses.values() for ip in port] for one in found}

    return await runtime.workers.run(lane_of(driver), find)


def nics_toward(peer: IPAddress, own: Addresses) -> list[str]:
    """The NIC that has that address; or those on its subnet; or the one that its route takes.

    The route alone would give one NIC for all the peers on a subnet. Failing all, the first NIC.
    """
    subnet = _subnet_of(peer)
    return (
        [nic for nic in own if peer in own[nic]]
        or [nic for nic in own if any(ip in subnet for ip in own[nic])]
        or [nic for source in _sources_for(peer) for nic in own if source in own[nic]]
        or sorted(own, key=lambda nic: not own[nic])[:1]
    )


def _subnet_of(peer: IPAddress) -> IPv4Network | IPv6Network:
    """The smallest one that is reached with no gateway; or only the address itself."""
    if peer.version == 6:
        return IPv6Network((int(peer), 64), strict=False)
    subnets = []
    with suppress(OSError):
        for line in ROUTES.read_text().splitlines()[1:]:
            _, start, gateway, _, _, _, _, mask, *_ = line.split()
            if not int(gateway, 16) and int(mask, 16):
                subnets.append(IPv4Network(f"{_ipv4(start)}/{_ipv4(mask)}", strict=False))
    around = [subnet for subnet in subnets if peer in subnet]
    return max(around, key=lambda subnet: subnet.prefixlen) if around else ip_network(peer)


def _ipv4(text: str) -> IPAddress:
    return ip_address(int(text, 16).to_bytes(4, sys.byteorder))


def _sources_for(peer: IPAddress) -> list[IPAddress]:
    """The source address of its route, if it has one. Connecting a UDP socket sends nothing."""
    family = socket.AF_INET if peer.version == 4 else socket.AF_INET6
    with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((str(peer), 9))
        return [ip_address(probe.getsockname()[0])]
    return []
