"""A link's session, run on pipes: what `Rails`, the listener and the dialers share."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..._core import Device, QPSettings
from ..._drivers import Endpoint
from ..._errors import ClosedError, ConnectionLostError
from ..._loops import Cancellable, Run
from ..._pipe import MessagePipe, MessageSettings
from ..._runtime import Resource, Runtime
from .nics import Nic
from .pipe_rail import PipeRail
from .schedule import Rail
from .session import Session

logger = logging.getLogger("aiordma")

FLUSH_SECONDS = 10.0


@dataclass
class Slot:
    """The history of one rail, over all its connections.

    Attributes:
        rail: The newest connection.
        pushed, pulled: What the earlier ones moved.
        refusal: Why it has never connected.
    """

    device: str
    peer: Endpoint
    rail: Rail | None = None
    joins: int = 0
    pushed: int = 0
    pulled: int = 0
    refusal: str | None = None

    @property
    def cause(self) -> str | None:
        return self.refusal if self.rail is None else self.rail.cause


class Bond(Resource):
    """One end of a link. It owns its rails, its own devices, and the tasks that join rails.

    Attributes:
        changes: Woken whenever the session changes.
        on_change: Called then, too.
        on_gone: Called with a slot's number when its rail is destroyed.
        lender_id, their_lender_id: What tells each end's leases from any other's.
    """

    def __init__(
        self,
        runtime: Runtime,
        nics: Sequence[Nic],
        settings: MessageSettings,
        max_size: int,
    ) -> None:
        super().__init__(runtime)
        self._ownership.give_to_library()
        self.runtime, self.nics = runtime, nics
        self.cancel_grace = QPSettings.of(settings.qp).cancel_grace
        self.changes = runtime.wait_queue()
        self.on_change: Callable[[], object] = lambda: None
        self.on_gone: Callable[[int], object] = lambda _: None
        self.slots: dict[int, Slot] = {}
        self.lender_id = self.their_lender_id = 0
        self.session = Session(
            max_size, causes=self.causes, on_change=self._on_change, on_fenced=self._log_loss
        )
        self._flush_seconds = min(settings.keepalive or FLUSH_SECONDS, FLUSH_SECONDS)
        self._rails: dict[PipeRail, None] = {}
        self._jobs: dict[object, Cancellable] = {}
        self._timers: dict[object, Cancellable] = {}

    def __repr__(self) -> str:
        hosts = dict.fromkeys(slot.peer.host for slot in self.slots.values())
        return f"<Rails to {', '.join(hosts)}>"

    @property
    def devices(self) -> tuple[Device, ...]:
        return tuple(dict.fromkeys(nic.device for nic in self.nics if nic.device is not None))

    def take_token(self, token: bytes, *, is_client: bool) -> None:
        client, server = (
            int.from_bytes(hashlib.sha256(token + role).digest()[:8])
            for role in (b"client", b"server")
        )
        self.lender_id, self.their_lender_id = (client, server) if is_client else (server, client)

    def check_usable(self) -> None:
        self.runtime.reactor.check()
        if self._is_closed or self.session.is_closing:
            raise ClosedError("the rails are closed")
        if self.session.error is not None:
            raise self.session.failure()

    async def wait_for(self, condition: Callable[[], object]) -> None:
        """Return when `condition` holds and the link is usable, or raise why it is not."""
        session = self.session
        await self.changes.until(
            lambda: session.error or session.is_closing or (condition() and not session.is_ending)
        )
        self.check_usable()

    # Rails.

    def attach(self, number: int, pipe: MessagePipe) -> bool:
        """Take the pipe over as that rail; or abort it, and return False."""
        if not self.session.can_attach(number):
            pipe.abort()
            return False
        rail = PipeRail(number, pipe, self.session, self._on_gone)
        self._rails[rail] = None
        slot = self.slots.setdefault(rail.slot, Slot(pipe.device.name, pipe.peer))
        if slot.rail is not None:
            slot.pushed += slot.rail.pushed
            slot.pulled += slot.rail.pulled
            logger.info("%r has rail %d again", self, rail.slot)
        slot.rail, slot.device, slot.peer = rail, pipe.device.name, pipe.peer
        slot.joins += 1
        rail.start()
        return True

    def causes(self) -> str:
        return " ".join(
            f"Rail {number}, from {slot.device} to {slot.peer.host}: {slot.cause.rstrip('.')}."
            for number, slot in sorted(self.slots.items())
            if slot.cause is not None
        )

    def abort_rails(self, chosen: Callable[[Rail], object], cause: str) -> None:
        for rail in list(filter(chosen, self._rails)):
            rail.abort(cause)

    def poll(self) -> None:
        for rail in list(self._rails):
            rail.link.poll()

    def fail_as_lost(self, reason: str, *, at_once: bool = False) -> None:
        if not self.runtime.reactor.forked:
            self.session.fail(ConnectionLostError(f"the rails were lost: {reason.rstrip('.')}."))
            if at_once:
                self.abort_rails(lambda _: True, reason)

    def _on_gone(self, rail: PipeRail) -> None:
        del self._rails[rail]
        self.on_gone(rail.slot)

    def _log_loss(self, rail: Rail) -> None:
        logger.warning("%r goes on without rail %d: %s", self, rail.slot, rail.cause)

    def _on_change(self) -> None:
        if self.session.error is not None:
            self._cancel_jobs()
        self.changes.wake_all()
        self.on_change()

    # Tasks, which end with the link.

    def spawn(self, run: Run, after: float = 0) -> None:
        key = object()

        def start() -> None:
            self._timers.pop(key, None)
            self._jobs[key] = self.runtime.loop.spawn(run, then)

        def then() -> None:
            del self._jobs[key]
            self.changes.wake_all()

        if self.session.is_ending or self.session.is_closing:
            return
        if after:
            self._timers[key] = self.runtime.loop.call_later(after, start)
        else:
            start()

    def _cancel_jobs(self) -> None:
        while self._timers:
            self._timers.popitem()[1].cancel()
        for job in list(self._jobs.values()) if self.runtime.loop.is_running() else ():
            job.cancel()

    # Closing.

    async def _flush(self, after_error: bool) -> None:
        session = self.session
        self._cancel_jobs()
        session.close(after_error=after_error)
        seconds = self.cancel_grace if after_error else self._flush_seconds
        await self.changes.until(session.is_flushed, seconds=seconds)
        session.fail(ClosedError("the rails are closed"))
        await self.changes.until(lambda: session.error and not self._jobs)
        for nic in self.nics:
            await nic.flush()

    def _destroy(self) -> None:
        self.session.is_closing = True
        self.session.messages.inbox.clear()
        self.fail_as_lost("they were closed", at_once=True)
        for nic in self.nics:
            nic.abort()
        self.changes.wake_all()
