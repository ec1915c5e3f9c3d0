"""The caller's end of a stream of results."""

import copy
from collections.abc import Generator
from typing import Any, Self

from .._errors import ClosedError, RdmaError
from .._loops import Cancellable
from ._caller import Caller, OpenCall
from ._codec import Malformed, Unpacker
from ._frames import COUNT, HEADER, MORE, STREAM_WINDOW, Frame

_GRANT = STREAM_WINDOW // 2


class Stream:
    """The items of an async generator on the server, from `Client.stream`.

    The call is made when it is entered, awaited or first iterated over. The generator runs at most
    8 items ahead. Closing the stream, or dropping it, cancels the generator. Cancelling the wait
    for an item loses nothing. Iterating raises as `Client.call` does, after the items that came.
    """

    def __init__(
        self,
        caller: Caller,
        method: str,
        call: OpenCall,
        request: Frame,
        unpacker: Unpacker,
        timeout: float | None,
    ) -> None:
        assert call.items is not None
        self._caller = caller
        self._method = method
        self._call = call
        self._items = call.items
        self._request: Frame | None = request
        self._request_task: Cancellable | None = None  # the task that sends the request
        self._is_open = False
        self._unpacker = unpacker
        self._timeout = timeout
        self._taken = 0

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        caller, call = self._caller, self._call
        await self._wait(for_item=True)
        if not self._items:
            raise StopAsyncIteration if call.error is None else copy.copy(call.error)
        item = self._items.popleft()
        self._taken += 1
        if self._taken % _GRANT == 0 and not call.is_over:
            call.window += _GRANT
            caller.framer.enqueue(HEADER.pack(MORE, call.id) + COUNT.pack(_GRANT), urgent=True)
        try:
            return self._unpacker.unpack(*item)
        except Malformed as error:
            self.abort()
            raise caller.unusable(self._method, error) from None

    def abort(self) -> None:
        """Cancel the generator, and drop the items that have not been taken."""
        self._request = None
        self._items.clear()
        self._caller.cancel(self._call)
        self._call.error = ClosedError("the stream is closed")
        if self._request_task is not None:
            self._request_task.cancel()

    async def aclose(self) -> None:
        """As `abort`, and wait until arguments that were still being sent are yours again.

        Cancelling does not shorten that wait.
        """
        self.abort()
        if self._request_task is not None:
            await self._call.changes.until(lambda: self._request_task is None, shield=True)
        await self._caller.pipe.runtime.checkpoint()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        try:
            await self._wait(for_item=False)
        except GeneratorExit:
            self.abort()
            raise
        except BaseException:
            await self.aclose()
            raise
        if not self._is_open and self._call.error is not None:
            raise copy.copy(self._call.error)
        return self

    async def __aexit__(self, *_: object) -> None:
        self.abort()

    def __del__(self) -> None:
        # A collection can interrupt anything, on any thread, so the loop does the work.
        caller, call = self._caller, self._call
        runtime = caller.pipe.runtime
        if not (call.is_over or runtime.reactor.forked):
            runtime.loop.call_soon_threadsafe(lambda: caller.cancel(call))

    async def _wait(self, *, for_item: bool) -> None:
        call, runtime = self._call, self._caller.pipe.runtime
        runtime.reactor.check()
        if self._request is not None and self._request_task is None:
            # In a task, so that cancelling the wait for the first item loses nothing either.
            self._request_task = runtime.loop.spawn(self._open, self._after_open)
        try:
            async with runtime.loop.timeout(self._timeout):
                await call.changes.until(
                    lambda: (
                        (self._items or call.is_over) if for_item else self._request_task is None
                    )
                )
        except TimeoutError:
            await self.aclose()
            message = f"{self._method}() gave no item in {self._timeout:g} seconds"
            raise TimeoutError(message) from None

    async def _open(self) -> None:
        request, self._request = self._request, None
        if request is not None:
            try:
                await self._caller.send_in_turn(self._call, request)
                self._is_open = True
            except (ValueError, RdmaError) as error:
                self._caller.cancel(self._call, error)

    def _after_open(self) -> None:
        self._request_task = self._request = None
        if not self._is_open:
            self._caller.cancel(self._call, ClosedError("the event loop is shutting down"))
        self._call.changes.wake_all()
