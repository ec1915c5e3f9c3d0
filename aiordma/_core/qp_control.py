"""A QP's calls that may block: moving it to the error state, disconnecting and destroying it."""

import time
from collections.abc import Sequence
from typing import Protocol

from .._drivers import DriverQp, PortInfo
from .._engine import Link
from .._errors import ClosedError
from .._runtime import Handle, Job, Lane
from .departure import Departure
from .domain import Domain
from .pins import Pin


class CmSide(Protocol):
    """The rdma_cm connection of a QP that has one."""

    needs_fence: bool

    def disconnect(self) -> bool:
        """Begin a graceful disconnect, if one is needed. If True, its end fails the QP."""

    def on_qp_destroyed(self) -> None:
        """The QP is about to be destroyed."""


class QpControl:
    """Makes one QP's blocking calls for the engine, which lies below the worker threads.

    `move_to_error` and `destroy` return at once, and report to the `Link` when they are done.

    Attributes:
        cm: Its rdma_cm connection; None if it is connected by hand.
        departure: How it will leave its SRQ; None if it has none.
    """

    def __init__(
        self, domain: Domain, link: Link, handle: Handle[DriverQp], pool: Pin, port: PortInfo
    ) -> None:
        self.domain = domain
        self.link = link
        self.handle = handle
        self.port = port
        self.cm: CmSide | None = None
        self.departure: Departure | None = None
        self._pool = pool
        domain.links[link] = None
        domain.adapter.links[handle.target.handle] = link

    @property
    def has_cm_id(self) -> bool:
        return self.cm is not None

    @property
    def needs_fence(self) -> bool:
        return self.cm is not None and self.cm.needs_fence

    def was_connected_by_owner(self) -> bool:
        """Whether another library has connected it. Overridden for QPs adopted from pyverbs."""
        return False

    def read_events(self) -> None:
        """Handle the device's asynchronous events now: one may say why the QP has failed."""
        self.domain.adapter.read_events()

    def move_to_error(self) -> None:
        """Start moving the QP to the error state, in which the NIC flushes its posted work."""
        job = Job(self.domain.runtime.reactor, self.handle.target.to_error)
        job.start(self.domain.adapter.lane)
        job.then(lambda: self.link.on_error_state(job.error is None))
        if self.departure is not None:
            self.departure.begin(job)

    def start_closing(self) -> None:
        self.link.start_closing(fence=self.needs_fence)

    def disconnect(self) -> bool:
        """Begin a graceful disconnect, on iWARP. If True, wait for `is_disconnected`."""
        return self.cm is not None and self.cm.disconnect()

    def is_disconnected(self) -> bool:
        return self.link.error is not None

    async def aclose(self, seconds: float) -> None:
        await aclose_links([self.link], seconds)

    def destroy(self, memory: object) -> None:
        """Start destroying the QP. `memory`, which the NIC may touch, is held until it is gone."""
        del self.domain.adapter.links[self.handle.target.handle]
        self.handle.keep = memory
        if self.cm is not None:
            self.cm.on_qp_destroyed()
        if self.departure is not None and self.departure.is_yet_to_begin:
            self.move_to_error()
        self.handle.destroy()
        self._pool.handle.destroy()
        if self.departure is not None and self.domain.adapter.lane is Lane.INLINE:
            self.departure.finish()
        self.handle.job.then(self._on_destroyed)

    def finish_destroying(self) -> None:
        """After `destroy`: block until the QP is gone."""
        self.handle.finish()

    def _on_destroyed(self) -> None:
        del self.domain.links[self.link]
        if self.departure is not None:
            self.departure.on_qp_destroyed()
        self.link.on_destroyed()


async def aclose_links(links: Sequence[Link], seconds: float | None = None) -> None:
    """Close QPs in good order: wait for their sends, disconnect them, and destroy them.

    Each step has one deadline for all the QPs. The sends get `seconds`; by default, like the
    disconnects, the longest `cancel_grace`.
    """
    links = [link for link in links if not link.is_destroyed]
    grace = max((link.cancel_grace for link in links), default=0)
    for link in links:
        link.control.start_closing()
    deadline = time.monotonic() + (grace if seconds is None else seconds)
    for link in links:
        await link.progress.until(link.has_sent_all, seconds=_left_until(deadline))

    deadline = time.monotonic() + grace
    for link in [link for link in links if link.control.disconnect()]:
        await link.progress.until(link.control.is_disconnected, seconds=_left_until(deadline))

    for link in links:
        link.destroy_soon(ClosedError("the QP was closed with this work under way"))
    for link in links:
        if not link.control.handle.may_hang:
            await link.progress.until(lambda: link.is_destroyed)  # noqa: B023


def _left_until(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0)
