"""A comm's receive buffer."""

from collections import deque

from .._errors import ClosedError
from .._pipe import MessagePipe
from .._runtime import current_runtime
from ._frames import receive_frames

READ_AHEAD = 16 << 20
FRAME_OVERHEAD = 512  # roughly what Python keeps for each, so that tiny messages are bounded too


class Inbox:
    """Receives Dask's messages before they are read, so that a write need not wait for a read.

    It begins another message whenever less than `READ_AHEAD` bytes are unread. Queueing at the
    writer instead would need a copy, or leave the NIC reading memory that the caller may change.
    """

    def __init__(self, pipe: MessagePipe) -> None:
        runtime = current_runtime()
        self._pipe = pipe
        self._messages: deque[list[memoryview]] = deque()
        self._nbytes = 0
        self._error: Exception | None = None  # why no more will be read
        self._is_discarding = False
        self._arrivals, self._room = runtime.wait_queue(), runtime.wait_queue()
        runtime.loop.spawn(self._read_ahead, self._on_task_end)

    @property
    def is_exhausted(self) -> bool:
        return self._error is not None and not self._messages

    async def take(self) -> list[memoryview]:
        """The next message's frames; after the last, it raises what ended them."""
        await self._arrivals.until(lambda: self._messages or self._error)
        if not self._messages:
            assert self._error is not None
            raise self._error.with_traceback(None)
        self._nbytes -= _cost(self._messages[0])
        self._room.wake_one()
        return self._messages.popleft()

    def discard(self) -> None:
        """Nobody will read any more, but a peer that is closing too must not wait for room."""
        self._is_discarding = True
        self._messages.clear()
        self._nbytes = 0
        self._room.wake_one()
        self._fail(ClosedError("it is closed"))

    async def _read_ahead(self) -> None:
        try:
            while True:
                # No variable holds the frames, or they would live until the next message.
                self._add(await receive_frames(self._pipe))
                while self._nbytes >= READ_AHEAD:
                    await self._room.wait()
        except Exception as error:
            self._fail(error.with_traceback(None))
            if self._pipe.connected:  # the peer's write would wait for ever
                self._pipe.abort()

    def _add(self, frames: list[memoryview]) -> None:
        if not self._is_discarding:
            self._messages.append(frames)
            self._nbytes += _cost(frames)
            self._arrivals.wake_one()

    def _on_task_end(self) -> None:
        self._fail(ClosedError("the event loop is shutting down"))

    def _fail(self, error: Exception) -> None:
        self._error = self._error or error
        self._arrivals.wake_all()


def _cost(frames: list[memoryview]) -> int:
    return sum(map(len, frames)) + FRAME_OVERHEAD * (1 + len(frames))
