"""Running `def` handlers in a listener's threads."""

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, copy_context
from functools import partial
from typing import Any

from .._runtime import Runtime
from ._context import current

_EXHAUSTED = object()


class Threads:
    """A bounded pool, whose threads start on demand."""

    def __init__(self, runtime: Runtime, most: int) -> None:
        self._runtime = runtime
        self._most = most
        self._pool: ThreadPoolExecutor | None = None

    async def run(
        self, context: Context, function: Callable[[], Any], *, always: bool = False
    ) -> Any:
        """Call `function` in a thread. If it has started, cancelling waits for it to return.

        With `always`, a cancellation does not keep it from starting either.
        """
        if self._pool is None:
            self._pool = ThreadPoolExecutor(self._most, "aiordma handler")
        loop, done = self._runtime.loop, self._runtime.wait_queue()
        future = self._pool.submit(context.run, function)
        future.add_done_callback(lambda _: loop.call_soon_threadsafe(done.wake_all))
        try:
            await done.until(future.done, shield=always)
        except GeneratorExit:
            raise
        except BaseException:
            if not future.cancel():
                current.get().interrupt_thread()
                await done.until(future.done, shield=True)
            raise
        return future.result()

    def close(self) -> None:
        """Let the threads end, each after its handler."""
        pool, self._pool = self._pool, None
        if pool is not None:
            pool.shutdown(wait=False)


def in_thread(handler: Callable[..., Any]) -> Callable[..., Awaitable[Any]]:
    async def call(*args: Any, **kwargs: Any) -> Any:
        result = (
            await current.get().threads().run(copy_context(), partial(handler, *args, **kwargs))
        )
        return await result if inspect.isawaitable(result) else result  # as from a lambda

    return call


def each_in_thread(
    handler: Callable[..., Generator[Any, None, Any]],
) -> Callable[..., AsyncIterator[Any]]:
    """A generator holds a thread only while it makes an item, and not while its reader is slow."""

    async def stream(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        threads, context = current.get().threads(), copy_context()
        generator = handler(*args, **kwargs)
        step = partial(next, generator, _EXHAUSTED)
        try:
            while (item := await threads.run(context, step)) is not _EXHAUSTED:
                yield item
        finally:
            if inspect.getgeneratorstate(generator) == inspect.GEN_SUSPENDED:
                await threads.run(context, generator.close, always=True)

    return stream
