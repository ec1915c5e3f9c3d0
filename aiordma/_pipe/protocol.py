"""The message protocol after the handshake, with no I/O: frames in, frames out, and credits.

A message that fits in a frame goes WHOLE. A long one is a BEGIN with its size, then its bytes in
order: copied in PARTs, or in OFFERs of memory that the receiver reads and then RELEASEs. Each of
those frames costs a credit, which goes back once the application has taken the frame's bytes.
"""

from collections import deque
from collections.abc import Callable
from io import BytesIO

from .._engine import RemoteRegion
from .wire import (
    BEGIN,
    CLOSE,
    CREDIT,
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
    WITHDRAW,
    RecvLimits,
    Violation,
)

FRAMES_PER_AUDIT = 256
_WHOLE_HEADERS = [bytes([WHOLE, credits]) for credits in range(256)]


class LongMessage:
    """A message of several frames, as far as it has arrived."""

    __slots__ = ("is_being_read", "is_dropped", "parts", "size", "store", "taken")

    def __init__(self, size: int) -> None:
        self.size = size
        self.parts: deque[memoryview | RemoteRegion] = deque()  # each holds a credit
        self.taken = 0
        self.store: BytesIO | None = None  # the bytes taken, between a cancelled recv and the next
        self.is_being_read = False  # the NIC is reading the first part
        self.is_dropped = False


class Protocol:
    """One end of a connection. It calls back, and none of these callbacks may raise.

    Args:
        emit: Send this frame.
        on_arrival: The inbox has changed.
        on_room: Credits have come back, or an offer has been released.
        on_end: The peer has closed (None), or has broken the protocol.
        on_audit: Called every `FRAMES_PER_AUDIT`, to check that emitted frames are not piling up.
    """

    def __init__(
        self,
        ours: RecvLimits,
        theirs: RecvLimits,
        *,
        emit: Callable[[bytes], object],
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
        self._emit, self._on_room, self._on_end = emit, on_room, on_end
        self._on_audit = on_audit
        self._next_audit = FRAMES_PER_AUDIT
        self.has_ended = False
        self.send_closed = False

        self.body_bytes = min(theirs.slot_bytes, SLOT_BYTES) - HEADER_BYTES
        self.whole_limit = min(self.body_bytes, theirs.max_size)
        self.credits = self._their_window = theirs.window
        self.offers_out = 0
        self.wants_room = False  # a sender is waiting; only then do credits call `on_room`
        self._awaits_pong = False

        self.inbox: deque[bytes | LongMessage] = deque()
        self._max_size = ours.max_size
        self._peer_credits = ours.window  # frames that the peer may still send
        self._owed = 0  # credits to return, which the next frame will carry
        self._half_window = (ours.window + 1) // 2
        self._newest: LongMessage | None = None
        self._missing = 0  # bytes of the newest that no frame has covered yet
        self._offers_in = 0

        self.frames_sent = 0
        self.messages_sent = self.bytes_sent = 0
        self.messages_received = self.bytes_received = 0

    # Sending. Only `try_send` checks credits; callers of the others must.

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
        owed = self._owed
        self._owed = 0
        self._peer_credits += owed
        self.credits -= 1
        self.frames_sent += 1
        self.messages_sent += 1
        self.bytes_sent += len(data)
        self._emit(_WHOLE_HEADERS[owed] + data)

    def may_send_part(self) -> bool:
        """Whether a long message may send a frame. It keeps one credit back, for a WITHDRAW."""
        return self.credits > 1

    def send_begin(self, size: int, first: bytes) -> None:
        self._send_with_credit(BEGIN, SIZE.pack(size) + first)

    def send_part(self, data: bytes) -> None:
        self._send_with_credit(PART, data)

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

    def _send(self, kind: int, body: bytes = b"") -> None:
        if not self.send_closed:
            owed, self._owed = self._owed, 0
            self._peer_credits += owed
            self.frames_sent += 1
            self._emit(bytes((kind, owed)) + body)

    # Receiving.

    def receive(self, frame: bytes) -> None:
        """Handle a frame from the peer. Malformed bytes end the protocol, and raise nothing."""
        if self.has_ended:
            return
        try:
            if len(frame) < HEADER_BYTES:
                raise Violation("sent a frame with no header")
            returned = frame[1]
            self.credits += returned
            if self.credits > self._their_window:
                raise Violation("returned more credits than it had been paid")
            if frame[0] == WHOLE:
                pointer = frame  # compiled, this is sliced at a tenth of the cost
                data = pointer[HEADER_BYTES : len(frame)]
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
                self._receive_other(frame[0], memoryview(frame)[HEADER_BYTES:])
        except Violation as violation:
            self.end()
            self._on_end(violation)
            return
        if self.frames_sent >= self._next_audit:
            self._next_audit = self.frames_sent + FRAMES_PER_AUDIT
            self._on_audit()
        if returned and self.wants_room:
            self._on_room()

    def _receive_other(self, kind: int, body: memoryview) -> None:
        if kind == BEGIN:
            self._receive_begin(body)
        elif kind == PART:
            self._spend_peer_credit()
            self._add_part(body)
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
        if len(body) < SIZE.size:
            raise Violation("began a message with no size")
        (size,) = SIZE.unpack_from(body)
        self._check_start(size)
        if size <= len(body) - SIZE.size:
            raise Violation("began a long message that ends in its first frame")
        self._newest, self._missing = LongMessage(size), size
        self.inbox.append(self._newest)
        self._add_part(body[SIZE.size :])

    def _receive_offer(self, body: memoryview) -> None:
        self._spend_peer_credit()
        try:
            remote = RemoteRegion.from_bytes(body)
        except ValueError:
            raise Violation("sent a malformed offer") from None
        if not remote or self._offers_in == MAX_OFFERS:
            raise Violation(f"made an empty offer, or more than {MAX_OFFERS} at once")
        self._offers_in += 1
        self._add_part(remote)

    def _add_part(self, part: memoryview | RemoteRegion) -> None:
        if self._newest is None or not self._missing or len(part) > self._missing:
            raise Violation("sent more bytes than it had announced")
        self._missing -= len(part)
        self._newest.parts.append(part)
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

    def take_bytes(self, message: LongMessage, nbytes: int) -> None:
        """Note that `nbytes` of the first part were stored. The last byte ends the message."""
        message.taken += nbytes
        if nbytes < len(message.parts[0]):
            message.parts[0] = message.parts[0][nbytes:]
        else:
            self._retire(message.parts.popleft())
        if message.taken == message.size:
            self.inbox.popleft()
            if message is self._newest:
                self._newest = None
            self.messages_received += 1
            self.bytes_received += message.size

    def end_read(self, message: LongMessage) -> None:
        """The NIC has stopped reading the first part, which a withdrawal had to wait for."""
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
