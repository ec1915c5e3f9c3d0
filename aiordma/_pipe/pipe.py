"""A connection after its handshake, as the protocols on top of messages use it."""

from collections.abc import Awaitable, Callable
from typing import Any

from .._core import Device
from .._drivers import Endpoint
from .._engine import (
    Link,
    Lock,
    RegionSlice,
    RemoteRegion,
    WaitQueue,
    any_on_gpu,
    byte_view,
    is_on_gpu,
)
from .._errors import ClosedError, PeerClosedError, RdmaError
from .._runtime import Hooks, Ownership, current_runtime
from .delivery import Consumer, Delivery
from .direct import DirectWrites
from .ending import Ending
from .gpu import GpuSink, copied_to_host
from .keepalive import KeepaliveTimer
from .lending import Lending
from .options import MessageSettings
from .protocol import LongMessage, Protocol
from .receiver import Receiver
from .sender import Sender
from .wire import RESERVED_SLOTS, RecvLimits, Violation

FLUSH_SECONDS = 10.0


class MessagePipe:
    """Messages both ways. `messages.Connection` documents sending, receiving and closing.

    This class only joins the parts: `Protocol` has the frames and credits, `Sender` the queue of
    outgoing messages, `Receiver` the reading of long ones, and `Ending` the way it fails.

    Attributes:
        where: The peer's host and port, as errors and logs name them.
        max_size: The largest message that the peer takes. `own_max_size` is this end's.
        features: Those that both ends have announced.
        closed: This end has closed it. One that has only failed has an `error`, and is still open.
    """

    def __init__(
        self, link: Link, settings: MessageSettings, theirs: RecvLimits, hellos: tuple[bytes, bytes]
    ) -> None:
        runtime = self.runtime = current_runtime()
        self._link = link
        self.device: Device = link.device
        self.peer: Endpoint = link.peer
        self.local: Endpoint = link.local
        self.where = f"{self.peer.host} port {self.peer.port}"
        self.max_size, self.own_max_size = theirs.max_size, settings.limits.max_size
        self.cancel_grace = link.cancel_grace
        self.closed = False
        self.ownership = runtime.resources[self] = Ownership(
            Hooks(self._flush, _ignore, self.abort)
        )
        self.ownership.give_to_library()
        self.ownership.wrap(link.ownership)

        self._check_loop = runtime.reactor.check
        self._arrivals = link.wait_queue()
        self._receiving = Lock(runtime.reactor)  # so that an arrival wakes one task, not all
        self._protocol = protocol = Protocol(
            settings.limits,
            theirs,
            link,
            on_audit=self._check_send_backlog,
            on_arrival=self._arrivals.wake_all,
            on_room=self._on_room,
            on_end=lambda violation: self._ending.on_protocol_end(violation),
        )
        self.features = protocol.features
        self._ending = ending = Ending(runtime, link, protocol, self.where)
        ending.on_end = self._on_end
        self.lending = Lending(link, protocol, ending, hellos)
        self._sender = Sender(
            runtime.reactor, link, protocol, ending, settings.copy_limits_for(theirs)
        )
        self._receiver = Receiver(link, protocol, ending, self._arrivals)
        self._flush_seconds = min(settings.keepalive or FLUSH_SECONDS, FLUSH_SECONDS)
        self._direct: DirectWrites | None = None
        self._keepalive = None
        if settings.keepalive is not None:
            self._keepalive = KeepaliveTimer(link, protocol, ending, settings.keepalive)
        self._is_closing = False
        ending.start()

    def __repr__(self) -> str:
        return f"<Connection to {self.where}>"

    @property
    def error(self) -> RdmaError | None:
        """Why it has ended, as a copy that may be raised; None if it has not."""
        return None if self._ending.error is None else self._ending.failure()

    @property
    def connected(self) -> bool:
        return self._ending.error is None

    @property
    def send_closed(self) -> bool:
        """Whether no more frames can be sent. This may be true before `error` is set."""
        return self._protocol.send_closed

    # Sending.

    def try_send(self, data: Any) -> bool:
        """Send flat bytes now; False if it is not copied, lacks credits, or others are waiting."""
        return not self._is_closing and (
            self._protocol.try_send(data) or self._sender.try_send(data)
        )

    def sending(self, data: Any) -> Awaitable[None] | None:
        """`send`'s fast path: None if the message was sent, else an awaitable that sends it."""
        self._check_loop()
        if self._is_closing:
            raise ClosedError("the connection is closed")
        if self._arrivals.pace() is None and self.try_send(data):
            return None
        parts = data if isinstance(data, (list, tuple)) else (data,)
        return self._send_from_gpu(parts) if any_on_gpu(parts) else self._sender.send(data)

    async def _send_from_gpu(self, parts: Any) -> None:
        await self._sender.send(
            await copied_to_host(self._link, parts, self.max_size, may_offer=True)
        )

    async def send(self, data: Any) -> None:
        if (wait := self.sending(data)) is not None:
            await wait

    def send_in_turn(
        self, data: Any, on_sent: Callable[[], object] | None, must_copy: bool = False
    ) -> Awaitable[None]:
        """As `send`, and calling `on_sent` when the last frame is queued.

        That can be long before it returns, as a long message then waits for the peer to read it.
        With `must_copy`, the peer reads only memory that the CPU cannot.
        """
        return self._sender.send(data, on_sent, must_copy)

    def is_worth_copying(self, part: bytes | memoryview | RegionSlice) -> bool:
        """Whether a flat part of a message is within `copy_limit`, and can be copied."""
        return self._sender.is_worth_copying(part)

    def copied_to_host(self, parts: Any) -> Awaitable[list[Any]]:
        """A message's parts, with a copy in place of each that is on a GPU."""
        return copied_to_host(self._link, parts, self.max_size, may_offer=False)

    def has_spare_credits(self) -> bool:
        """Whether more than half of the peer's window is free."""
        return self._protocol.credits > self._protocol.few_credits

    def wait_for_spare_credits(self) -> Awaitable[None]:
        """Wait for `has_spare_credits`, or until others have sent a window of frames."""
        return self._sender.wait_for_spare_credits()

    def enqueue(self, data: bytes, *, urgent: bool) -> None:
        """Queue a one-frame message, to be sent when there is a credit. It never waits or raises.

        The queue has no limit, so the caller must watch `enqueued`. An urgent message overtakes
        other senders, so a steady flow of those would starve them.
        """
        if not self._protocol.send_closed:
            self._sender.enqueue(data, urgent=urgent)

    @property
    def enqueued(self) -> int:
        """How many messages from `enqueue` have not been sent yet."""
        return self._sender.enqueued

    async def wait_until_idle(self) -> bool:
        """Wait up to `cancel_grace` for all sends to finish. False if some have not."""
        ending, sender = self._ending, self._sender
        await ending.changes.until(
            lambda: ending.error or sender.is_idle(), seconds=self.cancel_grace
        )
        return sender.is_idle()

    def has_sent_all(self) -> bool:
        """Whether the peer's NIC has every frame. On iWARP only an orderly close shows that."""
        return self._link.has_sent_all() and not self._link.needs_fence

    # Receiving.

    async def recv(self) -> bytes:
        protocol = self._protocol
        if (wait := self._lock_receiving()) is not None:
            await wait
        try:
            wait = self._first_wait()
            while True:
                if wait is not None:
                    await wait
                message = self._ready()
                if type(message) is bytes:
                    return protocol.take_whole()
                if isinstance(message, LongMessage):
                    if message.is_fully_copied and not message.taken:
                        return protocol.take_joined(message)
                    if (data := await self._receiver.take(message)) is not None:
                        return data
                wait = self._arrivals.wait() if message is None else None
        finally:
            self._receiving.release()

    async def recv_into(self, buffer: Any) -> int:
        if type(buffer) is not bytearray and is_on_gpu(buffer):
            return await self._recv_into_gpu(buffer)
        protocol, region = self._protocol, None
        if isinstance(buffer, RegionSlice):
            if self._link.can_use(buffer):
                region = buffer
            buffer = buffer.view
        with memoryview(buffer) if type(buffer) is bytearray else byte_view(buffer) as view:
            if view.readonly:
                raise ValueError("the buffer is read-only, so nothing can be received into it")
            if (wait := self._lock_receiving()) is not None:
                await wait
            try:
                wait = self._first_wait()
                while True:
                    if wait is not None:
                        await wait
                    message = self._ready()
                    wait = self._arrivals.wait() if message is None else None
                    if message is None:
                        continue
                    size = message.size if isinstance(message, LongMessage) else len(message)
                    if size > len(view):
                        raise ValueError(
                            f"the next message has {size} bytes and the buffer {len(view)}. "
                            "Ask next_size() first, or use recv()."
                        )
                    if not isinstance(message, LongMessage):
                        view[:size] = protocol.take_whole()
                        return size
                    if message.is_fully_copied and not message.taken:
                        protocol.take_into(message, view)
                        return size
                    if await self._receiver.take_into(message, view, region):
                        return size
            finally:
                self._receiving.release()

    async def _recv_into_gpu(self, buffer: Any) -> int:
        sink = GpuSink(self._link, self._protocol, self._receiver, buffer)
        if (wait := self._lock_receiving()) is not None:
            await wait
        try:
            await sink.wait_for_kernels()
            wait = self._first_wait()
            while True:
                if wait is not None:
                    await wait
                message = self._ready()
                if message is not None and (size := await sink.take(message)) is not None:
                    return size
                wait = self._arrivals.wait() if message is None else None
        finally:
            self._receiving.release()

    async def next_size(self) -> int:
        if (wait := self._lock_receiving()) is not None:
            await wait
        try:
            if (wait := self._first_wait()) is not None:
                await wait
            while not self._protocol.inbox:
                if self._ending.error:
                    raise self._ending.failure()
                await self._arrivals.wait()
            message = self._protocol.inbox[0]
        finally:
            self._receiving.release()
        return message.size if isinstance(message, LongMessage) else len(message)

    def deliver_to(self, consumer: Consumer) -> None:
        """Pass every message to `consumer` as it arrives. After this, do not call `recv`."""
        delivery = Delivery(
            self.runtime.loop,
            self._protocol,
            self._ending,
            self._receiver,
            self._arrivals,
            consumer,
        )
        self._protocol.on_arrival = delivery.deliver
        delivery.deliver()

    def wait_queue(self) -> WaitQueue:
        """Make a queue for tasks that await a message. Its first may spin on the pipe's CQ."""
        return self._link.wait_queue()

    def _lock_receiving(self) -> Awaitable[None] | None:
        """None if the caller now holds `_receiving`; else an awaitable that acquires it."""
        self._check_loop()
        if self.closed:
            raise ClosedError("the connection is closed")
        return self._receiving.acquire()

    def _first_wait(self) -> Awaitable[None] | None:
        """A wake-up; or a checkpoint when one is due, as a full inbox would starve the loop."""
        if self._protocol.inbox or self._ending.error:
            return self._arrivals.pace()
        return self._arrivals.wait()

    def _ready(self) -> bytes | LongMessage | None:
        """The first message of the inbox, without taking it; None if it is better to wait."""
        protocol = self._protocol
        if not protocol.inbox:
            if self._ending.error:
                raise self._ending.failure()
            return None
        message = protocol.inbox[0]
        if isinstance(message, LongMessage) and protocol.should_await_all_parts(message):
            return None
        return message

    # One-sided operations.

    def read(self, local: Any, remote: RemoteRegion) -> Awaitable[None]:
        return self._one_sided(self._link.read(local, remote))

    def write(self, local: Any, remote: RemoteRegion) -> Awaitable[None]:
        return self._one_sided(self._link.write(local, remote))

    def read_many(self, pairs: Any) -> Awaitable[None]:
        return self._one_sided(self._link.read_many(pairs))

    def write_many(self, pairs: Any) -> Awaitable[None]:
        return self._one_sided(self._link.write_many(pairs))

    async def _one_sided(self, operation: Awaitable[None]) -> None:
        try:
            await operation
        except PeerClosedError:  # a QP cannot tell a close from a crash, but the pipe can
            await self._ending.wait()
            raise self._ending.failure() from None

    def direct_writes(self) -> DirectWrites:
        if self._direct is None:
            self._direct = DirectWrites(self._link, self._protocol, self._ending)
        return self._direct

    def counters(self) -> dict[str, int]:
        """The fields of `ConnectionStats`."""
        protocol, qp = self._protocol, self._link.counters()
        offered = sum(offer.pinned_bytes for offer in self._sender.offers)
        rings = self._link.pinned_bytes + self._link.wide_ring_bytes
        pinned = rings + offered + self._receiver.pinned_bytes
        if self._direct is not None:
            pinned += self._direct.pinned_bytes
        return {
            "messages_sent": protocol.messages_sent,
            "messages_received": protocol.messages_received,
            "bytes_sent": protocol.bytes_sent,
            "bytes_received": protocol.bytes_received,
            "reads": qp["reads"],
            "writes": qp["writes"],
            "bytes_read": qp["bytes_read"],
            "bytes_written": qp["bytes_written"],
            "credit_waits": self._sender.credit_waits,
            "slot_waits": qp["slot_waits"],
            "pinned_bytes": 0 if self.closed else pinned,
        }

    # Ending.

    def fail(self, violation: Violation) -> None:
        """End it, as the peer has broken the protocol on top. Unread messages are dropped."""
        self._protocol.drop_inbox()
        self._ending.on_protocol_end(violation)

    async def aclose(self) -> None:
        await self.ownership.aclose(self.runtime.workers)

    def abort(self) -> None:
        if self.closed or self.runtime.reactor.forked:
            return
        self.closed = self._is_closing = self._ending.is_closing = True
        del self.runtime.resources[self]
        self.ownership.destroy(self._destroy)

    async def _flush(self, after_error: bool) -> None:
        """Finish the sends, send CLOSE, and wait for the peer's NIC to have it all.

        After an error there is no CLOSE, so the peer sees a lost connection. It still gets what
        was already sent, which may explain the error.
        """
        self._is_closing = self._ending.is_closing = True
        if not after_error:
            await self.wait_until_idle()
            self._protocol.send_close()
        self._protocol.send_closed = True
        await self._link.aclose(self.cancel_grace if after_error else self._flush_seconds)
        self.lending.on_end()  # or its device's regions would wait for their leases
        await self.ownership.flush_parts()

    def _destroy(self) -> None:
        error = ClosedError("the connection is closed")
        has_unread = bool(self._protocol.inbox)
        self._protocol.end()
        self._protocol.drop_inbox()
        self._ending.fail(error, at_once=True)
        # A pipe that had failed keeps that error for tasks still waiting, unless this close has
        # dropped messages that they would have received first.
        if has_unread:
            self._ending.error = error
        self._arrivals.wake_all()
        self._protocol.on_arrival()

    def _on_room(self) -> None:
        self._sender.on_room()

    def _on_end(self) -> None:
        if self._keepalive is not None:
            self._keepalive.cancel()
        self.lending.on_end()
        self._sender.on_end()
        self._arrivals.wake_all()
        self._protocol.on_arrival()

    def _check_send_backlog(self) -> None:
        """Fail the pipe if frames pile up behind our send queue.

        A correct peer returns credits and pings again only after receiving our frames, which
        bounds them. One that does so without receiving would make us queue without limit.
        """
        unposted = self._protocol.frames_sent - self._link.counters()["sends"]
        if unposted > self._protocol.theirs.window + RESERVED_SLOTS:
            self._ending.on_protocol_end(Violation("asks for frames that it does not receive"))


def _ignore(error: RdmaError) -> None:
    """The pipe's `fail` hook. The link reports a failure itself, after the last message."""
