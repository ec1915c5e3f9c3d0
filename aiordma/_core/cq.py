"""Completion queues."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from .._drivers.hot_path import DriverCq
from .._engine import CompletionQueue
from .._errors import ClosedError, RdmaError
from .diagnosis import tearing_down
from .resource import Resource

if TYPE_CHECKING:
    from .device import Device
    from .qp import QP


@dataclass(frozen=True, kw_only=True, slots=True)
class CQStats:
    """A CQ's counters since it was made."""

    completions: int
    events: int
    arms: int


class CQ(CompletionQueue, Resource):
    """A completion queue, from `Device.create_cq`. Closing it closes the QPs that use it.

    Attributes:
        device: The device that it was made on.
        size: Its entries. Each QP reserves `send_depth + recv_depth` of them.
        events_fetched: Events taken from the kernel.
        events_acked: Events acknowledged. The CQ is destroyed only when the two are equal.
    """

    def __init__(self, device: "Device", port: DriverCq, size: int) -> None:
        CompletionQueue.__init__(self, device._adapter.completions, port)
        Resource.__init__(self, device._runtime)
        self.device = device
        self.size = size
        self._port = port
        self._reservations: dict[QP, int] = {}
        self._reserved = 0
        self._has_let_go = False
        device._cqs[self] = None
        device._adapter.cqs[port.handle] = self

    def stats(self) -> CQStats:
        """The counters, which are always on."""
        return CQStats(completions=self._completions, events=self.events_fetched, arms=self._arms)

    def __repr__(self) -> str:
        return f"<CQ of {self.size} entries on {self.device.name}>"

    def _check_room(self, device: "Device", entries: int) -> None:
        """An overrun would kill every QP here, so each slot of each has its entry."""
        if device is not self.device:
            raise ValueError("the CQ belongs to another Device. Pass its device as device=")
        self._check_open()
        if self._cause is not None:
            raise RdmaError(f"the CQ has failed: {self._cause}")
        if entries > self.size - self._reserved:
            raise ValueError(
                f"the QP needs {entries} entries, and the CQ has {self.size - self._reserved} of "
                f"{self.size} left. Make the CQ larger, or lower send_depth and recv_depth"
            )

    def _reserve(self, qp: "QP", entries: int) -> None:
        self._reservations[qp] = entries
        self._reserved += entries

    def _unreserve(self, qp: "QP") -> None:
        if qp in self._reservations:
            self._drain()  # some NICs leave a destroyed QP's entries, which take up room
            self._reserved -= self._reservations.pop(qp)

    async def _wind_down(self) -> None:
        await self.device._close_together(list(self._reservations))

    def _release(self) -> None:
        for qp in list(self._reservations):
            qp.abort()
        self._let_go(ClosedError("the CQ is closed"))
        del self.device._cqs[self]

    def _let_go(self, error: RdmaError) -> None:
        if self._has_let_go:
            return
        self._has_let_go = True
        self._fail(error)
        del self.device._adapter.cqs[self._port.handle]
        if self.events_fetched != self.events_acked:  # destroying it would hang for ever
            raise RdmaError(
                f"{self!r} cannot be destroyed: {self.events_fetched} events were fetched and "
                f"{self.events_acked} acknowledged. Please report this as a bug."
            )
        with tearing_down("a CQ"):
            self._port.destroy()
