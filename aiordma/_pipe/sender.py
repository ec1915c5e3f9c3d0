"""The sending half of a connection: the queue of outgoing messages, and long messages."""

import functools
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from typing import Any

from .._core import Pins
from .._engine import Link, Loan, Reactor, RegionSlice, WaitQueue, flattened, plain_view
from .._errors import ClosedError, RdmaError
from .ending import Ending
from .offers import LentOffer, Offer, PinnedOffer
from .protocol import Protocol
from .wire import SIZE, too_large

OFFERS_AHEAD = 2  # the peer reads one while the next is pinned

# A part of a message: a buffer, or a region slice that the peer can read as it is.
Source = memoryview | RegionSlice
# What is left to send of a long message. With each part: True to copy it into frames, False to
# offer it for the peer to read.
Plan = deque[tuple[Source, bool]]


class Turn:
    """One message's entry in `Sender.line`.

    Attributes:
        changes: What its task sleeps on; None for a message from `enqueue`, which has no task.
        whole: A one-frame message. `on_room` sends it, without first waking its task.
        error: Set if one of its regions is closed under it.
    """

    __slots__ = ("changes", "error", "on_sent", "whole")

    def __init__(self, changes: WaitQueue | None, on_sent: Callable[[], object] | None) -> None:
        self.changes = changes
        self.on_sent = on_sent
        self.whole: bytes | None = None
        self.error: RdmaError | None = None

    def wake(self) -> None:
        if self.changes is not None:
            self.changes.wake_all()

    def fail_for_closed_region(self) -> None:
        self.error = ClosedError(
            "a region was closed while it was being sent. Await the send first."
        )
        self.wake()


class Sender:
    """Sends messages in the order of their calls, one at a time, as credits allow.

    One-frame messages are sent by `on_room`. A long one is sent by its own task, once it is first
    in `line`.
    """

    def __init__(
        self, reactor: Reactor, link: Link, protocol: Protocol, ending: Ending, copy_limit: int
    ) -> None:
        self._reactor = reactor
        self._link = link
        self._pins: Pins = link.pins
        self._ending = ending
        self._protocol = protocol
        self._copy_limit = copy_limit
        self.line: OrderedDict[Turn, None] = OrderedDict()  # only the first may send
        self.enqueued = 0  # messages from `enqueue` that have not been sent yet
        self.offers: deque[Offer] = deque()  # memory that the peer may still read, oldest first
        self.credit_waits = 0
        self._urgent: deque[bytes] = deque()
        self._is_mid_message = False

    def enqueue(self, data: bytes, *, urgent: bool) -> None:
        self.enqueued += 1
        if urgent:
            self._urgent.append(data)
        else:
            turn = Turn(None, None)
            turn.whole = data
            self.line[turn] = None
        self.on_room()

    def is_idle(self) -> bool:
        return not (self.line or self.enqueued)

    def on_room(self) -> None:
        """Make progress, after credits came back, an offer was released or the line changed.

        It frees released offers, sends the one-frame messages at the front of the line, and wakes
        the first task that has to send for itself.
        """
        protocol = self._protocol
        while len(self.offers) > protocol.offers_out:
            self.offers.popleft().release()
        # No message may start until all offers are released, even those of a withdrawn message
        # whose task has left the line.
        may_start = not (self._is_mid_message or self.offers or protocol.send_closed)
        while self._urgent and may_start and protocol.credits:
            self.enqueued -= 1
            protocol.send_whole(self._urgent.popleft())
        while self.line:
            turn = next(iter(self.line))
            if turn.whole is None:
                turn.wake()
                break
            if not (may_start and protocol.credits):
                break
            del self.line[turn]
            if turn.changes is None:
                self.enqueued -= 1
            protocol.send_whole(turn.whole)
            if turn.on_sent is not None:
                turn.on_sent()
            turn.wake()
        protocol.wants_room = bool(self.line or self.enqueued or self.offers)
        if self.is_idle():
            self._ending.changes.wake_all()

    def on_end(self) -> None:
        """Release the offers and wake the senders. The QP is gone, so the peer cannot read."""
        while self.offers:
            self.offers.popleft().release()
        for turn in self.line:
            turn.wake()

    async def send(self, data: Any, on_sent: Callable[[], object] | None = None) -> None:
        """Queue a message, and wait until its buffers are free. See `MessagePipe.send_in_turn`."""
        protocol = self._protocol
        is_whole = type(data) is bytes and len(data) <= protocol.whole_limit
        parts = data if isinstance(data, list | tuple) else (data,)
        message = data if is_whole else self._prepare(parts)
        changes = WaitQueue(self._reactor)
        turn = Turn(changes, on_sent)
        loans = []
        if not isinstance(message, bytes):
            slices = [part for part in parts if isinstance(part, RegionSlice) and part]
            loans = [Loan(part, turn.fail_for_closed_region) for part in slices]
        self.line[turn] = None
        protocol.wants_room = True
        try:
            if (checkpoint := changes.pace()) is not None:
                await checkpoint
            if isinstance(message, bytes):
                turn.whole = message
                self.credit_waits += not protocol.credits
                self.on_room()
                await self._wait_for(turn, lambda: turn not in self.line)
            else:
                await self._wait_for(
                    turn, lambda: not self.offers and next(iter(self.line)) is turn
                )
                await self._send_long(turn, message)
        finally:
            if not isinstance(message, bytes):
                message.clear()  # or a traceback would keep the caller's buffers exported
            for loan in loans:
                loan.release()
            if turn in self.line:
                del self.line[turn]
                self.on_room()

    def _prepare(self, parts: Sequence[Any]) -> bytes | Plan:
        """Check a message. Return its bytes if it fits in a frame, or else its plan."""
        protocol = self._protocol
        sources = list(map(self._source_of, parts))
        size = sum(one.nbytes if isinstance(one, memoryview) else len(one) for one in sources)
        if size > protocol.theirs.max_size:
            del sources  # as in `send`, for the traceback
            raise too_large(size, protocol.theirs.max_size)
        sources = [flattened(one, True) if isinstance(one, memoryview) else one for one in sources]
        views = [source for source in sources if isinstance(source, memoryview)]
        if size <= protocol.body_bytes and len(views) == len(sources):
            return b"".join(views)
        # Whether to copy is decided by a buffer's whole length, and not by what is left of it.
        return deque((source, self._is_copied(source)) for source in sources if source)

    def _source_of(self, part: object) -> Source:
        if not isinstance(part, RegionSlice):
            return plain_view(part)
        if not part:
            return memoryview(b"")
        is_readable = self._link.peer_can_read(part)
        if is_readable and len(part) > self._copy_limit:
            return part
        try:
            return part.view
        except TypeError:
            if is_readable:
                return part
            raise ValueError(
                "a region registered by address cannot be copied, so the peer must read it. "
                "Register it on conn.device, with access=Access.REMOTE_READ."
            ) from None

    async def _wait_for(self, turn: Turn, condition: Callable[[], object]) -> None:
        """Wait for `condition`. Raises if the connection ends or a region is closed first."""
        assert turn.changes is not None
        while not condition():
            if self._ending.error:
                raise self._ending.failure()
            if turn.error is not None:
                raise turn.error
            await turn.changes.wait()

    async def _wait_to_send(self, turn: Turn, condition: Callable[[], object]) -> None:
        """As `_wait_for`, and also raise if no more frames can be sent."""
        if not condition():
            self.credit_waits += not self._protocol.may_send_part()
            await self._wait_for(turn, condition)
        if self._protocol.send_closed:  # it is failing or closing: wait to learn the error
            await self._ending.wait()
            raise self._ending.failure()

    async def _send_long(self, turn: Turn, plan: Plan) -> None:
        assert turn.changes is not None
        protocol = self._protocol
        size = sum(len(source) for source, _ in plan)
        await self._wait_to_send(turn, protocol.may_send_part)
        protocol.send_begin(size, _gather(plan, min(protocol.body_bytes - SIZE.size, size - 1)))
        self._is_mid_message = True
        try:
            while plan:
                await self._wait_to_send(turn, protocol.may_send_part)
                if plan[0][1]:
                    protocol.send_part(_gather(plan, protocol.body_bytes))
                else:
                    await self._wait_to_send(turn, lambda: protocol.offers_out < OFFERS_AHEAD)
                    await self._offer(plan)
            if turn.on_sent is not None:
                turn.on_sent()
            await self._wait_for(turn, lambda: not protocol.offers_out)
        except GeneratorExit:
            self._ending.fail_as_lost("a send was abandoned in mid-message", at_once=True)
            raise
        except BaseException:
            await self._withdraw(turn.changes)
            raise
        finally:
            self._is_mid_message = False
        protocol.messages_sent += 1
        protocol.bytes_sent += size

    def _is_copied(self, source: Source) -> bool:
        return isinstance(source, memoryview) and len(source) <= self._copy_limit

    @functools.cached_property
    def _pinning_limits(self) -> tuple[int, int | None]:
        return self._pins.piece_bytes, self._pins.offer_limit

    async def _offer(self, plan: Plan) -> None:
        """Offer the next piece to the peer. If it cannot be pinned, mark it for copying."""
        offer: Offer
        if isinstance(plan[0][0], RegionSlice):
            offer = LentOffer(plan[0][0], self._abort_for_closed_region)
        else:
            nbytes, limit = self._pinning_limits
            is_mutable = type(plan[0][0].obj) is not bytes
            with plan[0][0][:nbytes] as piece:
                pin = await self._pins.for_offer(piece, limit)
            if pin is None:
                plan.appendleft((_advance(plan, nbytes)[:nbytes], True))
                return
            offer = PinnedOffer(pin, is_mutable)
        if self._protocol.send_closed:  # while a worker was pinning
            offer.release()
            return
        _advance(plan, len(offer.remote))
        self.offers.append(offer)
        self._protocol.send_offer(offer.remote)

    def _abort_for_closed_region(self) -> None:
        self._ending.fail_as_lost(
            "it was aborted, because a region was closed while the peer was to read it. "
            "Await the send, or close the connection, before closing the region",
            at_once=True,
        )

    async def _withdraw(self, changes: WaitQueue) -> None:
        """Cancel the message, and wait until the peer has released the mutable memory in it."""
        ending, protocol = self._ending, self._protocol
        if ending.error:
            return
        protocol.send_withdraw()
        if not any(offer.is_mutable for offer in self.offers):
            return
        try:
            await changes.until(
                lambda: not protocol.offers_out or ending.error,
                seconds=self._link.cancel_grace,
                shield=True,
            )
        finally:
            if protocol.offers_out:
                ending.fail_as_lost(
                    "it was aborted, as the only way to take a cancelled send's memory back from "
                    "a peer that does not answer. Connect again, or raise cancel_grace",
                    at_once=True,
                )


def _advance(plan: Plan, nbytes: int) -> Source:
    """Remove up to `nbytes` from the first source. Return that source as it was before."""
    source, is_copied = plan.popleft()
    if nbytes < len(source):
        plan.appendleft((source[nbytes:], is_copied))
    return source


def _gather(plan: Plan, room: int) -> bytes:
    """Remove and return up to `room` bytes, stopping at a source that is to be offered."""
    chunks = []
    while room and plan and plan[0][1]:
        source = plan[0][0]
        assert isinstance(source, memoryview)
        chunks.append(source[:room])
        _advance(plan, room)
        room -= len(chunks[-1])
    return b"".join(chunks)
