"""RPC frames on a pipe: each is handed on as it arrives, from the loop's own callback."""

from typing import Protocol

from .._errors import RdmaError
from .._pipe import LongReader, Violation, new_store
from .._pipe.pipe import MessagePipe
from ._frames import ATTACHED, HEADER, Attachments, parse_rest, split_rest

_HEADER_BYTES = HEADER.size


class FrameHandler(Protocol):
    """A client's `Caller`, or a server's `Dispatcher`. All but the last may raise `Violation`."""

    def on_frame(self, kind: int, call_id: int, body: bytes, attachments: Attachments) -> None: ...

    def on_unreadable(self, kind: int, call_id: int, error: RdmaError) -> None: ...

    def on_end(self) -> None: ...


class Framer:
    """Splits messages into frames. It never pauses, so no CANCEL waits behind a call."""

    def __init__(self, pipe: MessagePipe, handler: FrameHandler, max_calls: int) -> None:
        self.max_calls = max_calls
        self._pipe = pipe
        self._handler = handler
        self._on_frame = handler.on_frame

    def start(self) -> None:
        self._pipe.deliver_to(self)

    def enqueue(self, frame: bytes, *, urgent: bool = False) -> None:
        """Queue a short frame without waiting, or fail the pipe if too many are queued."""
        # A call queues at most three control frames; more means that the peer is not reading.
        if self._pipe.enqueued > 4 * self.max_calls:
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
            self._on_frame(kind ^ ATTACHED, call_id, *split_rest(kind, rest))
        else:
            self._on_frame(kind, call_id, rest, ())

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
            self._on_frame(kind & ~ATTACHED, call_id, *done.value)
        except RdmaError as error:
            if await reader.skip():
                self._handler.on_unreadable(kind & ~ATTACHED, call_id, error)

    def on_end(self) -> None:
        self._handler.on_end()
