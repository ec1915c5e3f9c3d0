"""The caller's end of a stream of results."""

import copy
from collections.abc import Generator
from typing import TYPE_CHECKING, Any, Self

from .._errors import ClosedError
from ._codec import Malformed, Unpacker
from ._frames import COUNT, HEADER, MORE, STREAM_WINDOW, Frame

if TYPE_CHECKING:
    from ._client import Client, OpenCall

_GRANT = STREAM_WINDOW // 2


class Stream:
    """The items of an async generator on the server, from `Client.stream`.

    The call is made when it is entered, awaited or first iterated over. The generator runs at most
    8 items ahead. Closing the stream, or dropping it, cancels the generator. Cancelling the wait
    for an item loses nothing. Iterating raises as `Client.call` does, after the items that came.
    """

    def __init__(
        self,
        client: "Client",
        method: str,
        call: "OpenCall",
        request: Frame,
        unpacker: Unpacker,
        timeout: float | None,
    ) -> None:
        assert call.items is not None
        self._client = client
        self._method = method
        self._call = call
        self._items = call.items
        self._request: Frame | None = request
        self._unpacker = unpacker
        self._timeout = timeout
        self._taken = 0

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        client, call = self._client, self._call
        await self._wait(for_item=True)
        if not self._items:
            raise StopAsyncIteration if call.error is None else copy.copy(call.error)
        item = self._items.popleft()
        self._taken += 1
        if self._taken % _GRANT == 0 and not call.is_over:
            call.window += _GRANT
            client._channel.post(HEADER.pack(MORE, call.id) + COUNT.pack(_GRANT))
        try:
            return self._unpacker.unpack(*item)
        except Malformed as error:
            self.abort()
            raise client._unusable(self._method, error) from None

    def abort(self) -> None:
        """Cancel the generator, and drop the items that have not been taken."""
        self._request = None
        self._items.clear()
        self._client._give_up(self._call)
        self._call.error = ClosedError("the stream is closed")

    async def aclose(self) -> None:
        """As `abort`; there is nothing to wait for."""
        self.abort()
        await self._client._runtime.checkpoint()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        try:
            await self._wait(for_item=False)
        except BaseException:
            self.abort()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self.abort()

    def __del__(self) -> None:
        # A collection can interrupt anything, so the loop does the work.
        client, call = self._client, self._call
        runtime = client._runtime
        if not (call.is_over or runtime.reactor.forked) and runtime.loop.is_current():
            runtime.loop.call_soon(lambda: client._give_up(call))

    async def _wait(self, *, for_item: bool) -> None:
        call = self._call
        self._client._connection._check_loop()
        try:
            async with self._client._runtime.loop.timeout(self._timeout):
                if self._request is not None:
                    await self._send_request()
                await call.changes.until(lambda: not for_item or self._items or call.is_over)
        except TimeoutError:
            self.abort()
            message = f"{self._method}() gave no item in {self._timeout:g} seconds"
            raise TimeoutError(message) from None

    async def _send_request(self) -> None:
        client, call = self._client, self._call
        await client._wait_for_place()
        request, self._request = self._request, None
        if request is None:  # another task has sent it, or closed the stream
            client._line.wake_one()
            return
        client._calls[call.id] = call
        try:
            await client._connection.send(request)
        except BaseException:
            self.abort()
            raise
