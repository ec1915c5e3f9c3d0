"""A set of methods, to be served on any number of ports."""

from collections.abc import Callable
from typing import Any, TypeVar, Unpack, overload

from .._arguments import Port, duration, whole_number
from .._core import Device
from .._pipe import ConnectionOptions, bind
from .._runtime import factory
from ._frames import MAX_CALLS, name_field
from ._listener import Listener
from ._methods import Method
from ._options import settings_of

Handler = TypeVar("Handler", bound=Callable[..., Any])


class Server:
    """Register handlers with `method`, then `listen`. It holds no resources itself."""

    def __init__(self) -> None:
        self._methods: dict[bytes, Method] = {}

    @overload
    def method(self, handler: Handler, /, *, name: str | None = None) -> Handler: ...

    @overload
    def method(self, /, *, name: str | None = None) -> Callable[[Handler], Handler]: ...

    def method(self, handler: Any = None, /, *, name: str | None = None) -> Any:
        """Register an `async def`, or an async generator for `Client.stream`; a decorator.

        A call's arguments are checked against its annotations, and converted to them.

        Raises:
            TypeError: It is not async, or an annotation names a type that cannot be received.
            ValueError: The name is taken.
        """
        if handler is None:
            return lambda handler: self.method(handler, name=name)
        if name is None and (name := getattr(handler, "__name__", None)) is None:
            raise TypeError("this handler has no name of its own; give it one with name=")
        field = name_field(name)
        if field in self._methods:
            raise ValueError(f"there is a method {name!r} already; give another name=")
        self._methods[field] = Method(name, handler)
        return handler

    @factory
    async def listen(
        self,
        host: str | None,
        port: Port,
        *,
        device: Device | str | None = None,
        max_connections: int = 4096,
        max_calls: int = 128,
        max_handlers: int = 4096,
        grace: float = 10.0,
        backlog: int = 512,
        handshake_timeout: float = 10.0,
        **options: Unpack[ConnectionOptions],
    ) -> Listener:
        """Serve calls until the listener is closed. Handlers run in a copy of this context.

        It returns once the port is bound. Cancelling leaves nothing behind.

        Args:
            host: As for `aiordma.listen`.
            port: 0 picks a free one; see `Listener.port`.
            device: As for `aiordma.listen`.
            max_connections: Further clients are rejected.
            max_calls: Calls and streams open at once for one client. More wait at the client.
            max_handlers: Handlers running at once for all clients. More wait at the server.
            grace: Seconds that closing gives to running calls.
            backlog: Clients in their handshake. Further ones are rejected.
            handshake_timeout: Seconds that a client has for its handshake.
            **options: See `messages.ConnectionOptions`. Here `max_size` is 4 GiB by default.

        Raises:
            RdmaError: The port is taken, or no RDMA port has the address.
        """
        max_connections = whole_number("max_connections", max_connections, 1, 1 << 30)
        max_calls = whole_number("max_calls", max_calls, 1, MAX_CALLS)
        max_handlers = whole_number("max_handlers", max_handlers, 1, 1 << 30)
        grace = duration("grace", grace)
        return Listener(
            await bind(host, port, device, backlog, handshake_timeout, settings_of(options)),
            self._methods,
            max_connections=max_connections,
            max_calls=max_calls,
            max_handlers=max_handlers,
            grace=grace,
        )
