"""The caller's end of a stream of results."""

from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, Generic, Self

from .._errors import ClosedError
from .._loops import Cancellable
from ._caller import with_verdict
from ._codec import Malformed
from ._frames import STREAM_WINDOW, more_frame
from ._request import Request

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    T = TypeVar("T", covariant=True, default=Any)
else:
    from typing import TypeVar

    T = TypeVar("T", covariant=True)

_GRANT = STREAM_WINDOW // 2


class Progress:
    """A stream's state. Its task holds this and not the `Stream`, so that one can be dropped.

    The request runs in a task, so that cancelling the wait for an item loses nothing. The task ends
    once the request is sent, unless it `needs_task`.
    """

    def __init__(self, request: Request) -> None:
        assert request.items is not None
        self.request = request
        self.items = request.items
        self.runtime = request.caller.pipe.runtime
        self.task: Cancellable | None = None
        self._has_started = self._has_run = False
        self._error: Exception | None = None

    def start(self) -> None:
        if not self._has_started:
            self._has_started = True
            self.task = self.runtime.loop.spawn(self._run, self._on_task_end)

    def is_open(self) -> bool:
        """Whether the request has been sent, or will never be."""
        return self.task is None or (self.request.is_sent and self.request.needs_task)

    def is_over(self) -> bool:
        if self.request.is_closed:
            return True
        call = self.request.open
        return self._has_started and self.task is None and (call is None or call.is_over)

    def failure(self) -> Exception | None:
        """Once it is over: what to raise, if it did not end well."""
        request = self.request
        if request.is_closed:
            return ClosedError("the stream is closed")
        if self._error is not None or request.needs_task or request.open is None:
            return self._error
        return None if request.open.error is None else request.open.failure()

    def abort(self) -> None:
        request = self.request
        request.is_closed = self._has_started = True
        self.items.clear()
        if self.task is None:
            request.release()
        else:
            self.task.cancel()
        if request.open is not None:
            request.caller.cancel(request.open, self.failure())
        request.arrivals.wake_all()

    async def _run(self) -> None:
        try:
            await self.request.run()
        except Exception as error:
            self._error = error
        self._has_run = True

    def _on_task_end(self) -> None:
        self.task = None
        self.request.release()
        if not self._has_run:
            self._error = ClosedError("the event loop is shutting down")
        self.request.arrivals.wake_all()


class Stream(Generic[T]):
    """The items of a generator on the server, from `Client.stream`.

    The call is made when it is entered, awaited or first iterated over. The generator runs at most
    8 items ahead. Closing the stream, or dropping it, cancels the generator. Cancelling the wait
    for an item loses nothing. Iterating raises as `Client.call` does, after the items that came.
    """

    def __init__(self, request: Request, timeout: float | None) -> None:
        self._request = request
        self._progress = Progress(request)
        self._timeout = timeout

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        request, progress = self._request, self._progress
        await self._wait(lambda: progress.items or progress.is_over())
        if not progress.items:
            raise progress.failure() or StopAsyncIteration
        item, call = progress.items.popleft(), request.open
        assert call is not None
        if not call.is_over and call.window + len(progress.items) <= STREAM_WINDOW - _GRANT:
            call.window += _GRANT
            request.caller.framer.enqueue(more_frame(call.id, _GRANT), urgent=True)
        try:
            value: T = request.unpacker.unpack(*item)
        except Malformed as error:
            self.abort()
            raise request.caller.unusable(request.method, error) from None
        return value

    def abort(self) -> None:
        """Cancel the generator, and drop the items that have not been taken."""
        self._progress.abort()

    async def aclose(self) -> None:
        """As `abort`, and wait until arguments that were still being sent are yours again.

        Cancelling does not shorten that wait.
        """
        self.abort()
        await self._wait_for_task()
        await self._progress.runtime.checkpoint()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        try:
            await self._wait(self._progress.is_open)
        except GeneratorExit:
            self.abort()
            raise
        except BaseException:
            await self.aclose()
            raise
        if not self._request.is_sent and (error := self._progress.failure()) is not None:
            raise error
        return self

    async def __aexit__(self, *_: object) -> None:
        self.abort()
        if GeneratorExit not in _:  # a coroutine that is being closed cannot wait
            await self._wait_for_task()

    def __del__(self) -> None:
        # A collection can interrupt anything, on any thread, so the loop does the work.
        progress = self._progress
        if not (progress.is_over() or progress.runtime.reactor.forked):
            progress.runtime.loop.call_soon_threadsafe(progress.abort)

    async def _wait_for_task(self) -> None:
        progress = self._progress
        if progress.task is not None:
            await self._request.arrivals.until(lambda: progress.task is None, shield=True)

    async def _wait(self, condition: Callable[[], object]) -> None:
        request, runtime = self._request, self._progress.runtime
        runtime.reactor.check()
        self._progress.start()
        try:
            async with runtime.loop.timeout(self._timeout):
                await request.arrivals.until(condition)
        except TimeoutError:
            request.has_timed_out = True
            await self.aclose()
            late = TimeoutError(f"{request.method}() gave no item in {self._timeout:g} seconds")
            raise with_verdict(late, request.may_have_run) from None
