"""Completion queues."""

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING

from .._arguments import whole_number
from .._drivers import DriverCq
from .._engine import CompletionQueue, Link
from .._errors import ClosedError, RdmaError
from .._runtime import Handle, Resource, ownership_of
from .diagnosis import explained
from .domain import Domain
from .qp_control import aclose_links

if TYPE_CHECKING:
    from .departure import Departure
    from .device import Device
    from .srq import SrqState


@dataclass(frozen=True, kw_only=True, slots=True)
class CQStats:
    """A CQ's counters since it was made."""

    completions: int
    events: int
    arms: int


class CqState(CompletionQueue):
    """The inside of a `CQ`: the drain, and the entries that its QPs have reserved."""

    def __init__(self, domain: Domain, handle: Handle[DriverCq], size: int) -> None:
        super().__init__(domain.adapter.completions, handle.target)
        self.domain = domain
        self.handle = handle
        self.size = self.unreserved = size
        self.reservations: dict[Link, int] = {}
        self.shared: set[SrqState] = set()  # each has reserved its depth
        self.departures: dict[Link, Departure] = {}  # of QPs that are leaving their SRQs
        self.is_closed = False
        domain.adapter.cqs[handle.target.handle] = self

    def check_room(self, domain: Domain, entries: int, srq: "SrqState | None" = None) -> None:
        """Raise unless `entries` are unreserved. One entry per queue slot prevents overruns.

        An SRQ's slots count once, however many QPs use it.
        """
        if domain is not self.domain:
            raise ValueError("the CQ belongs to another Device. Pass its device as device=")
        if srq is not None and srq not in self.shared:
            entries += srq.depth
        if entries > self.unreserved:
            self._finish_departures()
        self.check_usable()
        if entries > self.unreserved:
            raise ValueError(
                f"the QP needs {entries} entries, and the CQ has {self.unreserved} of "
                f"{self.size} left. Make the CQ larger, or lower send_depth and "
                + ("recv_depth" if srq is None else "the SRQ's depth")
            )

    def check_usable(self) -> None:
        if self.is_closed:
            raise ClosedError("the CQ is closed")
        if self.error is not None:
            raise RdmaError(f"the CQ has failed: {self.error}")

    def reserve(self, link: Link, entries: int) -> None:
        self.reservations[link] = self.reservations.get(link, 0) + entries
        self.unreserved -= entries

    def release(self, link: Link) -> None:
        if (departure := self.departures.get(link)) is not None:  # its sends are being flushed
            departure.on_done = functools.partial(self.release, link)
        elif link in self.reservations:
            self.drain()  # some NICs leave a destroyed QP's entries, which take up room
            self.unreserved += self.reservations.pop(link)

    def reserve_srq(self, srq: "SrqState") -> None:
        """Until the SRQ is closed."""
        if srq not in self.shared:
            self.shared.add(srq)
            srq.cqs.add(self)
            self.attach_srq(srq)
            self.unreserved -= srq.depth

    def release_srq(self, srq: "SrqState") -> None:
        self.drain()
        self.shared.remove(srq)
        self.detach_srq(srq)
        self.unreserved += srq.depth

    def _finish_departures(self) -> None:
        for departure in list(self.departures.values()):
            departure.finish()

    def fail(self, error: RdmaError) -> None:
        """Receives that completed here are lost with it, so the SRQs that it serves fail too."""
        super().fail(error)
        for srq in list(self.shared):
            if self.is_closed:
                srq.cqs.discard(self)
            else:
                srq.on_failure(error)

    def destroy(self, error: RdmaError) -> None:
        if self.handle.is_doomed:
            return
        self._finish_departures()
        self.fail(error)
        self.domain.adapter.cqs.pop(self.handle.target.handle, None)
        self.handle.destroy()


class CQ(Resource):
    """A completion queue, from `Device.create_cq`. Closing it closes the QPs that use it.

    Attributes:
        device: The device that it was made on.
        size: Its entries. Each QP reserves `send_depth + recv_depth` of them. One on an SRQ
            reserves `send_depth`, and the SRQ its `depth`, once.
    """

    def __init__(self, device: "Device", state: CqState) -> None:
        super().__init__(state.domain.runtime)
        self.device = device
        self.size = state.size
        self._state = state
        self._ownership.depend_on(ownership_of(device))

    @property
    def events_fetched(self) -> int:
        """Events taken from the kernel."""
        return self._state.events_fetched

    @property
    def events_acked(self) -> int:
        """Those that the device counts as acknowledged. It is destroyed only when all are."""
        return self._state.events_fetched - self._state.handle.target.unacked

    def stats(self) -> CQStats:
        """The counters, which are always on."""
        state = self._state
        return CQStats(completions=state.completions, events=state.events_fetched, arms=state.arms)

    def __repr__(self) -> str:
        return f"<CQ of {self.size} entries on {self.device.name}>"

    async def _flush(self, after_error: bool) -> None:
        await aclose_links([link for link in self._state.reservations if link.has_qp])

    def _fail(self, error: RdmaError) -> None:
        self._state.destroy(error)

    def _destroy(self) -> None:
        self._state.is_closed = True
        self._state.destroy(ClosedError("the CQ is closed"))


def state_of(cq: CQ) -> CqState:
    return cq._state  # noqa: SLF001 (a plain name would be public)


async def create_cq(device: "Device", domain: Domain, size: int) -> CQ:
    size = whole_number("a CQ's size", size, 1, domain.capabilities.cq_size)
    adapter = domain.adapter
    handle = Handle[DriverCq](domain.runtime.workers, adapter.lane, "a CQ", adapter.channel_handle)
    with explained(f"creating a CQ of {size} entries", domain.context):
        await handle.create(lambda: domain.context.create_cq(size, adapter.channel))
    if domain.error is not None:
        handle.destroy()
        domain.check_usable()
    return CQ(device, CqState(domain, handle, size))
