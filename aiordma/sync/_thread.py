"""The process's loop thread, and blocking on what runs there."""

import asyncio
import os
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, TypeVar

from .._arguments import time_limit

T = TypeVar("T")

_deadline: ContextVar[float | None] = ContextVar("aiordma.sync deadline", default=None)


class _LoopThread:
    """It starts on first use. As a daemon, it never holds up the exit."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()

    def loop(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if self._loop is None:
                loop = asyncio.new_event_loop()
                thread = threading.Thread(target=loop.run_forever, name="aiordma sync", daemon=True)
                thread.start()
                self._loop, self._thread = loop, thread
                _loops.append(loop)
        if threading.current_thread() is self._thread:
            raise RuntimeError(
                "a blocking call on aiordma.sync's own thread would never return. In an async "
                "handler or a callback, use the async interface, or call from another thread."
            )
        return self._loop


# A child must not collect its parent's loop, as closing that would change their shared epoll set.
_loops: list[asyncio.AbstractEventLoop] = []
_loop_thread = _LoopThread()


class _Call:
    """One blocking call. `start` and `cancel` run on the loop."""

    def __init__(self, run: Callable[[], Awaitable[Any]], deadline: float | None) -> None:
        self.result: Any = None
        self.error: BaseException | None = None
        self.is_done = False
        self.finished = threading.Lock()
        self.finished.acquire()
        self._run = run
        self._deadline = deadline
        self._task: asyncio.Task[None] | None = None

    def start(self) -> None:
        self._task = asyncio.create_task(self._main())
        self._task.add_done_callback(self._finish)

    def cancel(self) -> None:
        if self._task is None:  # the interrupt came before `start` was scheduled
            self._finish()
        else:
            self._task.cancel()

    async def _main(self) -> None:
        _deadline.set(None)  # a listener's handlers inherit this context
        try:
            if self._deadline is None:
                self.result = await self._run()
            else:
                async with asyncio.timeout_at(self._deadline):
                    self.result = await self._run()
        except BaseException as error:
            self.error = error
        self._finish()

    def _finish(self, _: object = None) -> None:
        if not self.is_done:
            del self._run  # it holds the caller's buffers
            self.is_done = True
            self.finished.release()


def block_on(
    run: Callable[[], Awaitable[Any]],
    *,
    discard: Callable[[Any], object] = lambda _: None,
    has_deadline: bool = True,
) -> Any:
    """Await `run()` on the loop thread, and return its result.

    An exception in this thread, such as Ctrl-C, cancels it, and is raised once it has ended. If it
    had a result all the same, `discard` gets that on the loop.
    """
    loop = _loop_thread.loop()
    call = _Call(run, _deadline.get() if has_deadline else None)
    try:
        loop.call_soon_threadsafe(call.start)
        call.finished.acquire()
    except BaseException:
        while not call.is_done:
            with suppress(BaseException):  # the NIC may have the caller's memory until then
                loop.call_soon_threadsafe(call.cancel)
                call.finished.acquire()
        loop.call_soon_threadsafe(discard, call.result)
        raise
    try:
        if call.error is not None:
            raise call.error
        return call.result
    finally:
        call.error = call.result = None  # or a traceback would make a cycle


def submit(run: Callable[[], Coroutine[Any, Any, T]]) -> Future[T]:
    """Start `run()` on the loop thread. Cancelling the future cancels it, and does not wait."""

    async def start() -> T:
        return await run()

    return asyncio.run_coroutine_threadsafe(start(), _loop_thread.loop())


@contextmanager
def timeout(seconds: float | None) -> Iterator[None]:
    """Give the blocking calls in a `with` block that long in all, as `asyncio.timeout` does.

    A call that is still waiting then is cancelled, and raises `TimeoutError`. Closing is never cut
    short, and nor is your own code.
    """
    seconds = time_limit("seconds", seconds)
    deadlines = [_deadline.get(), None if seconds is None else time.monotonic() + seconds]
    token = _deadline.set(min((one for one in deadlines if one is not None), default=None))
    try:
        yield
    finally:
        _deadline.reset(token)
