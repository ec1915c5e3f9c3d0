"""A connection: the protocol on a QP, from the handshake's end to its own."""

import functools
from collections.abc import Awaitable, Iterable
from dataclasses import dataclass
from typing import Any

from .._core.qp import QP
from .._core.resource import Resource
from .._drivers.interface import Endpoint
from .._engine import Pages, RemoteRegion, WaitQueue
from .._errors import ClosedError, ConnectionLostError, PeerClosedError, RdmaError
from .._loops import Cancellable
from ._exchange import Exchange
from ._keepalive import TICKS_PER_KEEPALIVE, Keepalive, Verdict
from ._memory import piece_bytes
from ._options import Settings
from ._protocol import Protocol
from ._receiver import Receiver
from ._sender import Sender
from ._wire import RESERVED_SLOTS, Terms, Violation

FLUSH_SECONDS = 10.0


@dataclass(frozen=True, kw_only=True, slots=True)
class ConnectionStats:
    """A connection's counters since it was made.

    Attributes:
        reads: RDMA reads: yours, and those that fetched large messages. So too `bytes_read`.
        credit_waits: How often a send had to wait for the peer to take earlier messages.
        slot_waits: Frames and operations that had to wait for room in our own send queue.
        pinned_bytes: The ring, the staging area, and what is pinned for messages under way.
    """

    messages_sent: int
    messages_received: int
    bytes_sent: int
    bytes_received: int
    reads: int
    writes: int
    bytes_read: int
    bytes_written: int
    credit_waits: int
    slot_waits: int
    pinned_bytes: int


class Connection(Exchange, Resource):
    """Messages both ways, from `connect` or `Listener.accept`. Any number of tasks may use it.

    Iterating gives messages until the peer closes in good order. `aclose` is such a close: the peer
    gets every message whose `send` has returned, then `PeerClosedError`. After `abort`, or an
    exception that leaves the `async with`, it gets `ConnectionLostError`.

    Attributes:
        device: Where to register memory for `read` and `write`.
        peer: The peer's `(host, port)`.
        local: Our `(host, port)`.
    """

    def __init__(self, qp: QP, settings: Settings, theirs: Terms) -> None:
        Resource.__init__(self, qp._runtime)
        assert qp.peer is not None
        assert qp.local is not None
        self.peer: Endpoint = qp.peer
        self.local: Endpoint = qp.local
        self._origin = None
        self._qp = qp
        self._grace = qp._settings.cancel_grace
        self._changes = self._runtime.wait_queue()  # it has ended, or nothing waits to be sent
        arrivals = WaitQueue(self._runtime.reactor, qp.recv_cq)
        protocol = Protocol(
            settings.terms,
            theirs,
            emit=qp._push,
            on_audit=self._audit,
            on_arrival=arrivals.wake_all,
            on_room=lambda: self._sender.on_room(),
            on_end=self._on_protocol_end,
        )
        sender, receiver = Sender(self, protocol, settings.copy_limit), Receiver(self, protocol)
        Exchange.__init__(self, qp, protocol, arrivals, sender, receiver)
        self._keepalive_seconds = settings.keepalive
        self._keepalive = Keepalive(qp._counters()["receives"])
        self._timer: Cancellable | None = None
        self._schedule_tick()
        qp._parts.insert(0, self)  # so that closing its device closes it
        qp._deliver_to(self._protocol.receive, self._on_qp_end)

    @property
    def connected(self) -> bool:
        """False once either end has closed it, or it is known to be lost."""
        return self._error is None

    async def read(self, local: Any, remote: RemoteRegion) -> None:
        """As `QP.read`. A failure ends the connection."""
        await self._one_sided(self._qp.read(local, remote))

    async def write(self, local: Any, remote: RemoteRegion) -> None:
        """As `QP.write`. The peer has the bytes before any message that is sent afterwards."""
        await self._one_sided(self._qp.write(local, remote))

    async def read_many(self, pairs: Iterable[tuple[Any, RemoteRegion]] | Pages) -> None:
        """As `QP.read_many`."""
        await self._one_sided(self._qp.read_many(pairs))

    async def write_many(self, pairs: Iterable[tuple[Any, RemoteRegion]] | Pages) -> None:
        """As `QP.write_many`."""
        await self._one_sided(self._qp.write_many(pairs))

    def stats(self) -> ConnectionStats:
        """The counters, which are always on."""
        protocol, qp = self._protocol, self._qp.stats()
        offered = sum(offer.pinned_bytes for offer in self._sender.offers)
        pinned = qp.pinned_bytes + offered + self._receiver.pinned_bytes
        return ConnectionStats(
            messages_sent=protocol.messages_sent,
            messages_received=protocol.messages_received,
            bytes_sent=protocol.bytes_sent,
            bytes_received=protocol.bytes_received,
            reads=qp.reads,
            writes=qp.writes,
            bytes_read=qp.bytes_read,
            bytes_written=qp.bytes_written,
            credit_waits=self._sender.credit_waits,
            slot_waits=qp.slot_waits,
            pinned_bytes=0 if self._is_closed else pinned,
        )

    def __repr__(self) -> str:
        return f"<Connection to {self._where}>"

    async def _wind_down_after_error(self) -> None:
        await self._flush(self._grace)  # what was sent may say what went wrong

    @property
    def _where(self) -> str:
        return f"{self.peer.host} port {self.peer.port}"

    @functools.cached_property
    def _piece_bytes(self) -> int:
        return piece_bytes(self.device)

    async def _one_sided(self, operation: Awaitable[None]) -> None:
        try:
            await operation
        except PeerClosedError:  # which, from a QP, may be a crash
            await self._until_ended()
            raise self._failure() from None

    def _audit(self) -> None:
        """An honest peer answers only frames that it has got, so few can be waiting to go."""
        unposted = self._protocol.frames_sent - self._qp._counters()["sends"]
        if unposted > self._protocol.theirs.window + RESERVED_SLOTS:
            self._on_protocol_end(Violation("asks for frames that it does not receive"))

    # Keepalive.

    def _schedule_tick(self) -> None:
        if self._keepalive_seconds is not None:
            seconds = self._keepalive_seconds / TICKS_PER_KEEPALIVE
            self._timer = self._runtime.loop.call_later(seconds, self._tick)

    def _tick(self) -> None:
        self._qp.recv_cq._drain()  # an answer may have come while our loop was blocked
        if self._protocol.is_mute:
            return
        verdict = self._keepalive.tick(self._qp._counters()["receives"])
        if verdict is Verdict.DEAD:
            self._lose(
                f"the peer has not answered within keepalive={self._keepalive_seconds:g} seconds. "
                "Its process is stopped, its loop is blocked, or its host or the link is down"
            )
            return
        if verdict is Verdict.ASK:
            self._protocol.send_ping()
        self._schedule_tick()

    # Ending.

    async def _until_ended(self) -> None:
        """The QP has failed; what it had received says whether that was a close."""
        await self._changes.until(lambda: self._error)

    def _on_protocol_end(self, violation: Violation | None) -> None:
        if violation is None:
            self._end(PeerClosedError(f"the peer at {self._where} closed the connection"))
        else:
            self._lose(f"the peer {violation}. It is faulty, or does not speak this protocol")

    def _on_qp_end(self, error: RdmaError) -> None:
        if isinstance(error, ClosedError):
            return  # our own close, which `_release` will finish
        if isinstance(error, PeerClosedError):
            self._lose("the peer went without closing it. It crashed, was killed, or aborted")
        else:
            self._lose(str(error))

    def _lose(self, reason: str) -> None:
        message = f"the connection to {self._where} was lost: {reason.rstrip('.')}."
        self._end(ConnectionLostError(message))

    def _end(self, error: RdmaError) -> None:
        """Destroy the QP, which tells the peer and shuts it out; then tell whoever waits."""
        if self._error is not None or self._runtime.reactor.forked:
            return
        self._error = error
        self._protocol.end()
        if self._timer is not None:
            self._timer.cancel()
        self._qp._destroy(error)
        self._sender.on_end()
        self._changes.wake_all()
        self._arrivals.wake_all()
        self._protocol.on_arrival()

    async def _flush(self, seconds: float) -> None:
        """Post no more, and wait until the peer's NIC has all that was sent."""
        self._is_closing = self._protocol.is_mute = True
        self._qp._start_closing()
        await self._qp._progress.until(self._qp._has_sent_all, seconds=seconds)

    async def _until_sent(self) -> None:
        await self._changes.until(
            lambda: self._error or self._sender.is_idle(), seconds=self._grace
        )

    async def _wind_down(self) -> None:
        self._is_closing = True
        await self._until_sent()
        self._protocol.send_close()
        await self._flush(min(self._keepalive_seconds or FLUSH_SECONDS, FLUSH_SECONDS))

    def _release(self) -> None:
        self._is_closing = self._has_dropped_inbox = True
        error = ClosedError("the connection is closed")
        self._end(error)
        if self._protocol.inbox:  # else those who were waiting get the first cause
            self._error = error
        self._protocol.drop_inbox()
        self._arrivals.wake_all()
        self._qp.abort()
