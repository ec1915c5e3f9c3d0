"""Making a listener's QPs share their memory, once it has many."""

import functools
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from .._engine import BLOCK_BYTES, Lock
from .._errors import RdmaError
from .._runtime import Hooks, Ownership, current_runtime, ownership_of
from .cq import CQ, state_of
from .domain import Domain
from .options import QPSettings
from .qp import QP
from .qp_setup import create_qp
from .srq import SRQ, add_cq, create_srq, srq_state_of

if TYPE_CHECKING:
    from .device import Device

UNPOOLED = 8  # so few QPs pin less with their own rings than with an SRQ
STAGING_BYTES = 8 << 10  # a quarter of it holds a narrow frame
SMALLEST_GROUP, LARGEST_GROUP = 64, 1024


class _Group:
    """Up to `size` QPs on one SRQ and one CQ."""

    def __init__(self, srq: SRQ, cq: CQ, size: int) -> None:
        self.srq, self.cq, self.size = srq, cq, size
        self.users = 0

    def has_room(self, send_depth: int) -> bool:
        srq = srq_state_of(self.srq)
        # A receive that the NIC has lost takes the place of the two QPs that it stood for.
        return (
            srq.error is None
            and self.users + 2 * srq.overtaken < self.size
            and state_of(self.cq).unreserved >= send_depth
        )


class QpPool:
    """Creates the QPs of one listener on a shared `Device`, for a protocol with credits.

    Beyond the first few, a QP has a small staging area, and joins a group that shares an SRQ.
    Groups are made as they are needed, and each is closed with its last QP.

    A QP keeps its own ring where the NIC has no SRQs; on iWARP, where each credit needs a posted
    receive; and on the user's CQ, whose size was chosen for rings.
    """

    def __init__(self) -> None:
        self._unpooled = 0
        self._groups: list[_Group] = []
        self._joining = Lock(current_runtime().reactor)

    @property
    def pinned_bytes(self) -> int:
        """The buffers of its SRQs, which no QP counts as its own."""
        return sum(one.srq.depth * one.srq.recv_size for one in self._groups)

    async def create_qp(
        self, device: "Device", domain: Domain, settings: QPSettings, port: int
    ) -> QP:
        staging_size = None
        release: Callable[[], None] | None = None
        with ExitStack() as undo:
            if self._unpooled < UNPOOLED:
                self._unpooled += 1
                release = undo.callback(self._release_unpooled)
            else:
                staging_size = STAGING_BYTES
                if (group := await self._join(device, domain, settings)) is not None:
                    release = undo.callback(functools.partial(self._leave, group))
                    srq = group.srq
                    settings = replace(settings, srq=srq, cq=group.cq, recv_size=srq.recv_size)
            qp = await create_qp(device, domain, settings, port, staging_size)
            undo.pop_all()
        if release is not None:
            _after_closing(qp, release)
        return qp

    def _release_unpooled(self) -> None:
        self._unpooled -= 1

    async def _join(self, device: "Device", domain: Domain, settings: QPSettings) -> _Group | None:
        can = domain.capabilities
        if settings.cq is not None or not (can.shared_receive_queues and can.rnr_retries):
            return None
        if (turn := self._joining.acquire()) is not None:
            await turn
        try:
            group = next((one for one in self._groups if one.has_room(settings.send_depth)), None)
            group = group or await self._add_group(device, domain, settings)
        finally:
            self._joining.release()
        if group is not None:
            group.users += 1
        return group

    def _leave(self, group: _Group) -> None:
        group.users -= 1
        if not group.users:
            self._groups.remove(group)
            group.srq.abort()

    async def _add_group(
        self, device: "Device", domain: Domain, settings: QPSettings
    ) -> _Group | None:
        """None if there is no memory for one. A ring may still fit."""
        assert settings.recv_size is not None
        limit = domain.context.locked_memory_limit()
        size = min(max(3 * sum(one.size for one in self._groups), SMALLEST_GROUP), LARGEST_GROUP)
        # Two peers can use all their credits at once, beside a frame from half of the others.
        spare = 2 * settings.recv_depth
        # The CQ is pinned too, at 64 bytes an entry.
        entries = min(domain.capabilities.cq_size, 1 << 20 if limit is None else limit // 2048)
        size = min(size, (entries - spare) // settings.send_depth)
        if size < 2:
            return None
        depth = spare + size // 2
        is_ample = limit is None or self.pinned_bytes + depth * BLOCK_BYTES <= limit // 4
        for recv_size in [BLOCK_BYTES] * is_ample + [settings.recv_size]:
            with suppress(RdmaError, ValueError), ExitStack() as undo:
                srq = await create_srq(device, domain, depth, recv_size)
                ownership_of(srq).give_to_library()
                undo.callback(srq.abort)
                self._groups.append(
                    _Group(srq, await add_cq(srq, size * settings.send_depth), size)
                )
                undo.pop_all()
                return self._groups[-1]
        return None


def _after_closing(qp: QP, callback: Callable[[], None]) -> None:
    ownership_of(qp).own(Ownership(Hooks(_flush_nothing, _ignore, callback)))


async def _flush_nothing(after_error: bool) -> None:
    pass


def _ignore(error: RdmaError) -> None:
    pass
