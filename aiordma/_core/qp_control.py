"""A QP's calls that may block: moving it to the error state, disconnecting and destroying it."""

import time
from collections.abc import Sequence
from typing import Protocol

from .._drivers import DriverQp, PortInfo
from .._engine import Link
from .._errors import ClosedError
from .._runtime import Handle, Job
from .domain import Domain
from .pins import Pin


class CmSide(Protocol):
    """The rdma_cm connection of a QP that has one."""

    needs_fence: bool

    def disconnect(self) -> bool:
        """Begin an orderly close. True if the QP will fail when it is complete."""

    def on_qp_destroyed(self) -> None:
        """The QP is about to be destroyed."""


class QpControl:
    """The engine calls this, and the answers go to the `Link`."""

    def __init__(
        self, domain: Domain, link: Link, handle: Handle[DriverQp], pool: Pin, port: PortInfo
    ) -> None:
        self.domain = domain
        self.link = link
        self.handle = handle
        self.port = port
        self.cm: CmSide | None = None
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
        """Only a borrowed QP can be connected behind our back."""
        return False

    def read_events(self) -> None:
        """An asynchronous event may say why the QP has failed."""
        self.domain.adapter.read_events()

    def move_to_error(self) -> None:
        job = Job(self.domain.runtime.reactor, self.handle.target.to_error)
        job.start(self.domain.adapter.lane)
        job.then(lambda: self.link.on_error_state(job.error is None))

    def start_closing(self) -> None:
        self.link.start_closing(fence=self.needs_fence)

    def disconnect(self) -> bool:
        """True if `is_disconnected` is worth waiting for."""
        return self.cm is not None and self.cm.disconnect()

    def is_disconnected(self) -> bool:
        return self.link.error is not None

    async def shut_down(self, seconds: float) -> None:
        await shut_down([self.link], seconds)

    def destroy(self, memory: object) -> None:
        """`memory` is what the NIC may touch until the QP has gone."""
        del self.domain.adapter.links[self.handle.target.handle]
        self.handle.keep = memory
        if self.cm is not None:
            self.cm.on_qp_destroyed()
        self.handle.destroy()
        self._pool.handle.destroy()
        self.handle.job.then(self._on_destroyed)

    def finish_destroying(self) -> None:
        self.handle.finish()

    def _on_destroyed(self) -> None:
        del self.domain.links[self.link]
        self.link.on_destroyed()


async def shut_down(links: Sequence[Link], seconds: float | None = None) -> None:
    """Close QPs in good order, side by side, so that the wait is one grace and not many.

    What they have sent has `seconds` to arrive; by default, the longest `cancel_grace`.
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
