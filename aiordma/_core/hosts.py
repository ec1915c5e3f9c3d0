"""From what people type to addresses that rdma_cm can use."""

from ipaddress import ip_address

from .._drivers.interface import Driver, GidType, IPAddress
from .._errors import RdmaError
from .address import best_first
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
    """The routable addresses of the active RoCE ports."""
    return [
        gid.ip
        for name in nics_to_try(driver, nic)
        for info in [describe_nic(driver, name)]
        for port in info.ports
        for gid in best_first(info.gids[port.number])
        if port.active and gid.type is not GidType.IB and not gid.ip.is_link_local
    ]


def on_rdma_port(driver: Driver, nic: str | None, loopback: IPAddress) -> IPAddress:
    """RoCE has no route through `lo`, so `localhost` means an address of a local RDMA port."""
    if driver.routes_loopback:
        return loopback
    candidates = port_addresses(driver, nic)
    return min(candidates, key=lambda ip: ip.version != loopback.version, default=loopback)
