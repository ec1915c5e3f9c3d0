"""From what people type to addresses that rdma_cm can use."""

import errno
import os
from ipaddress import ip_address

from .._core import port_addresses
from .._drivers import Driver, IPAddress
from .._errors import RdmaError
from .._runtime import Runtime
from .dispatcher import lane_of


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


async def own_addresses(runtime: Runtime, driver: Driver, nic: str | None) -> list[IPAddress]:
    return await runtime.workers.run(lane_of(driver), lambda: port_addresses(driver, nic))


async def on_rdma_port(
    runtime: Runtime, driver: Driver, nic: str | None, loopback: IPAddress, kind: type[RdmaError]
) -> IPAddress:
    """The address of a local RDMA port for which `localhost` stands.

    rdma_cm has no route to a loopback address, and a listener bound to one is open to the fabric.
    """
    if driver.routes_loopback:
        return loopback
    candidates = await own_addresses(runtime, driver, nic)
    if not candidates:
        raise kind(
            f"{loopback} stands for an address of a local RDMA port, and no active port has one. "
            "Give its network interface an IP address; on InfiniBand, its IPoIB interface."
        ) from OSError(errno.EADDRNOTAVAIL, os.strerror(errno.EADDRNOTAVAIL))
    return min(candidates, key=lambda ip: (ip != loopback, ip.version != loopback.version))
