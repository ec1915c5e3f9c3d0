"""The calling side."""

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar, Unpack, overload

from .._arguments import time_limit
from .._core import Device
from .._pipe import ConnectionOptions
from .._runtime import Resource, factory
from ._caller import MakesCalls
from ._codec import UNTYPED, Unpacker, unpacker_for
from ._context import Interceptor, checked_interceptors
from ._dialing import Dialer
from ._frames import STREAM
from ._options import settings_of
from ._peer import Peer
from ._reconnecting import Reconnecting
from ._request import Request
from ._route import Route
from ._stats import Ledger, Stats
from ._stream import Stream
from ._stub import make_stub

if TYPE_CHECKING:
    from typing_extensions import TypeForm

T = TypeVar("T")


class Client(MakesCalls, Peer, Resource):
    """A connection to a server, from `connect`. Any number of tasks may call at once.

    Closing it fails the open calls with `ClosedError`, and cancels their handlers.

    Attributes:
        device: Where to register memory for `read` and `write`, and for the server to reach.
        peer: The server's `(host, port)`.
        local: Our `(host, port)`.
    """

    def __init__(self, route: Route) -> None:
        pipe = route.caller.pipe
        MakesCalls.__init__(self, route)
        Peer.__init__(self, pipe, route.clean_ups)
        Resource.__init__(self, pipe.runtime)
        self._ownership.wrap(pipe.ownership)
        route.on_change = self._use_newest_connection
        route.start()

    if TYPE_CHECKING:  # `call` is compiled, and a compiled class cannot have overloads

        @overload  # type: ignore[no-overload-impl]
        async def call(
            self,
            method: str,
            /,
            *args: Any,
            kwargs: Mapping[str, Any] | None = None,
            timeout: float | None = None,
            returns: TypeForm[T],
            metadata: Mapping[str, str] | None = None,
        ) -> T: ...

        @overload
        async def call(
            self,
            method: str,
            /,
            *args: Any,
            kwargs: Mapping[str, Any] | None = None,
            timeout: float | None = None,
            returns: Any = ...,
            metadata: Mapping[str, str] | None = None,
        ) -> Any: ...

    @overload
    def stream(
        self,
        method: str,
        /,
        *args: Any,
        kwargs: Mapping[str, Any] | None = None,
        timeout: float | None = None,
        returns: "TypeForm[T]",
        metadata: Mapping[str, str] | None = None,
    ) -> Stream[T]: ...

    @overload
    def stream(
        self,
        method: str,
        /,
        *args: Any,
        kwargs: Mapping[str, Any] | None = None,
        timeout: float | None = None,
        returns: Any = ...,
        metadata: Mapping[str, str] | None = None,
    ) -> Stream[Any]: ...

    def stream(
        self,
        method: str,
        /,
        *args: Any,
        kwargs: Mapping[str, Any] | None = None,
        timeout: float | None = None,
        returns: Any = Any,
        metadata: Mapping[str, str] | None = None,
    ) -> Stream[Any]:
        """Call a generator: `async with client.stream(...) as items: async for ...`.

        The arguments are as for `call`, but `timeout` and `returns` hold for each item. This
        only prepares the call; `Stream` says when it is made, and how it fails and is cancelled.

        Raises:
            TypeError, ValueError: An argument cannot be sent, or they are past `max_size`.
        """
        timeout = time_limit("timeout", timeout)
        unpacker: Unpacker = UNTYPED if returns is Any else unpacker_for(returns)
        request = Request(self._route, STREAM, method, args, kwargs, metadata, unpacker)
        return Stream(request, timeout)

    def stub(
        self,
        interface: Callable[..., T],
        /,
        *,
        prefix: str = "",
        timeout: float | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> T:
        """An object whose methods call the server's, as `Server.add` registered them.

        A generator, or a method annotated to return an iterator, gives a `Stream`. Any other must
        be awaited. Each checks its result against its annotation, and raises as `call` does.

        Args:
            interface: A `Protocol` or a class, which is not instantiated.
            prefix: As given to `Server.add`.
            timeout: For each call, and for each item of a stream.
            metadata: For each call.

        Raises:
            TypeError: It is not a class, or a return annotation cannot be received.
        """
        stub: T = make_stub(self, interface, prefix, time_limit("timeout", timeout), metadata)
        return stub

    def stats(self) -> Stats:
        """Its counters. Those of calls need `count_calls`."""
        return self._route.ledger.stats(self._route.open_calls())

    def __repr__(self) -> str:
        return f"<RPC client of {self._pipe.where}>"

    def _count_calls(self) -> None:
        self._counters = self._route.ledger.count_calls()

    async def _wait_for_connection(self) -> None:
        await self._route.wait_for_connection()

    def _use_newest_connection(self) -> None:
        self._caller = self._route.caller
        self._pipe = self._caller.pipe
        self.peer, self.local = self._pipe.peer, self._pipe.local

    async def _flush(self, after_error: bool) -> None:
        await self._route.flush(after_error)
        if not after_error:  # else the server must see a loss, not an orderly close
            await super()._flush(after_error)

    def _destroy(self) -> None:
        self._route.on_change = lambda: None
        self._route.destroy()


@factory
async def connect(
    host: str,
    port: int | str,
    *,
    device: Device | str | None = None,
    connect_timeout: float | None = 10.0,
    reconnect: bool = False,
    interceptors: Iterable[Interceptor] = (),
    count_calls: bool = False,
    **options: Unpack[ConnectionOptions],
) -> Client:
    """Connect to a `Server`. Cancelling leaves nothing behind.

    The arguments are those of `messages.connect`, but `max_size`, the largest result, is 4 GiB by
    default.

    With `reconnect`, it keeps trying until `connect_timeout`, and later connects again whenever the
    server stops or is lost. Calls wait for that within their timeouts, and those that provably did
    not run are made again. Calls and streams run inside the `interceptors`, the first outermost.
    With `count_calls`, `Client.stats` has each method's outcomes and latency.

    Raises:
        ConnectError: Refused, unreachable or late; the server is full, or is no RPC server; or the
            secrets differ. Its `reason` says which.
        RdmaError: This host lacks a device, or the resources for a connection.
    """
    settings = settings_of(options)
    interceptors = checked_interceptors(interceptors)
    connect_timeout = time_limit("connect_timeout", connect_timeout)
    dialer = Dialer(host, port, device, connect_timeout, settings)
    caller = await dialer.dial_in_time(persist=reconnect)
    ledger = Ledger(count_calls)
    if reconnect:
        return Client(Reconnecting(caller, interceptors, ledger, dialer))
    return Client(Route(caller, interceptors, ledger))
