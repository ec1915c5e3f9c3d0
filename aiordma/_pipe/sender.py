"""The sending half of a connection: the queue of outgoing messages, and long messages."""

from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from .._core import Pins
from .._drivers import Access
from .._engine import (
    Gather,
    Link,
    Loan,
    Reactor,
    RegionSlice,
    WaitQueue,
    flattened,
    gather_if_flat,
    plain_view,
)
from .._errors import ClosedError, RdmaError
from .direct import has_view
from .ending import Ending
from .offers import LentOffer, Offer, PinnedOffer
from .options import CopyLimits
from .protocol import Protocol
from .wire import too_large

OFFERS_AHEAD = 3  # the peer reads two while the next is pinned
_NOTHING = Gather([])

# A part of a message: a buffer, or a region slice that the peer can read as it is.
Source = bytes | memoryview | RegionSlice
# What is left to send of a long message: bytes to copy into frames, and memory to offer.
Plan = deque[Gather | memoryview | RegionSlice]


class Turn:
    """One message's entry in `Sender.line`.

    Attributes:
        changes: What its task sleeps on; None for a message from `enqueue`, which has no task.
        copy: A message that is all copied. `on_room` sends it, without first waking its task.
        error: Set if one of its regions is closed under it.
    """

    def __init__(self, changes: WaitQueue | None, on_sent: Callable[[], object] | None) -> None:
        self.changes = changes
        self.on_sent = on_sent
        self.copy: Gather | None = None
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

    A copied message is sent by `on_room`, if all its frames can go at once. Any other is sent by
    its own task, once it is first in `line`.
    """

    def __init__(
        self, reactor: Reactor, link: Link, protocol: Protocol, ending: Ending, limits: CopyLimits
    ) -> None:
        self._reactor = reactor
        self._link = link
        self._pins: Pins = link.pins
        self._ending = ending
        self._protocol = protocol
        self._copy_limit, self._region_copy_limit = limits
        self._max_size = protocol.theirs.max_size
        self.line: OrderedDict[Turn, None] = OrderedDict()  # only the first may send
        self.enqueued = 0  # messages from `enqueue` that have not been sent yet
        self.offers: deque[Offer] = deque()  # memory that the peer may still read, oldest first
        self.credit_waits = 0
        self._urgent: deque[bytes] = deque()
        self._is_mid_message = False
        self._pinning_limits: tuple[int, int | None] | None = None  # asked for on first use

    def enqueue(self, data: bytes, *, urgent: bool) -> None:
        self.enqueued += 1
        if urgent:
            self._urgent.append(data)
        else:
            turn = Turn(None, None)
            turn.copy = Gather([data])
            self.line[turn] = None
        self.on_room()

    def is_idle(self) -> bool:
        return not (self.line or self.enqueued)

    def on_room(self) -> None:
        """Make progress, after credits came back, an offer was released or the line changed.

        It frees released offers, sends the copied messages at the front of the line, and wakes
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
            if turn.copy is not None and not (may_start and protocol.try_send_copy(turn.copy)):
                if not may_start or protocol.credits <= protocol.few_credits:
                    break
                # The peer may owe too few credits to send CREDIT, so the task sends it in steps.
                turn.copy = None
            if turn.copy is None:
                turn.wake()
                break
            del self.line[turn]
            if turn.changes is None:
                self.enqueued -= 1
            if turn.on_sent is not None:
                turn.on_sent()
            turn.wake()
        protocol.wants_room = bool(self.line or self.enqueued or self.offers)
        if self.is_idle() or protocol.watches_credits:
            self._ending.changes.wake_all()

    async def wait_for_spare_credits(self) -> None:
        """See `MessagePipe`. Only one task may wait."""
        protocol, ending = self._protocol, self._ending
        last_frame = protocol.frames_sent + protocol.theirs.window
        self.credit_waits += 1
        protocol.watches_credits = True
        try:
            while protocol.credits <= protocol.few_credits and protocol.frames_sent < last_frame:
                if ending.error:
                    raise ending.failure()
                await ending.changes.wait()
        finally:
            protocol.watches_credits = False

    def on_end(self) -> None:
        """Release the offers and wake the senders. The QP is gone, so the peer cannot read."""
        while self.offers:
            self.offers.popleft().release()
        for turn in self.line:
            turn.wake()

    def try_send(self, data: Any) -> bool:
        """Copy and send a message now, if there are credits and nobody waits.

        Only the usual kinds are tried: flat bytes, or a list of those.
        """
        protocol = self._protocol
        if protocol.wants_room or protocol.send_closed:
            return False
        copy = gather_if_flat(data, self._copy_limit)
        return copy is not None and len(copy) <= self._max_size and protocol.try_send_copy(copy)

    async def send(
        self, data: Any, on_sent: Callable[[], object] | None = None, must_copy: bool = False
    ) -> None:
        """Queue a message, and wait until its buffers are free. See `MessagePipe.send_in_turn`."""
        protocol = self._protocol
        parts = data if isinstance(data, (list, tuple)) else (data,)
        plan = self._prepare(parts, must_copy)
        copy = plan[0] if len(plan) == 1 and isinstance(plan[0], Gather) else None
        changes = WaitQueue(self._reactor)
        checkpoint = changes.pace()
        is_next = checkpoint is None and not (protocol.wants_room or protocol.send_closed)
        if is_next and copy is not None and protocol.try_send_copy(copy):
            if on_sent is not None:
                on_sent()
            return
        turn = Turn(changes, on_sent)
        slices = [part for part in parts if isinstance(part, RegionSlice) and part]
        loans = [Loan(part, turn.fail_for_closed_region) for part in slices]
        self.line[turn] = None
        protocol.wants_room = True
        try:
            if checkpoint is not None:
                await checkpoint
            if copy is not None:
                turn.copy = copy
                self.on_room()
                self.credit_waits += turn in self.line and protocol.credits <= protocol.few_credits
                while turn in self.line and turn.copy is not None:
                    await self._next_change(turn)
            if turn in self.line:
                while self.offers or next(iter(self.line)) is not turn:
                    await self._next_change(turn)
                await self._send_long(turn, plan)
        finally:
            # Drop our views, so that a traceback does not keep the caller's buffers exported.
            plan.clear()
            if copy is not None:
                copy.clear()
            for loan in loans:
                loan.release()
            if turn in self.line:
                del self.line[turn]
                self.on_room()

    def _prepare(self, parts: Sequence[Any], must_copy: bool) -> Plan:
        """Check a message, and choose which of its parts to copy."""
        protocol = self._protocol
        sources = [one if type(one) is bytes else self._source_of(one, must_copy) for one in parts]
        size = sum([one.nbytes if isinstance(one, memoryview) else len(one) for one in sources])
        if size > protocol.theirs.max_size:
            del sources  # as in `send`, for the traceback
            raise too_large(size, protocol.theirs.max_size)
        copy_limit = size if must_copy or size <= protocol.body_bytes else self._copy_limit
        plan: Plan = deque()
        run: list[bytes | memoryview] = []
        for source in sources:
            if isinstance(source, memoryview):
                source = flattened(source, True)
            if not isinstance(source, RegionSlice) and len(source) <= copy_limit:
                run.append(source)
                continue
            if gather := Gather(run):
                plan.append(gather)
            plan.append(source if isinstance(source, RegionSlice) else memoryview(source))
            run = []
        if (gather := Gather(run)) or not plan:
            plan.append(gather)
        return plan

    def is_worth_copying(self, part: Source) -> bool:
        if not isinstance(part, RegionSlice):
            return len(part) <= self._copy_limit
        limit = self._region_copy_limit if self._link.can_use(part) else self._copy_limit
        return not part or (len(part) <= limit and has_view(part))

    def _source_of(self, part: object, must_copy: bool) -> Source:
        if not isinstance(part, RegionSlice):
            return plain_view(part)
        if not part:
            return b""
        is_readable = self._link.peer_can_read(part)
        if is_readable and len(part) > self._region_copy_limit and not must_copy:
            return part
        if has_view(part):
            return part.view
        if not is_readable:
            raise ValueError(
                "a region registered by address cannot be copied, so the peer must read it. "
                "Register it on conn.device, with access=Access.REMOTE_READ."
            )
        return part

    def _next_change(self, turn: Turn) -> Awaitable[None]:
        """Await this before looking again. Raises if the pipe has ended or a region is closed."""
        if self._ending.error:
            raise self._ending.failure()
        if turn.error is not None:
            raise turn.error
        assert turn.changes is not None
        return turn.changes.wait()

    def _may_send_part(self) -> bool:
        """Once the pipe is failing or closing this stays false, so a sender waits for its error."""
        if not self._protocol.may_send_part():
            self.credit_waits += 1
            return False
        return not self._protocol.send_closed

    async def _send_long(self, turn: Turn, plan: Plan) -> None:
        assert turn.changes is not None
        protocol = self._protocol
        size = sum([len(part) for part in plan])
        while not self._may_send_part():
            await self._next_change(turn)
        protocol.send_begin(size, plan[0] if isinstance(plan[0], Gather) else _NOTHING)
        self._is_mid_message = True
        try:
            while plan:
                if not plan[0]:
                    plan.popleft()
                elif not self._may_send_part():
                    await self._next_change(turn)
                elif isinstance(plan[0], Gather):
                    protocol.send_parts(plan[0])
                elif protocol.offers_out >= OFFERS_AHEAD:
                    await self._next_change(turn)
                elif isinstance(plan[0], RegionSlice):
                    self._offer(LentOffer(plan[0], self._abort_for_closed_region))
                    plan.popleft()
                else:
                    await self._pin_and_offer(plan)
            if turn.on_sent is not None:
                turn.on_sent()
            while protocol.offers_out:
                await self._next_change(turn)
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

    async def _pin_and_offer(self, plan: Plan) -> None:
        """Offer a buffer's next piece to the peer. If it cannot be pinned, mark it for copying."""
        if self._pinning_limits is None:
            self._pinning_limits = self._pins.piece_bytes, self._pins.offer_limit
        nbytes, limit = self._pinning_limits
        assert isinstance(plan[0], memoryview)
        is_mutable = type(plan[0].obj) is not bytes
        with plan[0][:nbytes] as piece:
            pin = await self._pins.for_piece(piece, Access.REMOTE_READ, limit)
        if pin is None:
            plan[0], instead = plan[0][nbytes:], Gather([plan[0][:nbytes]])
            plan.appendleft(instead)
        elif self._protocol.send_closed:  # while a worker was pinning
            pin.destroy_now()
        else:
            plan[0] = plan[0][nbytes:]
            self._offer(PinnedOffer(pin, is_mutable))

    def _offer(self, offer: Offer) -> None:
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
