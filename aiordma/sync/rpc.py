"""`aiordma.rpc`, blocking."""

import asyncio
import signal
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, suppress
from typing import Any, NoReturn

from .. import rpc as _rpc
from .._errors import RdmaError
from ._proxy import Closable, Iterating, Proxy, blocking, call
from .messages import Lease

__all__ = [
    "Client",
    "Connection",
    "Lease",
    "Listener",
    "Server",
    "Stream",
    "connect",
    "current_connection",
]

_END = object()


async def _each_from_a_thread(items: Iterator[Any]) -> AsyncIterator[Any]:
    while (item := await asyncio.to_thread(next, items, _END)) is not _END:
        yield item


def _off_the_loop(argument: Any) -> Any:
    """An iterator that is sent as a stream may block, so the loop must not step it."""
    return _each_from_a_thread(argument) if isinstance(argument, Iterator) else argument


def _call_remote(method: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    if kwargs := options.get("kwargs"):
        options["kwargs"] = {name: _off_the_loop(value) for name, value in kwargs.items()}
    return call(method, *map(_off_the_loop, args), **options)


class Stream(Iterating, of=_rpc.Stream):
    pass


class _Stub:
    def __init__(self, stub: Any) -> None:
        self._stub = stub

    def __getattr__(self, name: str) -> Callable[..., Any]:
        method = getattr(self._stub, name)

        def blocking_method(*args: Any, **kwargs: Any) -> Any:
            keywords = {key: _off_the_loop(value) for key, value in kwargs.items()}
            return call(method, *map(_off_the_loop, args), **keywords)

        return blocking_method


class Client(Closable, of=_rpc.Client):
    def call(self, method: str, /, *args: Any, **options: Any) -> Any:
        """Call a method and block for its result, as `aiordma.rpc.Client.call`."""
        return _call_remote(self._target.call, method, *args, **options)

    def stream(self, method: str, /, *args: Any, **options: Any) -> Stream:
        """Call a generator, as `aiordma.rpc.Client.stream`."""
        stream: Stream = _call_remote(self._target.stream, method, *args, **options)
        return stream

    def stub(self, interface: Callable[..., Any], /, **options: Any) -> Any:
        """As `aiordma.rpc.Client.stub`, with methods that block."""
        return _Stub(self._target.stub(interface, **options))


class Connection(Proxy, of=_rpc.Connection):
    pass


class _Signalled(BaseException):
    pass


def _raise_signalled(*_: object) -> NoReturn:
    raise _Signalled


class Listener(Closable, of=_rpc.Listener):
    def serve_until_signal(self, *signals: int) -> None:
        """Block until one of `signals`, by default SIGINT or SIGTERM, and then `close`.

        Raises as `aiordma.rpc.Listener.serve_until_signal`.
        """
        with suppress(_Signalled), ExitStack() as handlers:
            for number in signals or (signal.SIGINT, signal.SIGTERM):
                try:
                    before = signal.signal(number, _raise_signalled)
                except ValueError as error:
                    raise RdmaError(f"cannot wait for a signal: {error}.") from None
                handlers.callback(signal.signal, number, before)
            self.wait_closed()
        self.close()


class Server(_rpc.Server):
    """A `Server` whose `listen` blocks. Its handlers may be async or not, as ever."""

    listen = blocking(_rpc.Server.listen, Listener)  # type: ignore[assignment]


def current_connection() -> Connection:
    """The connection of the call that this handler serves, for a handler that is not async."""
    return Connection(_rpc.current_connection())


connect = blocking(_rpc.connect, Client)
