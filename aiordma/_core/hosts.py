"""From what people type to addresses that rdma_cm can use."""

import errno
from ipaddress import ip_address

from .._drivers.interface import Driver, IPAddress
from .._errors import RdmaError
from .inventory import describe_nic, nics_to_try
from .runtime import Runtime


async def resolve(runtime: Runtime, host: str, kind: type[RdmaError]) -> list[IPAddress]:
    """IPv4 first, so that a listener and a client given one name agree."""
    if not isinstance(host, str | IPAddress):
        raise TypeError(f"host must be a name or an address, not {type(host).__name__}")
    host = str(host).removeprefix("[").removesuffix("]") or "0.0.0.0"
    try:
        address = ip_address(host)
    except ValueError:
        pass
    else:
        await runtime.checkpoint()
        return [address]
    try:
        found = await runtime.loop.getaddrinfo(host, 0)
    except (OSError, UnicodeError) as error:
        raise kind(
            f"cannot resolve {host!r} ({error}). Check the name, or give an address."
        ) from error
    addresses = dict.fromkeys(ip_address(info[4][0]) for info in found)
    return sorted(addresses, key=lambda address: address.version)


def port_addresses(driver: Driver, nic: str | None) -> list[IPAddress]:
    """The routable addresses of the active ports."""
    return [
        address
        for name in nics_to_try(driver, nic)
        for info in [describe_nic(driver, name)]
        for port in info.ports
        if port.active
        for address in info.addresses[port.number]
    ]


def on_rdma_port(driver: Driver, nic: str | None, loopback: IPAddress) -> IPAddress:
    """The address of a local RDMA port for which `localhost` stands.

    rdma_cm has no route to a loopback address, and a listener bound to one is open to the fabric.
    """
    if driver.routes_loopback:
        return loopback
    candidates = port_addresses(driver, nic)
    if not candidates:
        raise OSError(errno.EADDRNOTAVAIL, "no active RDMA port has an IP address")
    return min(candidates, key=lambda ip: (ip != loopback, ip.version != loopback.version))
