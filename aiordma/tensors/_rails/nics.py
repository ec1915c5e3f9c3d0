"""A link's devices, and the arguments that `connect_rails` and `listen_rails` share."""

from collections.abc import Iterable, Mapping
from typing import Any

from ..._core import Device, domain_of, open_on
from ..._drivers import IPAddress, select_driver
from ..._engine import Lock
from ..._errors import ClosedError
from ..._pipe import MessageSettings
from ..._runtime import Runtime, ownership_of
from .wire import FRAME_BYTES, MAX_RAILS, SERVICE

BUSY_POLL = 0.004  # longer than the largest slice takes at 100 Gb/s


class Nic:
    """One link's `Device` on a NIC: the user's, or its own, which it opens again after a removal.

    A rail that rejoins is on the same `Device`, so what was registered stays usable.

    Attributes:
        last_device: The newest, even if it has failed.
    """

    def __init__(self, runtime: Runtime, given: Device | str) -> None:
        self.name = given.name if isinstance(given, Device) else given
        self._runtime = runtime
        self._is_own = not isinstance(given, Device)
        self.last_device = given if isinstance(given, Device) else None
        self._is_closed = False
        self._opening = Lock(runtime.reactor)

    @property
    def device(self) -> Device | None:
        """None unless it is usable."""
        if self.last_device is None or domain_of(self.last_device).error is not None:
            return None
        return self.last_device

    async def open(self) -> Device:
        """The device, opened if need be. Its ports may be down. Raises `RdmaError`."""
        if (turn := self._opening.acquire()) is not None:
            await turn
        try:
            if self._is_own and self.device is None and not self._is_closed:
                new = await open_on(self._runtime, select_driver(self.name)[0], self.name, 1)
                ownership_of(new).give_to_library()
                old, self.last_device = self.last_device, new
                if old is not None:
                    old.abort()
        finally:
            self._opening.release()
        if self._is_closed:
            self.abort()
            raise ClosedError("the rails are closed")
        assert self.last_device is not None
        domain_of(self.last_device).check_usable()
        return self.last_device

    async def flush(self) -> None:
        if self._is_own and self.last_device is not None:
            await ownership_of(self.last_device).flush()

    def abort(self) -> None:
        self._is_closed = True
        if self._is_own and self.last_device is not None:
            self.last_device.abort()


def checked_hosts(hosts: Any) -> list[str]:
    """A list, one host, or text with commas between."""
    if isinstance(hosts, str):
        hosts = [host.strip() for host in hosts.split(",") if host.strip()] or [""]
    hosts = _listed("hosts", hosts, (str, IPAddress))
    return list(map(str, hosts))


def checked_devices(devices: Any) -> list[Device | str]:
    if isinstance(devices, str):
        devices = [name.strip() for name in devices.split(",")]
    listed = _listed("devices", devices, (str, Device))
    for device in listed:
        if isinstance(device, Device):
            domain_of(device).check_usable()
        elif select_driver(device)[1] != device:
            raise ValueError(f"devices must name NICs, such as mlx5_0, not {device!r}")
    return listed


def _listed(name: str, given: Any, kinds: Any) -> list[Any]:
    values = list(given) if isinstance(given, Iterable) else [given]
    for value in values:
        if not isinstance(value, kinds):
            raise TypeError(f"{name} cannot hold {type(value).__name__}")
    if not 0 < len(values) <= MAX_RAILS:
        raise ValueError(f"{name} must have 1 to {MAX_RAILS} entries, not {len(values)}")
    return values


def settings_for(options: Mapping[str, Any]) -> tuple[MessageSettings, int]:
    """Each rail's settings, and the link's `max_size`."""
    if options.get("cq") is not None:
        raise ValueError("rails take no cq=, as a CQ belongs to one device")
    if "device" in options:
        raise TypeError("rails take devices=, a list, and not device=")
    max_size = MessageSettings(options).limits.max_size
    options = {"busy_poll": BUSY_POLL, **options, "max_size": FRAME_BYTES}
    return MessageSettings(options, SERVICE, FRAME_BYTES), max_size
