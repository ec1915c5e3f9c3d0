"""The sending half of a connection: the line of senders, and long messages."""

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

# A stretch of a message: memory that the CPU can read, or a slice that the peer can.
Source = memoryview | RegionSlice
# What is left to send of a long message, and whether each stretch is copied.
Plan = deque[tuple[Source, bool]]


class Turn:
    """One message's place in the line of senders. Its task, if it has one, sleeps on `changes`."""

    __slots__ = ("changes", "error", "on_sent", "whole")

    def __init__(self, changes: WaitQueue | None, on_sent: Callable[[], object] | None) -> None:
        self.changes = changes
        self.on_sent = on_sent
        # A message that fits in a frame, so that credits are spent without waking each task first.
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
        self.posted = 0  # messages from `post` that have not gone yet
        self.offers: deque[Offer] = deque()
        self.credit_waits = 0
        self._urgent: deque[bytes] = deque()
        self._is_mid_message = False

    def post(self, data: bytes, *, urgent: bool) -> None:
        self.posted += 1
        if urgent:
            self._urgent.append(data)
        else:
            turn = Turn(None, None)
            turn.whole = data
            self.line[turn] = None
        self.on_room()

    def is_idle(self) -> bool:
        return not (self.line or self.posted)

    def on_room(self) -> None:
        protocol = self._protocol
        while len(self.offers) > protocol.offers_out:
            self.offers.popleft().release()
        # The offers of a withdrawn message can outlast its sender.
        may_start = not (self._is_mid_message or self.offers or protocol.send_closed)
        while self._urgent and may_start and protocol.credits:
            self.posted -= 1
            protocol.send_whole(self._urgent.popleft())
        while self.line:
            turn = next(iter(self.line))
            if turn.whole is None:
                turn.wake()
                break
            if not (may_start and protocol.credits):
                break
            del self.line[turn]
            self.posted -= turn.changes is None
            protocol.send_whole(turn.whole)
            if turn.on_sent is not None:
                turn.on_sent()
            turn.wake()
        protocol.wants_room = bool(self.line or self.posted or self.offers)
        if self.is_idle():
            self._ending.changes.wake_all()

    def on_end(self) -> None:
        """The QP is gone, so the peer can read nothing any more."""
        while self.offers:
            self.offers.popleft().release()
        for turn in self.line:
            turn.wake()

    async def send(self, data: Any, on_sent: Callable[[], object] | None = None) -> None:
        """`on_sent` is called as the last frame is queued, perhaps long before this returns."""
        protocol = self._protocol
        is_whole = type(data) is bytes and len(data) <= protocol.whole_limit
        parts = data if isinstance(data, list | tuple) else (data,)
        message = data if is_whole else self._checked(parts)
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
                await self._until(turn, lambda: turn not in self.line)
            else:
                await self._until(turn, lambda: not self.offers and next(iter(self.line)) is turn)
                await self._send_long(turn, message)
        finally:
            if not isinstance(message, bytes):
                message.clear()  # or a traceback would keep the caller's buffers exported
            for loan in loans:
                loan.release()
            if turn in self.line:
                del self.line[turn]
                self.on_room()

    def _checked(self, parts: Sequence[Any]) -> bytes | Plan:
        """A copy of a message that fits in a frame, or the plan for a long one."""
        protocol = self._protocol
        sources = list(map(self._source, parts))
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

    def _source(self, part: object) -> Source:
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

    async def _until(self, turn: Turn, condition: Callable[[], object]) -> None:
        """Raises if the connection ends first, or one of the message's regions is closed."""
        assert turn.changes is not None
        while not condition():
            if self._ending.error:
                raise self._ending.failure()
            if turn.error is not None:
                raise turn.error
            await turn.changes.wait()

    async def _room(self, turn: Turn, condition: Callable[[], object]) -> None:
        if not condition():
            self.credit_waits += not self._protocol.may_send_part()
            await self._until(turn, condition)
        if self._protocol.send_closed:  # it has ended, or is about to
            await self._ending.wait()
            raise self._ending.failure()

    async def _send_long(self, turn: Turn, plan: Plan) -> None:
        assert turn.changes is not None
        protocol = self._protocol
        size = sum(len(source) for source, _ in plan)
        await self._room(turn, protocol.may_send_part)
        protocol.send_begin(size, _gather(plan, min(protocol.body_bytes - SIZE.size, size - 1)))
        self._is_mid_message = True
        try:
            while plan:
                await self._room(turn, protocol.may_send_part)
                if plan[0][1]:
                    protocol.send_part(_gather(plan, protocol.body_bytes))
                else:
                    await self._room(turn, lambda: protocol.offers_out < OFFERS_AHEAD)
                    await self._offer(plan)
            if turn.on_sent is not None:
                turn.on_sent()
            await self._until(turn, lambda: not protocol.offers_out)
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
        """Offer the next piece, or else mark it to be copied."""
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
    """Drop up to `nbytes` from the first source, and give that source as it was."""
    source, is_copied = plan.popleft()
    if nbytes < len(source):
        plan.appendleft((source[nbytes:], is_copied))
    return source


def _gather(plan: Plan, room: int) -> bytes:
    """Take up to `room` bytes from the front, as far as they are to be copied."""
    chunks = []
    while room and plan and plan[0][1]:
        source = plan[0][0]
        assert isinstance(source, memoryview)
        chunks.append(source[:room])
        _advance(plan, room)
        room -= len(chunks[-1])
    return b"".join(chunks)
