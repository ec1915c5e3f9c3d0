"""The sending half of a connection: the line of senders, and long messages."""

import functools
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .._drivers.interface import Access
from .._engine import RegionSlice, WaitQueue, byte_view
from .._errors import RdmaError
from ._offers import LentOffer, Offer, PinnedOffer, offer_budget
from ._protocol import Protocol
from ._wire import SIZE

if TYPE_CHECKING:
    from ._connection import Connection

OFFERS_AHEAD = 2  # the peer reads one while the next is pinned

# A stretch of a message: memory that the CPU can read, or a slice that the peer can.
Source = memoryview | RegionSlice
# What is left to send of a long message, and whether each stretch is copied.
Plan = deque[tuple[Source, bool]]


class Sender:
    def __init__(self, connection: "Connection", protocol: Protocol, copy_limit: int) -> None:
        self._connection = connection
        self._protocol = protocol
        self._copy_limit = copy_limit
        # Each sender sleeps on a queue of its own; only the first may send. Beside a small one
        # stands its message, so that a batch of credits is spent without waking each in turn.
        self.line: OrderedDict[WaitQueue, bytes | None] = OrderedDict()
        self.posted: deque[bytes] = deque()
        self.offers: deque[Offer] = deque()
        self.credit_waits = 0
        self._is_mid_message = False

    def post(self, data: bytes) -> None:
        """Send a message that fits in a frame, ahead of the line. The caller bounds how many."""
        self.posted.append(data)
        self.on_room()

    def is_idle(self) -> bool:
        return not (self.line or self.posted)

    def on_room(self) -> None:
        protocol = self._protocol
        while len(self.offers) > protocol.offers_out:
            self.offers.popleft().end()
        # The offers of a withdrawn message can outlast its sender.
        may_start = not (self._is_mid_message or self.offers or protocol.is_mute)
        while self.posted and may_start and protocol.credits:
            protocol.send_whole(self.posted.popleft())
        while self.line:
            turn = next(iter(self.line))
            if (whole := self.line[turn]) is None:
                turn.wake_all()
                break
            if not (may_start and protocol.credits):
                break
            del self.line[turn]
            protocol.send_whole(whole)
            turn.wake_all()
        protocol.wants_room = bool(self.line or self.posted or self.offers)
        if self.is_idle():
            self._connection._changes.wake_all()

    def on_end(self) -> None:
        """The QP is gone, so the peer can read nothing any more."""
        self.posted.clear()
        while self.offers:
            self.offers.popleft().end()
        for turn in self.line:
            turn.wake_all()

    async def send(self, data: Any) -> None:
        connection, protocol = self._connection, self._protocol
        is_whole = type(data) is bytes and len(data) <= protocol.whole_limit
        message = data if is_whole else self._checked(data)
        turn = connection._runtime.wait_queue()
        self.line[turn] = None
        protocol.wants_room = True
        try:
            if (checkpoint := turn.pace()) is not None:
                await checkpoint
            if isinstance(message, bytes):
                self.line[turn] = message
                self.credit_waits += not protocol.credits
                self.on_room()
                while turn in self.line:
                    if connection._error:
                        raise connection._failure()
                    await turn.wait()
            else:
                while (self.offers or next(iter(self.line)) is not turn) and not connection._error:
                    await turn.wait()
                await self._send_long(turn, message)
        finally:
            if not isinstance(message, bytes):
                message.clear()  # or a traceback would keep the caller's buffers exported
            if turn in self.line:
                del self.line[turn]
                self.on_room()

    def _checked(self, data: Any) -> bytes | Plan:
        """A copy of a message that fits in a frame, or the plan for a long one."""
        protocol = self._protocol
        sources = list(map(self._source, data if isinstance(data, list | tuple) else (data,)))
        size = sum(map(len, sources))
        if size > protocol.theirs.max_size:
            del sources  # as in `send`, for the traceback
            raise ValueError(
                f"a message of {size} bytes is past the peer's max_size of "
                f"{protocol.theirs.max_size}. Raise that, or send less at a time."
            )
        views = [source for source in sources if isinstance(source, memoryview)]
        if size <= protocol.body_bytes and len(views) == len(sources):
            return b"".join(views)
        # Whether to copy is decided by a buffer's whole length, and not by what is left of it.
        return deque((source, self._is_copied(source)) for source in sources if source)

    def _source(self, part: object) -> Source:
        if not isinstance(part, RegionSlice):
            return byte_view(part, True)
        if not part:
            return memoryview(b"")
        region = part._region
        region._check_open()
        is_readable = (
            Access.REMOTE_READ in region.access
            and region.device._domain is self._connection.device._domain
        )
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

    async def _room(self, turn: WaitQueue, condition: Callable[[], object]) -> None:
        connection = self._connection
        while not (condition() or connection._error):
            self.credit_waits += not self._protocol.may_send_part()
            await turn.wait()
        if self._protocol.is_mute:  # it has ended, or is about to
            await connection._until_ended()
            raise connection._failure()

    async def _send_long(self, turn: WaitQueue, plan: Plan) -> None:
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
                    self._offer(plan)
            if protocol.offers_out:
                await turn.until(lambda: not protocol.offers_out or self._connection._error)
                if protocol.offers_out:
                    raise self._connection._failure()
        except GeneratorExit:
            self._connection._lose("a send was abandoned in the middle of its message")
            raise
        except BaseException:
            await self._withdraw(turn)
            raise
        finally:
            self._is_mid_message = False
        protocol.messages_sent += 1
        protocol.bytes_sent += size

    def _is_copied(self, source: Source) -> bool:
        return isinstance(source, memoryview) and len(source) <= self._copy_limit

    @functools.cached_property
    def _offer_budget(self) -> int | None:
        return offer_budget(self._connection.device)

    def _offer(self, plan: Plan) -> None:
        source, _ = plan[0]
        offer: Offer
        if isinstance(source, RegionSlice):
            offer = LentOffer(source)
        else:
            device, nbytes = self._connection.device, self._connection._piece_bytes
            try:
                offer = PinnedOffer(device, source[:nbytes].toreadonly(), self._offer_budget)
            except RdmaError:  # no locked memory is left, or it is of a kind that cannot be pinned
                _advance(plan, nbytes)
                plan.appendleft((source[:nbytes], True))
                return
        _advance(plan, len(offer.remote))
        self.offers.append(offer)
        self._protocol.send_offer(offer.remote)

    async def _withdraw(self, turn: WaitQueue) -> None:
        """Call the message off, and take back what its sender could change."""
        connection, protocol = self._connection, self._protocol
        if connection._error:
            return
        protocol.send_withdraw()
        if not any(offer.is_mutable for offer in self.offers):
            return
        try:
            await turn.until(
                lambda: not protocol.offers_out or connection._error,
                seconds=connection._grace,
                shield=True,
            )
        finally:
            if protocol.offers_out:
                connection._lose(
                    "it was aborted, as the only way to take a cancelled send's memory back from "
                    "a peer that does not answer. Connect again, or raise cancel_grace"
                )


def _advance(plan: Plan, nbytes: int) -> None:
    source, is_copied = plan.popleft()
    if nbytes < len(source):
        plan.appendleft((source[nbytes:], is_copied))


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
