"""One end of a link: its rails, its messages, its leases, and fencing. No I/O.

An end whose QP of a rail is destroyed says so with DOWN, over another rail. The peer then destroys
its own QP, which fences the rail, and sends its own DOWN. The link ends with its last rail.
"""

import copy
from collections.abc import Callable

from ..._errors import ClosedError, ConnectionLostError, PeerClosedError, RdmaError
from ..._pipe import RECALL, RETURNED, Borrower, Lender, Violation
from . import wire
from .schedule import Rail, Scheduler
from .stream import Stream

# Rails that a client keeps beside their successors, or does not confirm to be down.
MOST_RAILS_KEPT = 4 * wire.MAX_RAILS
MOST_CONTROL_WAITING = 2 * MOST_RAILS_KEPT
_FLUSHED_FRAME = bytes([wire.FLUSHED])


class Session:
    """It calls back, and none of these callbacks may raise.

    Args:
        max_size: The largest message that this end takes.
        causes: Says why each rail is down, for an error.
        on_change: Something that a caller may be waiting for has changed.
        on_fenced: Both ends have destroyed a rail, and the link goes on.

    Attributes:
        rails: Those whose QPs are not destroyed, by number.
        error: Why it has ended. It is set only once every QP is destroyed.
        max_size: The largest message that the peer takes.
        their_devices: By slot, the id of the peer's device on the last rail that was up.
        peer_is_ready: The client has tried each of its rails once.
    """

    def __init__(
        self,
        max_size: int,
        *,
        causes: Callable[[], str],
        on_change: Callable[[], object],
        on_fenced: Callable[[Rail], object],
    ) -> None:
        self.rails: dict[int, Rail] = {}
        self.error: RdmaError | None = None
        self.max_size = 0
        self.their_devices: dict[int, int] = {}
        self.is_closing = self.peer_is_ready = False
        self.scheduler = Scheduler(self._no_rail, on_change)
        self.messages = Stream(wire.MESSAGES, self._send)
        self._control = Stream(wire.CONTROL, self._send)
        self.lender = Lender(self._put_control, wire.BODY_BYTES)
        self._borrower = Borrower(self._put_control, self.scheduler.end_leases)
        self._our_max_size = max_size
        self._causes, self._on_change, self._on_fenced = causes, on_change, on_fenced
        self._carrier: Rail | None = None  # of our streams
        self._ending: RdmaError | None = None
        self._unfenced: dict[int, Rail] = {}  # destroyed here, but perhaps not at the peer
        self._down_early: dict[int, int] = {}  # by slot, a rail whose DOWN came before it did
        self._parts: list[bytes | memoryview] = []  # of the message being taken
        self._arriving_bytes = 0

    @property
    def is_ending(self) -> bool:
        return self._ending is not None

    def failure(self) -> RdmaError:
        assert self.error is not None
        return copy.copy(self.error)  # each task gets its own traceback

    # Rails.

    def can_attach(self, number: int) -> bool:
        return (
            not self.is_ending
            and number not in self.rails
            and number not in self._unfenced
            and len(self.rails) + len(self._unfenced) < MOST_RAILS_KEPT
        )

    def attach(self, rail: Rail) -> None:
        """It is up once the peer's RAIL arrives. So the peer can fence any that we write on."""
        self.rails[rail.number] = rail
        if self._down_early.get(rail.slot) == rail.number:
            rail.is_fenced = True
            self.destroy(rail, "the peer gave it up as it was joining")
        else:
            rail.send(wire.RAIL_FRAME.pack(wire.RAIL, rail.device_id, self._our_max_size))

    def say_ready(self) -> None:
        self._put_control(wire.READY, b"")

    def destroy(self, rail: Rail, cause: str) -> None:
        rail.is_failing, rail.cause = True, rail.cause or cause
        rail.destroy()

    def on_destroyed(self, rail: Rail, cause: str) -> None:
        """Our QP of the rail is gone, and no more of its frames will come."""
        if self.rails.get(rail.number) is not rail:
            return
        del self.rails[rail.number]
        was_up, rail.is_up = rail.is_up, False
        rail.is_failing, rail.cause = True, rail.cause or cause
        if was_up:
            self.scheduler.remove(rail)
        if not self.rails:
            self.fail(ConnectionLostError(f"every rail is down. {self._causes()}"))
        elif not self.is_ending:
            self._choose_carrier()
            said = rail.cause.encode(errors="replace")[: wire.CAUSE_BYTES]
            self._put_control(wire.DOWN, wire.DOWN_BODY.pack(rail.number) + said)
            if rail.is_fenced:
                self._finish_fencing(rail)
            elif was_up:
                self._unfenced[rail.number] = rail
        self._on_change()

    def _choose_carrier(self) -> None:
        if self._carrier is None or not self._carrier.is_up:
            self._carrier = next(iter(self.scheduler.rails), None)
            self.messages.send_again()  # first, as CLOSE must follow them
            self._control.send_again()

    def _finish_fencing(self, rail: Rail) -> None:
        self.scheduler.on_fenced(rail)
        self._on_fenced(rail)

    def _no_rail(self) -> RdmaError:
        return ConnectionLostError(
            f"every rail on which both ends have registered these tensors is down. {self._causes()}"
        )

    # Messages.

    def send(self, message: bytes) -> int:
        """Queue it. It has all gone to a rail once `messages.sent` is what this returns."""
        rest = memoryview(message)
        while len(rest) > wire.BODY_BYTES:
            self.messages.put(wire.PART, rest[: wire.BODY_BYTES])
            rest = rest[wire.BODY_BYTES :]
        self.messages.put(wire.LAST, rest)
        return self.messages.sent + len(self.messages.waiting)

    def has_sent(self, end: int) -> bool:
        """Whether a NIC has the messages up to `end`, so that closing cannot lose them."""
        carrier = self._carrier
        return self.messages.sent >= end and not (carrier is not None and carrier.has_unsent)

    def on_sent(self) -> None:
        self._on_change()

    def take(self) -> bytes | None:
        """The next message; None if it has not all arrived. What has arrived leaves the window."""
        while self.messages.inbox:
            kind, body = self.messages.take()
            self._parts.append(body)
            if kind == wire.LAST:
                parts, self._parts = self._parts, []
                return b"".join(parts)
        return None

    def _send(self, frame: bytes) -> None:
        if self._carrier is not None and not self.is_ending:
            self._carrier.send(frame)

    def _put_control(self, kind: int, body: bytes) -> None:
        self._control.put(kind, body)
        if len(self._control.waiting) > MOST_CONTROL_WAITING:
            self.on_violation(Violation("does not acknowledge what it is sent"))

    # Receiving.

    def receive(self, rail: Rail, frame: bytes) -> None:
        """Handle a frame from the peer. Malformed bytes end the link, and raise nothing."""
        if self.is_ending or self.rails.get(rail.number) is not rail:
            return
        try:
            kind = frame[0] if frame else None
            if not rail.is_up:
                self._on_rail(rail, frame)
            elif kind == wire.FLUSH:
                rail.send(_FLUSHED_FRAME)
            elif kind == wire.FLUSHED:
                self.scheduler.on_flushed(rail)
            elif kind == wire.ITEM and len(frame) >= wire.ITEM_HEADER.size:
                self._on_item(frame)
            elif kind == wire.ACK and len(frame) >= wire.ACK_FRAME.size:
                _, stream, received, taken = wire.ACK_FRAME.unpack_from(frame)
                self._stream(stream).on_ack(received, taken)
                self._on_change()
            else:
                raise Violation("sent a frame that is cut short, or of an unknown kind")
        except Violation as violation:
            self.on_violation(violation)

    def _stream(self, number: int) -> Stream:
        if number not in (wire.MESSAGES, wire.CONTROL):
            raise Violation("named an unknown stream")
        return self.messages if number == wire.MESSAGES else self._control

    def _on_rail(self, rail: Rail, frame: bytes) -> None:
        if len(frame) < wire.RAIL_FRAME.size or frame[0] != wire.RAIL:
            raise Violation("began a rail with the wrong frame")
        _, rail.their_device_id, self.max_size = wire.RAIL_FRAME.unpack_from(frame)
        self.their_devices[rail.slot] = rail.their_device_id
        rail.is_up = True
        self.scheduler.add(rail)
        self._choose_carrier()
        self._on_change()

    def _on_item(self, frame: bytes) -> None:
        _, number, place, kind = wire.ITEM_HEADER.unpack_from(frame)
        stream, body = self._stream(number), memoryview(frame)[wire.ITEM_HEADER.size :]
        if not stream.on_item(place, kind, body):
            return
        if stream is self._control:
            stream.take()
            self._on_control(kind, bytes(body))
            return
        self._arriving_bytes += len(body)
        is_allowed = kind == wire.LAST or (kind == wire.PART and len(body) == wire.BODY_BYTES)
        if not is_allowed or self._arriving_bytes > self._our_max_size:
            stream.inbox.pop()
            raise Violation(f"sent a malformed message, or one past max_size={self._our_max_size}")
        if kind == wire.LAST:
            self._arriving_bytes = 0
        self._on_change()

    def _on_control(self, kind: int, body: bytes) -> None:
        if kind == wire.DOWN and len(body) >= wire.DOWN_BODY.size:
            said = body[wire.DOWN_BODY.size :][: wire.CAUSE_BYTES].decode(errors="replace")
            self._on_down(wire.DOWN_BODY.unpack_from(body)[0], said)
        elif kind == wire.READY:
            self.peer_is_ready = True
            self._on_change()
        elif kind == RECALL:
            self._borrower.on_recall(body)
        elif kind == RETURNED:
            self.lender.on_returned(body)
        elif kind == wire.CLOSE and body:
            self._control.acknowledge()
            if body[0]:
                self.fail(ConnectionLostError("the peer closed the rails after an error"))
            else:
                self.fail(PeerClosedError("the peer closed the rails"))
        else:
            raise Violation("sent a control item that is cut short, or of an unknown kind")

    def _on_down(self, number: int, said: str) -> None:
        if (rail := self._unfenced.pop(number, None)) is not None:
            self._finish_fencing(rail)
        elif (rail := self.rails.get(number)) is not None:
            rail.is_fenced = True
            self.destroy(rail, f"the peer gave it up, saying {said!r}")
        else:
            slot = number % wire.MAX_RAILS
            self._down_early[slot] = max(number, self._down_early.get(slot, 0))

    # Ending.

    def close(self, *, after_error: bool) -> None:
        """Send CLOSE, after the messages that have gone to a rail. Then wait for `is_flushed`."""
        if not self.is_closing:
            self.is_closing = True
            self.messages.waiting.clear()
            self._put_control(wire.CLOSE, bytes([after_error]))
            self._on_change()

    def is_flushed(self) -> bool:
        return self.is_ending or not (self._control.waiting or self._control.unacknowledged)

    def on_violation(self, violation: Violation) -> None:
        self.fail(
            ConnectionLostError(
                f"the rails were lost: the peer {violation}. "
                "It is faulty, or does not speak this protocol."
            )
        )

    def fail(self, error: RdmaError) -> None:
        """Destroy every rail, and then end. The first error wins."""
        if self._ending is None:
            self._ending = ClosedError("the rails are closed") if self.is_closing else error
            for rail in list(self.rails.values()):
                self.destroy(rail, str(self._ending))
        if not self.rails and self.error is None:
            self.error = self._ending
            self._unfenced.clear()
            self.scheduler.end(self.failure)
            self.lender.on_end()
            self._on_change()
