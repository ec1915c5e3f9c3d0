"""The base class of everything that must be closed, and the factories that make such things."""

import functools
from collections.abc import Callable, Coroutine, Generator
from types import TracebackType
from typing import Any, Generic, NoReturn, ParamSpec, Self, TypeVar

from .._errors import ClosedError, RdmaError
from .ownership import Hooks, Ownership
from .runtime import Runtime


class Resource:
    """Something to close, by leaving its `async with`, by `await aclose()` or by `abort()`."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._is_closed = False
        self._ownership = Ownership(Hooks(self._flush, self._fail, self.abort))
        runtime.resources[self] = self._ownership

    @property
    def closed(self) -> bool:
        """Whether it has been closed on this side."""
        return self._is_closed

    async def aclose(self) -> None:
        """Close in good order, within a bounded time. Closing again does nothing.

        A failed connection or device is no error here. If cancelled, it aborts.
        """
        if self._runtime.reactor.forked:
            return
        self._runtime.reactor.check()
        await self._ownership.aclose(self._runtime.workers)
        if self._runtime.loop.asyncio_loop is None:
            await self._runtime.checkpoint()

    def abort(self) -> None:
        """Close at once; calls that are under way raise. Works after the loop has closed, too."""
        runtime = self._runtime
        if self._is_closed or runtime.reactor.forked:
            return
        if runtime.loop.is_running():
            runtime.reactor.check()
        self._is_closed = True
        del runtime.resources[self]
        self._ownership.destroy(self._destroy)

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} cannot be copied or pickled")

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None:
            await self.aclose()
        elif isinstance(error, Exception) and not self._runtime.reactor.forked:
            await self._ownership.aclose(self._runtime.workers, after_error=True)
        else:  # once cancelled or interrupted, nobody wants to wait
            self.abort()

    def _check_open(self) -> None:
        self._runtime.reactor.check()
        if self._is_closed:
            raise ClosedError(f"the {type(self).__name__} is closed")

    # Subclasses override these. `aclose` calls `_flush` and then `_destroy`; `abort`, the latter.

    async def _flush(self, after_error: bool) -> None:
        """Wait, for a bounded time, for work under way.

        `after_error` is true if an exception is leaving the resource's `async with`.
        """
        await self._ownership.flush_parts(after_error)

    def _fail(self, error: RdmaError) -> None:
        """Become unusable, because it or a dependency has failed. It must still be closed."""

    def _destroy(self) -> None:
        """Free what it holds, besides its parts. Called once."""


def ownership_of(resource: Resource) -> Ownership:
    return resource._ownership  # noqa: SLF001 (a plain name would be public)


R = TypeVar("R", bound=Resource, covariant=True)
P = ParamSpec("P")


class Opening(Coroutine[Any, Any, R], Generic[R]):
    """What a factory returns: await it, enter it with `async with`, or run it as a task."""

    def __init__(self, coroutine: Coroutine[Any, Any, R]) -> None:
        self._coroutine = coroutine

    def send(self, value: Any) -> Any:
        return self._coroutine.send(value)

    def throw(self, *error: Any) -> Any:
        return self._coroutine.throw(*error)

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Generator[Any, None, R]:
        return self._coroutine.__await__()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._coroutine, name)  # the loops read cr_frame and the like

    async def __aenter__(self) -> R:
        self._resource = await self._coroutine
        return self._resource

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await self._resource.__aexit__(kind, error, traceback)


def factory(function: Callable[P, Coroutine[Any, Any, R]]) -> Callable[P, Opening[R]]:
    """Let an `async def` that makes a resource be used with `async with`, too."""

    @functools.wraps(function)
    def open_resource(*args: P.args, **kwargs: P.kwargs) -> Opening[R]:
        return Opening(function(*args, **kwargs))

    return open_resource
