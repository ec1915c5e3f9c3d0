"""The NIC and the address on which a Ray process listens."""

from ipaddress import ip_address

import ray

from .._cm import addresses_by_nic
from .._core import Device, open_device
from .._drivers import select_driver
from .._runtime import current_runtime


def node_address() -> str:
    """Ray's own address for this node. Before `ray.init`, asking would probe a public one."""
    return str(ray.util.get_node_ip_address()).strip("[]") if ray.is_initialized() else "127.0.0.1"


async def open_on_node(wanted: str | None, node: str) -> tuple[Device, str]:
    """A device and an address of it: the node's own if an RDMA port has that, or else the first.

    Ray's address is often that of a management network, which RDMA cannot use.
    """
    driver, nic = select_driver(wanted)
    if driver.routes_loopback:  # the soft device, which has all the host's addresses
        return await open_device(wanted), node
    nics = await addresses_by_nic(current_runtime(), driver, nic)
    for name, addresses in nics.items():
        if node in map(str, addresses):
            return await open_device(name), node
    device = await open_device(wanted)
    # With no address, `listen` says how to get one.
    return device, str(next(iter(nics.get(device.name, [])), ip_address("127.0.0.1")))
