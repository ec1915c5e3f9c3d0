"""How a QP leaves its SRQ without taking any of the SRQ's receives with it."""

import select
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .._drivers import DriverQp
from .._engine import Link, SrqMember
from .._loops import Cancellable
from .._runtime import Handle, Job, Lane

if TYPE_CHECKING:
    from .cq import CqState
    from .srq import SrqState

LAST_WQE_SECONDS = 1.0
BLOCKING_SECONDS = 0.05  # the same wait, for a caller that blocks the loop


class Departure(Handle[Any]):
    """Keeps a QP from being destroyed until every receive that it took has been polled.

    Some NICs delete a destroyed QP's completions, and the SRQ would never learn that those slots
    are free. So the QP is moved to the error state, its last-WQE event is awaited, and its CQ is
    drained. Until then this is a user of the QP's handle.

    Attributes:
        member: The QP's place on the SRQ.
        on_done: Called once that is over.
    """

    def __init__(self, srq: "SrqState", cq: "CqState", link: Link, qp: Handle[DriverQp]) -> None:
        self._adapter = adapter = srq.domain.adapter
        super().__init__(adapter.runtime.workers, Lane.INLINE, "a QP's place on an SRQ", qp)
        self.member = SrqMember(srq, cq, qp.target.qp_num)
        self.on_done: Callable[[], object] | None = None
        self._srq, self._cq, self._link, self._qp = srq, cq, link, qp
        self._thread = threading.get_ident()
        self._to_error: Job[None] | None = None
        self._timer: Cancellable | None = None
        self._awaits_event = adapter.context.srq_traits.reports_last_wqe
        adapter.last_wqe_handlers[qp.target.handle] = self._on_last_wqe
        srq.departures[self] = None
        srq.recover()

    @property
    def is_yet_to_begin(self) -> bool:
        return self._to_error is None and not self.is_doomed

    def begin(self, to_error: Job[None]) -> None:
        """`to_error` is moving the QP to the error state."""
        if not self.is_doomed:
            self._to_error = to_error
            self._cq.departures[self._link] = self
            to_error.then(self._advance)

    def _on_last_wqe(self) -> None:
        self._awaits_event = False
        if self._to_error is None:  # the NIC has failed it, and a completion may say why
            self._cq.drain()
        elif self._to_error.is_done:
            self._advance()

    def _is_waiting(self) -> bool:
        assert self._to_error is not None
        is_gone = self._to_error.error is not None or self._adapter.is_removed
        return self._awaits_event and not (self.is_doomed or is_gone)

    def _advance(self) -> None:
        loop = self._adapter.runtime.loop
        if self.is_doomed:
            return
        if self._is_waiting():
            self._timer = self._timer or loop.call_later(LAST_WQE_SECONDS, self._on_last_wqe)
        elif self._cq.drain():
            self.release()
        else:
            loop.call_soon(self._advance)

    def finish(self, *, hanging: bool = False) -> None:
        """Do it all now, blocking. Only the loop's thread may poll, so any other does nothing."""
        is_ours = self._thread == threading.get_ident() or self._adapter.runtime.loop.is_current()
        if self.is_doomed or self._to_error is None or not is_ours:
            return
        self._to_error.run()
        deadline = time.monotonic() + BLOCKING_SECONDS
        while self._is_waiting() and self._read_events(deadline):
            pass
        self._cq.drain()
        self.release()

    def _read_events(self, deadline: float) -> bool:
        """Wait for the device's events, and handle them. False if none came in time."""
        fd, seconds = self._adapter.context.async_fd, deadline - time.monotonic()
        if fd < 0 or seconds <= 0:
            return False
        poller = select.poll()
        poller.register(fd, select.POLLIN)
        has_events = bool(poller.poll(seconds * 1000))
        self._adapter.read_events()
        return has_events

    def release(self) -> None:
        """Let the QP be destroyed."""
        if self.is_doomed:
            return
        del self._adapter.last_wqe_handlers[self._qp.target.handle]
        del self._srq.departures[self]
        self._cq.departures.pop(self._link, None)
        if self._timer is not None:
            self._timer.cancel()
        self.destroy()
        self.member.end()
        on_done, self.on_done = self.on_done, None
        if on_done is not None:
            on_done()

    def on_qp_destroyed(self) -> None:
        if self._cq.drain():  # some NICs leave a destroyed QP's entries
            self.member.leave()
            self._srq.recover()
        else:
            self._adapter.runtime.loop.call_soon(self.on_qp_destroyed)
