"""The message protocol after the handshake, with no I/O: frames in, frames out, and credits.

A message that fits in a frame goes WHOLE. A long one is a BEGIN with its size, then its bytes in
order: copied in PARTs, or in OFFERs of memory that the receiver reads and then RELEASEs. Each of
those frames costs a credit, which goes back once the application has taken the frame's bytes.
"""

import typing
from collections import deque
from collections.abc import Callable
from io import BytesIO

from .._engine import Gather, RemoteRegion
from .wire import (
    BEGIN,
    CLOSE,
    CREDIT,
    FRAME_SIZE,
    HEADER_BYTES,
    MAX_OFFERS,
    OFFER,
    PART,
    PING,
    PONG,
    RELEASE,
    SIZE,
    SLOT_BYTES,
    WHOLE,
    WIDEN,
    WITHDRAW,
    Feature,
    RecvLimits,
    Violation,
)

SIZE_BYTES = SIZE.size
FRAMES_PER_AUDIT = 256
PARTS_BEFORE_WIDENING = 64  # a connection with only a few long messages needs no wide ring
_WHOLE_HEADERS = [bytes([WHOLE, credits]) for credits in range(256)]
_PART_HEADERS = [bytes([PART, credits]) for credits in range(256)]


class Outlet(typing.Protocol):
    """Where frames go. `Link` documents these."""

    @property
    def widest_frame(self) -> int: ...

    def push(self, head: bytes, rest: Gather | None = None, nbytes: int = 0) -> None: ...

    def has_room(self, frames: int, nbytes: int) -> bool: ...

    def widen(self, on_wide: Callable[[int], object]) -> None: ...


class LongMessage:
    """A message of several frames, as far as it has arrived."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.parts: deque[memoryview | RemoteRegion] = deque()  # each holds a credit
        self.taken = 0
        self.store: BytesIO | None = None  # the bytes taken, between a cancelled recv and the next
        self.is_being_read = False  # the NIC may be reading its first offers
        self.is_dropped = False
        self.has_offers = False
        self.is_fully_copied = False  # `parts` holds a copy of every byte that has not been taken


class Protocol:
    """One end of a connection. It calls back, and none of these callbacks may raise.

    Args:
        on_arrival: The inbox has changed.
        on_room: Credits have come back, or an offer has been released.
        on_end: The peer has closed (None), or has broken the protocol.
        on_audit: Called every `FRAMES_PER_AUDIT`, to check that emitted frames are not piling up.
    """

    def __init__(
        self,
        ours: RecvLimits,
        theirs: RecvLimits,
        outlet: Outlet,
        *,
        on_arrival: Callable[[], object],
        on_room: Callable[[], object],
        on_end: Callable[[Violation | None], object],
        on_audit: Callable[[], object],
    ) -> None:
        self.ours, self.theirs = ours, theirs
        self.on_arrival = on_arrival
        # If set, it takes each whole message that would be next. It may raise `Violation`.
        self.consumer: Callable[[bytes], object] | None = None
        # By kind, what takes the body of a feature's credit-free frame. It may raise `Violation`.
        self.control_handlers: dict[int, Callable[[bytes], object]] = {}
        self.features = ours.features & theirs.features
        self._outlet, self._emit, self._has_room = outlet, outlet.push, outlet.has_room
        self._on_room, self._on_end = on_room, on_end
        self._on_audit = on_audit
        self._next_audit = FRAMES_PER_AUDIT
        self.has_ended = False
        self.send_closed = False

        self.body_bytes = min(theirs.slot_bytes, SLOT_BYTES) - HEADER_BYTES
        self.whole_limit = min(self.body_bytes, theirs.max_size)
        self._wide_body_bytes = self.body_bytes
        self._note_their_frame_size(theirs.slot_bytes)
        self._has_heard_widen = False
        self.credits = self._their_window = theirs.window
        # At or below this, the peer will send CREDIT once it has taken our messages.
        self.few_credits = theirs.window // 2
        self.offers_out = 0
        self.wants_room = False  # a sender is waiting; only then do credits call `on_room`
        self.watches_credits = False  # the same, for a sender that lets others go first
        self._awaits_pong = False

        self.inbox: deque[bytes | LongMessage] = deque()
        self._max_size = ours.max_size
        self._peer_credits = ours.window  # frames that the peer may still send
        self._owed = 0  # credits to return, which the next frame will carry
        self._half_window = (ours.window + 1) // 2
        self._newest: LongMessage | None = None
        self._missing = 0  # bytes of the newest that no frame has covered yet
        self._offers_in = 0
        self._parts_received = 0

        self.frames_sent = 0
        self.messages_sent = self.bytes_sent = 0
        self.messages_received = self.bytes_received = 0

    # Sending. Only the `try_` methods check credits; callers of the others must.

    def try_send(self, data: object) -> bool:
        """Send a one-frame message now; False if it lacks a credit, or others are waiting."""
        if (
            type(data) is bytes
            and len(data) <= self.whole_limit
            and self.credits
            and not (self.wants_room or self.send_closed)
        ):
            self.send_whole(data)
            return True
        return False

    def send_whole(self, data: bytes) -> None:
        self.messages_sent += 1
        self.bytes_sent += len(data)
        self._emit(_WHOLE_HEADERS[self._spend_credit()] + data)

    def try_send_copy(self, data: Gather) -> bool:
        """Send all the frames of a copied message now, or none; False if it lacks the credits."""
        size = len(data)
        if not self.credits:
            return False
        if size <= self.body_bytes or (
            size <= self._wide_body_bytes and self._has_room(1, HEADER_BYTES + size)
        ):
            self._send_copy(_WHOLE_HEADERS[self._spend_credit()], data, size)
        else:
            body = self._body_bytes_for(SIZE_BYTES + size)
            # A long message always leaves a credit, for a WITHDRAW.
            if max((SIZE_BYTES + size + body - 1) // body, 2) >= self.credits:
                return False
            self._send_begin(size, data, body)
            while data:
                self._send_copy(_PART_HEADERS[self._spend_credit()], data, body)
        self.messages_sent += 1
        self.bytes_sent += size
        return True

    def may_send_part(self) -> bool:
        """Whether a long message may send a frame. It keeps one credit back, for a WITHDRAW."""
        return self.credits > 1

    def send_begin(self, size: int, first: Gather) -> None:
        """Begin a long message, with as much of `first` as fits."""
        self._send_begin(size, first, self._body_bytes_for(SIZE_BYTES + len(first)))

    def send_parts(self, data: Gather) -> None:
        """Send as much as the credits allow."""
        body = self._body_bytes_for(len(data))
        while data and self.may_send_part():
            self._send_copy(_PART_HEADERS[self._spend_credit()], data, body)

    def send_offer(self, remote: RemoteRegion) -> None:
        self.offers_out += 1
        self._send_with_credit(OFFER, remote.to_bytes())

    def send_withdraw(self) -> None:
        self._send_with_credit(WITHDRAW, b"")

    def send_ping(self) -> None:
        if not self._awaits_pong:
            self._awaits_pong = True
            self._send(PING)

    def send_control(self, kind: int, body: bytes = b"") -> None:
        """Send a feature's credit-free frame. The caller bounds how many are in flight."""
        self._send(kind, body)

    def send_close(self) -> None:
        self._send(CLOSE)
        self.send_closed = True

    def _send_with_credit(self, kind: int, body: bytes) -> None:
        self.credits -= 1
        self._send(kind, body)

    def _send_begin(self, size: int, first: Gather, body: int) -> None:
        head = bytes((BEGIN, self._spend_credit())) + SIZE.pack(size)
        self._send_copy(head, first, min(body - SIZE_BYTES, size - 1))

    def _send_copy(self, head: bytes, data: Gather, most: int) -> None:
        self._emit(head, data, min(most, len(data)))

    def _spend_credit(self) -> int:
        """Spend a credit on a frame. Gives the credits that the frame is to return."""
        owed = self._owed
        self._owed = 0
        self._peer_credits += owed
        self.credits -= 1
        self.frames_sent += 1
        return owed

    def _body_bytes_for(self, nbytes: int) -> int:
        """Wide, if the peer takes wide frames and there is memory for those that can go now."""
        wide = self._wide_body_bytes
        if nbytes <= self.body_bytes or wide == self.body_bytes:
            return self.body_bytes
        frames = min((nbytes + wide - 1) // wide, self.credits)
        has_room = self._has_room(frames, min(nbytes, frames * wide) + frames * HEADER_BYTES)
        return wide if has_room else self.body_bytes

    def _note_their_frame_size(self, size: int) -> None:
        widest = min(size, self._outlet.widest_frame) - HEADER_BYTES
        self._wide_body_bytes = max(self._wide_body_bytes, widest)

    def _send_widen(self, size: int) -> None:
        self._send(WIDEN, FRAME_SIZE.pack(size))

    def _send(self, kind: int, body: bytes = b"") -> None:
        if not self.send_closed:
            owed, self._owed = self._owed, 0
            self._peer_credits += owed
            self.frames_sent += 1
            self._emit(bytes((kind, owed)) + body)

    # Receiving.

    def receive(self, frame: bytes | memoryview) -> None:
        """Handle a frame from the peer. Malformed bytes end the protocol, and raise nothing."""
        if self.has_ended:
            return
        try:
            if len(frame) < HEADER_BYTES:
                raise Violation("sent a frame with no header")
            if isinstance(frame, bytes):
                pointer = frame  # compiled, this is indexed and sliced at a tenth of the cost
                kind, returned = pointer[0], pointer[1]
            else:
                kind, returned = frame[0], frame[1]
            self.credits += returned
            if self.credits > self._their_window:
                raise Violation("returned more credits than it had been paid")
            if kind == WHOLE:
                if isinstance(frame, bytes):
                    data = pointer[HEADER_BYTES : len(frame)]
                else:
                    data = frame[HEADER_BYTES:].tobytes()
                if (
                    not self._peer_credits
                    or self._missing
                    or self._offers_in
                    or len(data) > self._max_size
                ):
                    self._spend_peer_credit()
                    self._check_start(len(data))
                self._peer_credits -= 1
                if self.consumer is None or self.inbox:
                    self.inbox.append(data)
                    self.on_arrival()
                else:
                    self._note_taken(data)
                    self.consumer(data)
            else:
                view = memoryview(frame) if isinstance(frame, bytes) else frame
                self._receive_other(kind, view[HEADER_BYTES:])
        except Violation as violation:
            self.end()
            self._on_end(violation)
            return
        if self.frames_sent >= self._next_audit:
            self._next_audit = self.frames_sent + FRAMES_PER_AUDIT
            self._on_audit()
        if returned and (self.wants_room or self.watches_credits):
            self._on_room()

    def _receive_other(self, kind: int, body: memoryview) -> None:
        if kind == PART:
            self._receive_part(body)
        elif kind == BEGIN:
            self._receive_begin(body)
        elif kind == OFFER:
            self._receive_offer(body)
        elif kind == WITHDRAW:
            self._receive_withdraw()
        elif kind == RELEASE:
            if not self.offers_out:
                raise Violation("released memory that it had not been offered")
            self.offers_out -= 1
            self._on_room()
        elif kind == PING:
            self._send(PONG)
        elif kind == PONG:
            self._awaits_pong = False
        elif kind == CLOSE:
            self.end()
            self._on_end(None)
        elif kind == WIDEN and Feature.WIDE_FRAMES in self.features:
            if self._has_heard_widen or len(body) < FRAME_SIZE.size:
                raise Violation("widened its frames twice, or to no size")
            self._has_heard_widen = True
            self._note_their_frame_size(FRAME_SIZE.unpack_from(body)[0])
        elif kind in self.control_handlers:
            self.control_handlers[kind](bytes(body))
        elif kind != CREDIT:
            raise Violation(f"sent a frame of the unknown kind {kind}")

    def _spend_peer_credit(self) -> None:
        if not self._peer_credits:
            raise Violation("sent a frame for which it had no credit")
        self._peer_credits -= 1

    def _check_start(self, size: int) -> None:
        if self._missing or self._offers_in:
            raise Violation("began a message in the middle of another")
        if size > self.ours.max_size:
            raise Violation(f"began a message of {size} bytes, past max_size={self.ours.max_size}")

    def _receive_begin(self, body: memoryview) -> None:
        self._spend_peer_credit()
        if len(body) < SIZE_BYTES:
            raise Violation("began a message with no size")
        (size,) = SIZE.unpack_from(body)
        self._check_start(size)
        if size <= len(body) - SIZE_BYTES:
            raise Violation("began a long message that ends in its first frame")
        self._newest, self._missing = LongMessage(size), size
        self.inbox.append(self._newest)
        self._add_part(body[SIZE_BYTES:])

    def _receive_part(self, body: memoryview) -> None:
        self._spend_peer_credit()
        self._parts_received += 1
        if self._parts_received == PARTS_BEFORE_WIDENING and Feature.WIDE_FRAMES in self.features:
            self._outlet.widen(self._send_widen)
        self._add_part(body)

    def _receive_offer(self, body: memoryview) -> None:
        self._spend_peer_credit()
        try:
            remote = RemoteRegion.from_bytes(body[: RemoteRegion.NBYTES + 1])  # never a lease's
        except ValueError:
            raise Violation("sent a malformed offer") from None
        if not remote or self._offers_in == MAX_OFFERS:
            raise Violation(f"made an empty offer, or more than {MAX_OFFERS} at once")
        self._offers_in += 1
        self._add_part(remote)

    def _add_part(self, part: memoryview | RemoteRegion) -> None:
        message = self._newest
        if message is None or not self._missing or len(part) > self._missing:
            raise Violation("sent more bytes than it had announced")
        self._missing -= len(part)
        message.parts.append(part)
        message.has_offers |= isinstance(part, RemoteRegion)
        message.is_fully_copied = not (self._missing or message.has_offers)
        self.on_arrival()

    def _receive_withdraw(self) -> None:
        self._spend_peer_credit()
        message, self._newest, self._missing = self._newest, None, 0
        if message is not None and self.inbox and self.inbox[-1] is message:
            self.inbox.pop()
            message.is_dropped = True
            if not message.is_being_read:
                self._discard(message)
            self.on_arrival()
        self._return_credit()

    # Taking from the head of the inbox.

    def take_whole(self) -> bytes:
        data: bytes = self.inbox.popleft()  # type: ignore[assignment]
        self._note_taken(data)
        return data

    def _note_taken(self, data: bytes) -> None:
        self.messages_received += 1
        self.bytes_received += len(data)
        self._return_credit()

    def should_await_all_parts(self, message: LongMessage) -> bool:
        """True while its sender surely has credits for more parts. Waiting for all of them lets
        the message be taken in one step.

        We may owe just under half of the window, and the sender keeps one credit back.
        """
        is_untouched = not (message.taken or message.has_offers or message.is_fully_copied)
        return is_untouched and len(message.parts) < self.ours.window - self._half_window

    def take_joined(self, message: LongMessage) -> bytes:
        """Take a fully copied message, of which nothing has been taken yet."""
        data = b"".join(message.parts)  # type: ignore[arg-type]
        self._finish_taking(message)
        return data

    def take_parts(self, message: LongMessage) -> Gather:
        """As `take_joined`, with no copy."""
        parts = Gather(list(message.parts))  # type: ignore[arg-type]
        self._finish_taking(message)
        return parts

    def take_into(self, message: LongMessage, view: memoryview) -> None:
        """As `take_joined`, into the start of `view`."""
        start = 0
        for part in message.parts:
            end = start + len(part)
            view[start:end] = part  # type: ignore[assignment]
            start = end
        self._finish_taking(message)

    def _finish_taking(self, message: LongMessage) -> None:
        self._owed += len(message.parts) - 1
        message.parts.clear()
        self._return_credit()
        self._note_long_taken(message)

    def _note_long_taken(self, message: LongMessage) -> None:
        self.inbox.popleft()
        if message is self._newest:
            self._newest = None
        self.messages_received += 1
        self.bytes_received += message.size

    def take_bytes(self, message: LongMessage, nbytes: int) -> None:
        """Note that `nbytes` of the first part were stored. The last byte ends the message."""
        message.taken += nbytes
        if nbytes < len(message.parts[0]):
            message.parts[0] = message.parts[0][nbytes:]
        else:
            self._retire(message.parts.popleft())
        if message.taken == message.size:
            self._note_long_taken(message)

    def end_read(self, message: LongMessage) -> None:
        """The NIC has stopped reading its offers, which a withdrawal had to wait for."""
        message.is_being_read = False
        if message.is_dropped:
            self._discard(message)

    def _discard(self, message: LongMessage) -> None:
        while message.parts:
            self._retire(message.parts.popleft())

    def _retire(self, part: memoryview | RemoteRegion) -> None:
        if isinstance(part, RemoteRegion):
            self._offers_in -= 1
            self._owed += 1
            self._send(RELEASE)
        else:
            self._return_credit()

    def _return_credit(self) -> None:
        self._owed += 1
        if self._owed >= self._half_window:
            self._send(CREDIT)

    def end(self) -> None:
        """Stop sending and receiving. The inbox keeps the messages that have fully arrived."""
        self.has_ended = self.send_closed = True
        message, self._newest = self._newest, None
        if (self._missing or self._offers_in) and self.inbox and self.inbox[-1] is message:
            assert isinstance(message, LongMessage)
            message.is_dropped = True
            self.inbox.pop()

    def drop_inbox(self) -> None:
        """Discard the messages that have not been taken."""
        for message in self.inbox:
            if isinstance(message, LongMessage):
                message.is_dropped = True
        self.inbox.clear()
