"""An argument that is a stream, as its handler reads it."""

import copy
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, Self

from .._pipe import Violation
from .._runtime import Runtime
from ._codec import UNTYPED, Malformed, Unpacker
from ._errors import INVALID_ITEM, Error
from ._framer import Framer
from ._frames import STREAM_WINDOW, Attachments, more_frame

_GRANT = STREAM_WINDOW // 2


class Input:
    """The items that a client sends for one call.

    The client is asked for none until the handler first reads, so a call that never ran leaves the
    caller's iterator untouched.

    Attributes:
        at: The argument's position or keyword.
        on_change: Called when there is an item or an end, for a reader in a thread.
    """

    def __init__(self, runtime: Runtime, framer: Framer, call_id: int, at: int | str) -> None:
        self.at = at
        self.on_change: Callable[[], object] = lambda: None
        self.loop = runtime.loop
        self._framer, self._id = framer, call_id
        self._changes = runtime.wait_queue()
        self._unpacker = UNTYPED
        self._items: deque[tuple[bytes, Attachments]] = deque()
        self._window = self._taken = 0
        self._has_asked = self._is_complete = False
        self._error: Exception | None = None

    def open(self, unpacker: Unpacker, *, blocking: bool) -> object:
        """The iterator to give to the handler."""
        self._unpacker = unpacker
        return BlockingItems(self) if blocking else Items(self)

    def on_item(self, body: bytes, attachments: Attachments) -> None:
        if not self._window or self._is_complete:
            raise Violation("sent an item that was not asked for")
        self._window -= 1
        if self._error is None:
            self._items.append((body, attachments))
            self._wake()

    def on_end(self) -> None:
        self._is_complete = True
        self._wake()

    def fail(self, error: Exception) -> None:
        """Make reading raise from now on, so that a cut stream never passes for a whole one."""
        if self._error is None:
            self._error = error
            self._items.clear()
            self._wake()

    def ask(self) -> None:
        if not self._has_asked:
            self._has_asked = True
            self._grant(STREAM_WINDOW)

    def is_ready(self) -> bool:
        return bool(self._items or self._is_complete or self._error)

    async def wait(self) -> None:
        await self._changes.until(self.is_ready)

    def take(self, end: type[Exception]) -> Any:
        """Once `is_ready`: the next item, or raise `end` or the error. Any thread may call this."""
        try:
            item = self._items.popleft()
        except IndexError:
            raise (end if self._error is None else copy.copy(self._error)) from None
        try:
            return self._unpacker.unpack(*item)
        except Malformed as error:
            self._error = Error(INVALID_ITEM, f"an item of the input is wrong: {error}")
            self._items.clear()
            raise copy.copy(self._error) from None

    def note_taken(self) -> None:
        self._taken += 1
        if self._taken % _GRANT == 0:
            self._grant(_GRANT)

    def _grant(self, items: int) -> None:
        if not (self._is_complete or self._error):
            self._window += items
            self._framer.enqueue(more_frame(self._id, items), urgent=True)

    def _wake(self) -> None:
        self._changes.wake_all()
        self.on_change()


class Items:
    """An `Input`, for an async handler. Cancelling the wait for an item loses nothing."""

    def __init__(self, source: Input) -> None:
        self._source = source

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        source = self._source
        source.ask()
        await source.wait()
        item = source.take(StopAsyncIteration)
        source.note_taken()
        return item


class BlockingItems:
    """An `Input`, for a handler in a thread."""

    def __init__(self, source: Input) -> None:
        self._source = source
        self._changed = threading.Event()
        self._has_asked = False
        source.on_change = self._changed.set

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        source = self._source
        if not self._has_asked:
            self._has_asked = True
            source.loop.call_soon_threadsafe(source.ask)
        while not source.is_ready():
            self._changed.wait()
            self._changed.clear()
        item = source.take(StopIteration)
        source.loop.call_soon_threadsafe(source.note_taken)
        return item
