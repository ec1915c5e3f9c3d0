"""RPC frames on a pipe: each is handed on as it arrives, from the loop's own callback."""

from collections.abc import Awaitable

from .._engine import Gather
from .._errors import RdmaError
from .._pipe import Feature, LongReader, Violation, new_store
from .._pipe.pipe import MessagePipe
from ._assembler import Assembler
from ._frame_sender import SMALL_BYTES, FrameSender, OnSent
from ._frames import (
    ABANDON,
    ATTACHED,
    HEADER,
    MAX_ASKS,
    MAX_TRANSFERS,
    OPEN,
    PLACE,
    Frame,
    FrameHandler,
    parse_rest,
    split_header,
    split_rest,
)

_HEADER_BYTES = HEADER.size


class Framer:
    """Splits messages into frames. It never pauses, so no CANCEL waits behind a call."""

    def __init__(self, pipe: MessagePipe, handler: FrameHandler, max_calls: int) -> None:
        self.max_calls = max_calls
        self._pipe = pipe
        self._handler = handler
        self._on_frame = handler.on_frame
        self._has_pieces = Feature.RPC_PIECES in pipe.features
        # Made on first use, as many connections carry only small frames.
        self._sender: FrameSender | None = None
        self._assembler: Assembler | None = None

    def start(self) -> None:
        self._pipe.deliver_to(self)

    def try_send(self, frame: Frame) -> bool:
        """Send a frame now, if it need not wait."""
        if type(frame) is bytes and len(frame) <= SMALL_BYTES:
            return self._pipe.try_send(frame)
        return self._get_sender().try_send(frame)

    def send_in_turn(self, frame: Frame, on_sent: OnSent) -> Awaitable[None]:
        """See `MessagePipe.send_in_turn`. The frames of other tasks may overtake it."""
        return self._get_sender().send(frame, on_sent)

    def send(self, frame: Frame) -> Awaitable[None]:
        if type(frame) is bytes and len(frame) <= SMALL_BYTES:
            return self._pipe.send(frame)
        return self.send_in_turn(frame, None)

    def give_up(self, call_id: int) -> None:
        if self._sender is not None:
            self._sender.give_up(call_id)

    def _get_sender(self) -> FrameSender:
        if self._sender is None:
            self._sender = FrameSender(self._pipe, self.max_calls)
        return self._sender

    def enqueue(self, frame: bytes, *, urgent: bool = False) -> None:
        """Queue a short frame without waiting, or fail the pipe if too many are queued."""
        # A call queues at most three control frames; more means that the peer is not reading.
        if self._pipe.enqueued > 4 * self.max_calls + MAX_TRANSFERS + MAX_ASKS:
            self._pipe.fail(Violation("goes on with its calls, and takes no answers"))
        else:
            self._pipe.enqueue(frame, urgent=urgent)

    def on_message(self, message: bytes) -> None:
        frame, size = message, len(message)
        if size < _HEADER_BYTES:
            raise Violation("sent a call or a reply with no header")
        kind, call_id = frame[0], 0
        for i in range(1, _HEADER_BYTES):  # compiled, this is far faster than `HEADER.unpack`
            call_id = call_id << 8 | frame[i]
        rest = frame[_HEADER_BYTES:size]
        if kind & ATTACHED:
            self._on_frame(kind ^ ATTACHED, call_id, *split_rest(kind, Gather([rest])))
        elif self._is_of_transfer(kind):
            self._on_transfer_frame(kind, call_id, Gather([rest]))
        else:
            self._on_frame(kind, call_id, rest, ())

    def on_copied_message(self, message: Gather) -> None:
        kind, call_id = split_header(message)
        if self._is_of_transfer(kind):
            self._on_transfer_frame(kind, call_id, message)
        else:
            self._on_frame(kind & ~ATTACHED, call_id, *split_rest(kind, message))

    async def on_long_message(self, reader: LongReader) -> None:
        """Each attachment is read into memory of its own."""
        if reader.size < _HEADER_BYTES:
            raise Violation("sent a call or a reply with no header")
        header = bytearray(_HEADER_BYTES)
        if not await reader.fill(memoryview(header)):
            return
        kind, call_id = HEADER.unpack(header)
        parser = parse_rest(kind, reader.size - _HEADER_BYTES)
        try:
            wanted = next(parser)
            while True:
                store = new_store(wanted)
                with store.getbuffer() as view:
                    if not await reader.fill(view):
                        return
                wanted = parser.send(store)
        except StopIteration as done:
            if self._is_of_transfer(kind):
                self._on_transfer_frame(kind, call_id, Gather([done.value[0]]))
            else:
                self._on_frame(kind & ~ATTACHED, call_id, *done.value)
        except RdmaError as error:
            if self._is_of_transfer(kind):  # the transfer cannot go on without these bytes
                raise
            if await reader.skip():
                self._handler.on_unreadable(kind & ~ATTACHED, call_id, error)

    def _is_of_transfer(self, kind: int) -> bool:
        return self._has_pieces and OPEN <= kind <= ABANDON

    def _on_transfer_frame(self, kind: int, number: int, body: Gather) -> None:
        if kind != PLACE:
            if self._assembler is None:
                self._assembler = Assembler(self._pipe, self._handler, self.max_calls, self.enqueue)
            self._assembler.on_frame(kind, number, body)
        elif self._sender is not None:
            self._sender.on_place(number, body.take(len(body)))

    def on_end(self) -> None:
        for half in self._sender, self._assembler:
            if half is not None:
                half.on_end()
        self._handler.on_end()
