"""A connection: the protocol on a QP, from the handshake's end to its own."""

import copy
import functools
from collections.abc import Awaitable, Iterable
from dataclasses import dataclass
from typing import Any, Self

from .._core.qp import QP
from .._core.resource import Resource
from .._drivers.interface import Endpoint
from .._engine import Pages, RegionSlice, RemoteRegion, WaitQueue, byte_view
from .._errors import ClosedError, ConnectionLostError, PeerClosedError, RdmaError
from .._loops import Cancellable
from ._keepalive import TICKS_PER_KEEPALIVE, Keepalive, Verdict
from ._memory import piece_bytes
from ._options import Settings
from ._protocol import LongMessage, Protocol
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


class Connection(Resource):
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
        super().__init__(qp._runtime)
        assert qp.peer is not None
        assert qp.local is not None
        self.device = qp.device
        self.peer: Endpoint = qp.peer
        self.local: Endpoint = qp.local
        self._origin = None
        self._qp = qp
        self._grace = qp._settings.cancel_grace
        self._check_loop = self._runtime.reactor.check
        self._error: RdmaError | None = None
        self._is_closing = False
        self._arrivals = WaitQueue(self._runtime.reactor, qp.recv_cq)
        self._changes = self._runtime.wait_queue()  # it has ended, or nothing waits to be sent
        self._protocol = Protocol(
            settings.terms,
            theirs,
            emit=qp._push,
            on_audit=self._audit,
            on_arrival=self._arrivals.wake_all,
            on_room=lambda: self._sender.on_room(),
            on_end=self._on_protocol_end,
        )
        self._sender = Sender(self, settings.copy_limit)
        self._receiver = Receiver(self)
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

    async def send(self, data: Any) -> None:
        """Send one message: a buffer, a region slice, or a list of them, joined.

        On return the buffers are yours again. A small message is then on its way; one with a buffer
        above `copy_limit` has been taken by the peer's `recv`. If cancelled, the message goes whole
        or not at all; taking back a large buffer that is not `bytes` waits for the peer, and after
        `cancel_grace` aborts the connection.

        Raises:
            ValueError: It is larger than the peer's `max_size`.
            PeerClosedError, ConnectionLostError, ClosedError: The connection has ended.
        """
        self._check_loop()
        if self._is_closing:
            raise ClosedError("the connection is closed")
        if self._changes.pace() is not None or not self._protocol.try_send(data):
            await self._sender.send(data)

    async def recv(self) -> bytes:
        """The next message. Cancelling loses nothing, also in the middle of a large one.

        Raises:
            PeerClosedError: The peer closed in good order, and all its messages have been taken.
            ConnectionLostError: It ended in any other way. What had arrived whole comes first.
            ClosedError: You closed it.
            RdmaError: There is no memory for the message, which stays next.
        """
        self._check_loop()
        inbox, arrivals = self._protocol.inbox, self._arrivals
        wait = arrivals.pace() if inbox or self._error else arrivals.wait()
        if wait is not None:
            await wait
        while True:
            if inbox and type(inbox[0]) is bytes:
                return self._protocol.take_whole()
            message = await self._next()
            if isinstance(message, LongMessage):
                data = await self._receiver.take(message)
                if data is not None:
                    return data

    async def recv_into(self, buffer: Any) -> int:
        """Put the next message at the start of a writable buffer or region slice; give its size.

        A large one is read straight into it. Cancelling loses nothing. Bytes past the returned
        size, and all of them after an exception, may have been overwritten. Raises as `recv`, and:

        Raises:
            ValueError: The buffer is too small. The message stays next; see `next_size`.
        """
        self._check_loop()
        region = None
        if isinstance(buffer, RegionSlice):
            if buffer._region.device._domain is self.device._domain:
                region = buffer
            buffer = buffer.view
        with byte_view(buffer) as view:
            if view.readonly:
                raise ValueError("the buffer is read-only, so nothing can be received into it")
            await self._pace()
            while True:
                message = await self._next()
                size = message.size if isinstance(message, LongMessage) else len(message)
                if size > len(view):
                    raise ValueError(
                        f"the next message has {size} bytes and the buffer {len(view)}. "
                        "Ask next_size() first, or use recv()."
                    )
                if not isinstance(message, LongMessage):
                    view[:size] = self._protocol.take_whole()
                    return size
                if await self._receiver.take_into(message, view, region):
                    return size

    async def next_size(self) -> int:
        """Wait for the next message and give its size, without taking it. Raises as `recv`.

        If its sender cancels it afterwards, the message that is received is the one after it.
        """
        self._check_loop()
        await self._pace()
        message = await self._next()
        return message.size if isinstance(message, LongMessage) else len(message)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        try:
            return await self.recv()
        except PeerClosedError:
            raise StopAsyncIteration from None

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

    async def _pace(self) -> None:
        if (checkpoint := self._arrivals.pace()) is not None:
            await checkpoint

    async def _next(self) -> bytes | LongMessage:
        """The head of the inbox, once no other task is taking it."""
        inbox = self._protocol.inbox
        while not inbox or self._receiver.is_busy:
            if self._error and not inbox:
                raise self._failure()
            await self._arrivals.wait()
        return inbox[0]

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

    def _failure(self) -> RdmaError:
        assert self._error is not None
        return copy.copy(self._error)  # each task gets its own traceback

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
        if self._error is not None:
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
        self._is_closing = True
        error = ClosedError("the connection is closed")
        self._end(error)
        self._error = error
        self._protocol.drop_inbox()
        self._arrivals.wake_all()
        self._qp.abort()
