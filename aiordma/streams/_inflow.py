"""A stream's receive buffer."""

from collections import deque
from collections.abc import Callable

from .._errors import ClosedError, PeerClosedError, RdmaError
from .._pipe import MessagePipe
from ._wire import END

READ_AHEAD = 1 << 20


class Inflow:
    """Reads ahead, as a kernel does for TCP. Without that, a large write would wait for the
    peer's read, and two ends that both write first would wait for each other.

    Attributes:
        chunks: What has arrived and not been taken.
        has_ended: Nothing more will arrive.
        error: Why, unless it was the end of the stream.
        aborts_at_shutdown: Whether cancelling its task aborts the connection.
    """

    def __init__(self, pipe: MessagePipe, on_change: Callable[[], object]) -> None:
        self.chunks: deque[bytes | memoryview] = deque()
        self.has_ended = False
        self.error: RdmaError | None = None
        self.aborts_at_shutdown = True
        self._pipe = pipe
        self._on_change = on_change
        self._nbytes = 0
        self._is_discarding = False
        self._room = pipe.runtime.wait_queue()

    def start(self) -> None:
        """Its task ends when the connection is closed after `discard`, if not before."""
        self._pipe.runtime.loop.spawn(self._read_ahead, self._on_task_end)

    def take(self, most: int) -> bytes | memoryview:
        """The first chunk, or its start."""
        chunk = self.chunks.popleft()
        if len(chunk) > most:
            view = memoryview(chunk)
            chunk = view[:most]
            self.chunks.appendleft(view[most:])
        self._nbytes -= len(chunk)
        self._room.wake_all()
        return chunk

    def discard(self) -> None:
        """Nobody will read any more, but a peer that is closing too must not wait for room."""
        self._is_discarding = True
        self.chunks.clear()
        self._nbytes = 0
        self._room.wake_all()

    async def _read_ahead(self) -> None:
        try:
            while (chunk := await self._pipe.recv()) != END:
                if not self._is_discarding:
                    self.chunks.append(chunk)
                    self._nbytes += len(chunk)
                    self._on_change()
                while self._nbytes >= READ_AHEAD:
                    await self._room.wait()
        except PeerClosedError:
            pass
        except RdmaError as error:
            self.error = error
        self.has_ended = True
        self._on_change()

    def _on_task_end(self) -> None:
        if self.aborts_at_shutdown and not self.has_ended:
            self.has_ended, self.error = True, ClosedError("the event loop is shutting down")
            self._pipe.abort()
            self._on_change()
