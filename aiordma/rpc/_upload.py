"""Sending an argument that is an iterator, as fast as its handler takes the items."""

from collections.abc import AsyncGenerator, AsyncIterable, Generator, Iterator, Mapping
from typing import Any

from .._errors import ClosedError
from ._caller import Caller, OpenCall
from ._frames import END, HEADER

Source = AsyncIterable[Any] | Iterator[Any]


def find_source(args: tuple[Any, ...], kwargs: Mapping[str, Any] | None) -> int | str | None:
    """The position or the keyword of the argument that is a stream, if there is one."""
    named = kwargs.items() if isinstance(kwargs, Mapping) else ()
    everything: list[tuple[int | str, Any]] = [*enumerate(args), *named]
    found = [at for at, value in everything if isinstance(value, AsyncIterable | Iterator)]
    if len(found) > 1:
        raise TypeError("only one argument of a call can be an iterator; make the others lists")
    return found[0] if found else None


class Upload:
    """A task that sends a source's items for an open call. If it fails, it cancels the call.

    Attributes:
        has_begun: It has asked the source for an item, so the call cannot be made again.
        error: What the source raised, or why an item cannot be sent.
    """

    def __init__(self, caller: Caller, call: OpenCall, source: Source) -> None:
        self.has_begun = False
        self.error: Exception | None = None
        self._caller, self._call, self._source = caller, call, source
        self._is_finished = self._has_ended = False
        self._task = caller.reactor.loop.spawn(self._run, self._on_task_end)

    async def stop(self) -> None:
        """Cancel the task, and wait until the source is closed and its buffers are free."""
        if not self._has_ended:
            self._task.cancel()
            await self._call.changes.until(lambda: self._has_ended, shield=True)

    async def _run(self) -> None:
        source = self._source
        try:
            await self._wait_for_window()
            self.has_begun = True
            try:
                if isinstance(source, AsyncIterable):
                    async for item in source:
                        await self._send(item)
                else:
                    for item in source:
                        await self._send(item)
            finally:
                if isinstance(source, AsyncGenerator):
                    await source.aclose()
                elif isinstance(source, Generator):
                    source.close()
            await self._caller.pipe.send(HEADER.pack(END, self._call.id))
        except Exception as error:
            # If the connection is ending, the call will get that error, or a reply that has come.
            if not (self._call.is_over or self._caller.pipe.send_closed):
                self.error = error
                self._caller.cancel(self._call, error)
        self._is_finished = True

    async def _send(self, item: object) -> None:
        self._call.input_window -= 1
        frame = self._caller.item(self._call.id, item)
        try:
            await self._caller.framer.send(frame)
        finally:
            if isinstance(frame, list):
                frame.clear()  # or a traceback would keep the caller's buffers exported
        await self._wait_for_window()

    async def _wait_for_window(self) -> None:
        call = self._call
        while not call.input_window or call.is_over:  # once it is over, `stop` ends this
            await call.changes.wait()

    def _on_task_end(self) -> None:
        self._has_ended = True
        if not self._is_finished:
            self._caller.cancel(self._call, ClosedError("the call's input was cancelled"))
        self._call.changes.wake_all()
