"""Shared receive queues."""

import copy
import mmap
from contextlib import ExitStack
from typing import TYPE_CHECKING

from .._arguments import byte_count, whole_number
from .._drivers import DriverSrq
from .._engine import Lock, SharedRecvQueue
from .._errors import ClosedError, RdmaError, UnsupportedError
from .._runtime import Handle, Resource, ownership_of
from .cq import CQ, CqState, create_cq, state_of
from .departure import Departure
from .diagnosis import explained
from .domain import Domain
from .pins import Pin, whole_pages
from .qp_control import aclose_links

if TYPE_CHECKING:
    from .device import Device

MAX_DEPTH = 1 << 16
QPS_ON_FIRST_CQ = 8


class SrqState(SharedRecvQueue):
    """The inside of an `SRQ`.

    Attributes:
        cqs: Those that have reserved entries for its receives.
        departures: One for each QP that may still take a receive.
        error: Why it cannot be used any more; None while it can.
    """

    def __init__(
        self,
        domain: Domain,
        handle: Handle[DriverSrq],
        ring: memoryview,
        pin: Pin,
        *,
        depth: int,
        slot_size: int,
    ) -> None:
        super().__init__(handle.target, depth, slot_size, ring, pin.lkeys[0])
        self.domain = domain
        self.handle = handle
        self.pin = pin
        self.cqs: set[CqState] = set()
        self.departures: dict[Departure, None] = {}
        self.error: RdmaError | None = None

    def check_usable(self, domain: Domain) -> None:
        if domain is not self.domain:
            raise ValueError("the SRQ belongs to another Device. Pass its device as device=")
        if self.error is not None:
            raise copy.copy(self.error)

    def recover(self) -> None:
        if self.domain.context.srq_traits.drops_partial_receives:
            self.recover_lost()

    def destroy(self, error: RdmaError) -> None:
        """The NIC's SRQ goes once its QPs have, and then the ring."""
        self.error = error
        if self.handle.is_doomed:
            return
        self.stop()
        self.domain.adapter.srqs.pop(self.handle.target.handle, None)
        self.handle.destroy()
        self.pin.handle.destroy()
        for departure in list(self.departures):
            departure.release()
        while self.cqs:
            self.cqs.pop().release_srq(self)


class SRQ(Resource):
    """A shared receive queue, from `Device.create_srq`. Closing it closes the QPs that use it.

    QPs made with `srq=` take their receives from it, and pin none of their own.

    Attributes:
        device: The device that it was made on.
        depth: The receives that it keeps posted.
        recv_size: The largest message that its QPs take.
    """

    def __init__(self, device: "Device", state: SrqState) -> None:
        super().__init__(state.domain.runtime)
        self.device = device
        self.depth = state.depth
        self.recv_size = state.slot_size
        self._state = state
        self._cqs: list[CQ] = []  # for the QPs that are given none
        self._adding_cq = Lock(self._runtime.reactor)
        self._ownership.depend_on(ownership_of(device))
        state.on_failure = self._ownership.fail  # type: ignore[method-assign]
        state.domain.adapter.srqs[state.handle.target.handle] = self._ownership

    def __repr__(self) -> str:
        return f"<SRQ of {self.depth} receives of {self.recv_size} bytes on {self.device.name}>"

    async def _flush(self, after_error: bool) -> None:
        links = self._state.domain.links
        await aclose_links([link for link in links if link.ownership in self._ownership.dependents])

    def _fail(self, error: RdmaError) -> None:
        self._state.destroy(self._state.error or error)

    def _destroy(self) -> None:
        self._state.destroy(ClosedError("the SRQ is closed"))


def srq_state_of(srq: SRQ) -> SrqState:
    return srq._state  # noqa: SLF001 (a plain name would be public)


async def create_srq(device: "Device", domain: Domain, depth: int, recv_size: int | str) -> SRQ:
    if not domain.capabilities.shared_receive_queues:
        raise UnsupportedError(
            f"{device.name} has no shared receive queues. Give each QP its own receives, with a "
            "small recv_depth and recv_size; device.capabilities.shared_receive_queues tells."
        )
    depth = whole_number("depth", depth, 1, min(domain.context.srq_traits.max_depth, MAX_DEPTH))
    slot_size = byte_count("recv_size", recv_size, 1, 1 << 30)
    ring = memoryview(whole_pages(-(-depth * slot_size // mmap.PAGESIZE) * mmap.PAGESIZE))
    pin = domain.pins.for_pool(ring)
    workers, lane = domain.runtime.workers, domain.adapter.lane
    handle = Handle[DriverSrq](workers, lane, "an SRQ", domain.pd, pin.handle)

    def make() -> DriverSrq:
        pin.register()
        return domain.pd.target.create_srq(depth)

    with ExitStack() as undo:
        undo.callback(pin.handle.destroy)
        undo.callback(handle.destroy)
        with explained(f"creating an SRQ of {depth} receives", domain.context):
            await handle.create(make)
        domain.check_usable()
        state = SrqState(domain, handle, ring, pin, depth=depth, slot_size=slot_size)
        srq = SRQ(device, state)
        undo.callback(srq.abort)
        state.fill()
        state.check_usable(domain)
        undo.pop_all()
    return srq


async def add_cq(srq: SRQ, send_entries: int) -> CQ:
    """Make a CQ that the SRQ owns, with room for all its receives and for that many sends."""
    state = srq_state_of(srq)
    cq = await create_cq(srq.device, state.domain, srq.depth + send_entries)
    if state.error is not None:
        cq.abort()
        state.check_usable(state.domain)
    ownership_of(srq).own(ownership_of(cq))
    return cq


async def cq_with_room(srq: SRQ, send_depth: int) -> CQ:
    """One of the SRQ's own CQs. Each needs an entry for every receive, so QPs share them."""
    cqs, lock = srq._cqs, srq._adding_cq  # noqa: SLF001 (plain names would be public)
    if (turn := lock.acquire()) is not None:
        await turn
    try:
        for cq in cqs:
            if state_of(cq).error is None and state_of(cq).unreserved >= send_depth:
                return cq
        so_far = sum(cq.size - srq.depth for cq in cqs)
        most = srq.device.capabilities.cq_size - srq.depth
        entries = max(send_depth, min(max(QPS_ON_FIRST_CQ * send_depth, so_far), most))
        cqs.append(await add_cq(srq, entries))
        return cqs[-1]
    finally:
        lock.release()
