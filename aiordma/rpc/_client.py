"""The calling side."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, TypeVar, Unpack, overload

from .._arguments import time_limit
from .._core import Device
from .._errors import ClosedError, ConnectError
from .._pipe import ConnectionOptions, dial, late_error
from .._runtime import Resource, current_runtime, factory
from ._caller import Caller, MakesCalls
from ._codec import UNTYPED, Unpacker, unpacker_for
from ._context import Interceptor, checked_interceptors
from ._frames import STREAM
from ._options import settings_of
from ._peer import CleanUps, Peer
from ._request import Request
from ._route import Route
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

    def __init__(self, route: Route, clean_ups: CleanUps) -> None:
        caller = route.caller
        MakesCalls.__init__(self, route)
        Peer.__init__(self, caller.pipe, clean_ups)
        Resource.__init__(self, caller.pipe.runtime)
        self._ownership.wrap(caller.pipe.ownership)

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

    def __repr__(self) -> str:
        return f"<RPC client of {self._pipe.where}>"

    async def _flush(self, after_error: bool) -> None:
        if not after_error:  # else the server must see a loss, not an orderly close
            await super()._flush(after_error)

    def _destroy(self) -> None:
        self._pipe.abort()
        self._caller.fail_calls(ClosedError("the client is closed"))


@factory
async def connect(
    host: str,
    port: int | str,
    *,
    device: Device | str | None = None,
    connect_timeout: float | None = 10.0,
    interceptors: Iterable[Interceptor] = (),
    **options: Unpack[ConnectionOptions],
) -> Client:
    """Connect to a `Server`. Cancelling leaves nothing behind.

    The arguments are those of `messages.connect`, but `max_size`, the largest result, is 4 GiB by
    default. Each call and stream runs inside the `interceptors`, the first outermost.

    Raises:
        ConnectError: Refused, unreachable or late; the server is full, or is no RPC server; or the
            secrets differ.
        RdmaError: This host lacks a device, or the resources for a connection.
    """
    settings = settings_of(options)
    interceptors = checked_interceptors(interceptors)
    connect_timeout = time_limit("connect_timeout", connect_timeout)
    with ExitStack() as undo:
        try:
            async with current_runtime().loop.timeout(connect_timeout):
                pipe = await dial(host, port, device, None, settings)
                clean_ups = CleanUps(pipe)
                caller = Caller(pipe, clean_ups.run)
                client = Client(Route(caller, interceptors), clean_ups)
                undo.callback(client.abort)
                caller.framer.start()
                await caller.line.until(lambda: caller.framer.max_calls or caller.error)
        except TimeoutError:
            raise late_error(host, port, connect_timeout) from None
        if caller.error is not None:
            raise ConnectError(f"cannot connect to {host} port {port}: {caller.error}")
        undo.pop_all()
    return client
