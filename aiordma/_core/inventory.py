"""What devices the host has."""

from dataclasses import dataclass, field

from .._drivers import (
    Capabilities,
    Driver,
    Gid,
    IPAddress,
    PortInfo,
    host_has_rdma,
    soft_driver,
    verbs_driver,
)
from .._errors import RdmaError
from .diagnosis import explained


@dataclass(frozen=True, kw_only=True, slots=True)
class DeviceInfo:
    """A device, as `list_devices` found it.

    Attributes:
        name: What to pass as `device=`.
        soft: Whether this is aiordma's own soft device, which is not RDMA.
        ports: The state of each port.
        gids: Each port's GID table, by port number.
        addresses: The IP addresses by which each port is reached, best first.
        capabilities: What it can do.
    """

    name: str
    soft: bool
    ports: tuple[PortInfo, ...]
    gids: dict[int, list[Gid]]
    # Pickles of the first release lack these two, and must still print and compare.
    addresses: dict[int, list[IPAddress]] = field(default_factory=dict, repr=False, compare=False)
    capabilities: Capabilities = field(default=None, repr=False, compare=False)  # type: ignore[assignment]


def describe_nic(driver: Driver, name: str) -> DeviceInfo:
    with explained(f"querying {name}"):
        context = driver.open(name, None)
        try:
            numbers = range(1, context.capabilities.ports + 1)
            return DeviceInfo(
                name=name,
                soft=driver is not verbs_driver,
                ports=tuple(context.query_port(number) for number in numbers),
                gids={number: context.query_gids(number) for number in numbers},
                addresses={number: context.query_addresses(number) for number in numbers},
                capabilities=context.capabilities,
            )
        finally:
            context.destroy()


def _names(driver: Driver) -> list[str]:
    with explained("listing the RDMA devices"):
        return driver.nic_names()


def nics_to_try(driver: Driver, wanted: str | None) -> list[str]:
    names = _names(driver)
    if not names:
        raise RdmaError(
            "libibverbs finds no RDMA device. `aiordma doctor` says what is missing; "
            "to run without one, set AIORDMA_DEVICE=soft."
        )
    if wanted is not None and wanted not in names:
        raise RdmaError(f"there is no RDMA device {wanted!r}. This host has {', '.join(names)}.")
    return names if wanted is None else [wanted]


def port_addresses(driver: Driver, nic: str | None) -> list[IPAddress]:
    """The routable addresses of the active ports. It opens each NIC, so it may block."""
    return [
        address
        for name in nics_to_try(driver, nic)
        for info in [describe_nic(driver, name)]
        for port in info.ports
        if port.active
        for address in info.addresses[port.number]
    ]


def list_devices() -> list[DeviceInfo]:
    """The host's RDMA devices, and last the soft one. Needs no event loop.

    Raises:
        RdmaError: The kernel has a device, but libibverbs is missing or cannot open it.
    """
    names = _names(verbs_driver) if host_has_rdma() else []
    real = [describe_nic(verbs_driver, name) for name in names]
    return [*real, describe_nic(soft_driver(), "soft")]
