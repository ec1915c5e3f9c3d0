"""Blocking stand-ins for the async objects. They forward by name, so the two cannot drift apart."""

import asyncio
import functools
import inspect
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Any, NoReturn, ParamSpec, Self, TypeVar

from .._core import current_streams, use_streams
from ._thread import block_on

P = ParamSpec("P")
ProxyT = TypeVar("ProxyT", bound="Proxy")

_proxy_types: dict[type, "type[Proxy]"] = {}
_END = object()


class Proxy:
    """Has the public attributes of its target. Each is read, or called, on the loop thread."""

    def __init__(self, target: Any) -> None:
        self._target = target

    def __init_subclass__(cls, of: type | None = None) -> None:
        if of is not None:
            _proxy_types[of] = cls
            cls.__doc__ = f"A `{of.__name__}` whose calls block."

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if not inspect.isroutine(getattr(type(self._target), name, None)):
            return call(getattr, self._target, name)
        method = getattr(self._target, name)
        blocking = vars(self)[name] = functools.wraps(method)(functools.partial(call, method))
        return blocking

    def __dir__(self) -> list[str]:
        return sorted({name for name in dir(self._target) + dir(type(self)) if name[0] != "_"})

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._target is target_of(other)

    def __hash__(self) -> int:
        return id(self._target)

    def __repr__(self) -> str:
        return f"<blocking {repr(self._target).strip('<>')}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} cannot be copied or pickled")


class Closable(Proxy):
    """`with` for `async with`, and `close` for `aclose`."""

    def close(self, **options: Any) -> None:
        """Close in good order, as `aclose` does. Ctrl-C aborts."""
        block_on(lambda: self._target.aclose(**options), has_deadline=False)

    def __enter__(self) -> Self:
        call(self._target.__aenter__)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        # To the loop, Ctrl-C in this thread is a cancellation: it can still wait for a lease.
        if not isinstance(error, Exception | None):
            kind, error = asyncio.CancelledError, asyncio.CancelledError()
        block_on(lambda: self._target.__aexit__(kind, error, traceback), has_deadline=False)


class Iterating(Closable):
    """`for` for `async for`."""

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        item = call(anext, self._target, _END)
        if item is _END:
            raise StopIteration
        return item


def target_of(value: Any) -> Any:
    if type(value) in (list, tuple) and any(isinstance(one, Proxy) for one in value[:64]):
        return type(value)(map(target_of, value))  # devices, of which rails have up to 64
    return value._target if isinstance(value, Proxy) else value  # noqa: SLF001 (its own module)


def proxy_for(value: Any) -> Any:
    """The blocking form of an object that belongs to the loop. Any other value is left alone."""
    if type(value) in (list, tuple) and value and type(value[0]) in _proxy_types:
        return type(value)(map(proxy_for, value))
    proxy_type = _proxy_types.get(type(value))
    return value if proxy_type is None else proxy_type(value)


def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call it on the loop thread, and await what it returns, unless that has a proxy of its own."""

    streams = current_streams()

    async def run() -> Any:
        if streams:
            use_streams(streams)
        result = function(
            *map(target_of, args), **{name: target_of(value) for name, value in kwargs.items()}
        )
        if inspect.isawaitable(result) and type(result) not in _proxy_types:
            return await result
        return result

    def discard(result: Any) -> None:
        is_new = function is not getattr
        if is_new and hasattr(result, "abort"):
            result.abort()

    try:
        return proxy_for(block_on(run, discard=discard))
    finally:
        streams.clear()  # a listener's handlers inherit the task's context


def blocking(factory: Callable[P, Any], _returns: type[ProxyT]) -> Callable[P, ProxyT]:
    """The blocking form of a factory, with its signature and its docstring."""

    @functools.wraps(factory)
    def make(*args: P.args, **kwargs: P.kwargs) -> ProxyT:
        made: ProxyT = call(factory, *args, **kwargs)
        return made

    return make
