"""A set of methods, to be served on any number of ports."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar, Unpack, overload

from .._arguments import Port, duration, whole_number
from .._core import Device
from .._pipe import ConnectionOptions, bind
from .._runtime import current_runtime, factory
from ._context import Interceptor, checked_interceptors
from ._dispatcher import Handlers
from ._frames import MAX_CALLS, name_field
from ._listener import Listener
from ._methods import Method
from ._options import settings_of
from ._signatures import public_methods

Handler = TypeVar("Handler", bound=Callable[..., Any])
T = TypeVar("T")


class Server:
    """Register handlers with `method` or `add`, then `listen`. It holds no resources itself.

    Args:
        interceptors: Each is an `async def f(call, proceed)` that returns `await proceed()`. Every
            call and stream of a known method runs inside them, the first outermost.
    """

    def __init__(self, *, interceptors: Iterable[Interceptor] = ()) -> None:
        self._interceptors = checked_interceptors(interceptors)
        self._methods: dict[bytes, Method] = {}

    @overload
    def method(self, handler: Handler, /, *, name: str | None = None) -> Handler: ...

    @overload
    def method(self, /, *, name: str | None = None) -> Callable[[Handler], Handler]: ...

    def method(self, handler: Any = None, /, *, name: str | None = None) -> Any:
        """Register a function, or a generator for `Client.stream`; a decorator.

        A call's arguments are checked against its annotations, and converted to them. A handler
        that is not async runs in one of the listener's threads.

        Raises:
            TypeError: It is no function, or an annotation names a type that cannot be received.
            ValueError: The name is taken.
        """
        if handler is None:
            return lambda handler: self.method(handler, name=name)
        if name is None and (name := getattr(handler, "__name__", None)) is None:
            raise TypeError("this handler has no name of its own; give it one with name=")
        name_field(name)  # which checks it
        self._register({name: handler})
        return handler

    def add(self, service: T, interface: type[Any] | None = None, /, *, prefix: str = "") -> T:
        """Register an object's public methods, as `method` does, and return the object.

        Args:
            service: An instance. Its methods whose names begin with `_` are left out.
            interface: A `Protocol` or a base class. Only the methods that it names are registered.
            prefix: Put before each name, so that two objects can have a method of one name.

        Raises:
            TypeError, ValueError: As for `method`, or it lacks a method. None was registered.
        """
        if isinstance(service, type):
            raise TypeError(f"add() takes an instance, such as {service.__name__}()")
        cls = type(service) if interface is None else interface
        if not (isinstance(cls, type) and isinstance(prefix, str)):
            raise TypeError("interface must be a class or a Protocol, and prefix a string")
        if not (names := public_methods(cls)):
            raise TypeError(f"{cls.__name__} has no public method; for a function, use method()")
        if missing := [name for name in names if not hasattr(service, name)]:
            raise TypeError(f"{type(service).__name__} lacks {cls.__name__}.{missing[0]}")
        self._register({prefix + name: getattr(service, name) for name in names})
        return service

    def _register(self, handlers: dict[str, Callable[..., Any]]) -> None:
        for name in handlers:
            if name_field(name) in self._methods:
                raise ValueError(f"there is a method {name!r} already; give another name or prefix")
        self._methods |= {name_field(name): Method(name, one) for name, one in handlers.items()}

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
        max_threads: int = 32,
        grace: float = 10.0,
        backlog: int = 512,
        handshake_timeout: float = 10.0,
        count_calls: bool = False,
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
            max_threads: Threads for the handlers that are not async. More wait at the server.
            grace: Seconds that closing gives to running calls.
            backlog: Clients in their handshake. Further ones are rejected.
            handshake_timeout: Seconds that a client has for its handshake.
            count_calls: Have each method's outcomes and latency in `Listener.stats`.
            **options: See `messages.ConnectionOptions`. Here `max_size` is 4 GiB by default.

        Raises:
            RdmaError: The port is taken, or no RDMA port has the address.
        """
        max_connections = whole_number("max_connections", max_connections, 1, 1 << 30)
        max_calls = whole_number("max_calls", max_calls, 1, MAX_CALLS)
        max_handlers = whole_number("max_handlers", max_handlers, 1, 1 << 30)
        max_threads = whole_number("max_threads", max_threads, 1, 1 << 30)
        grace = duration("grace", grace)
        return Listener(
            await bind(host, port, device, backlog, handshake_timeout, settings_of(options)),
            Handlers(
                current_runtime(), self._methods, self._interceptors, max_handlers, max_threads
            ),
            max_connections=max_connections,
            max_calls=max_calls,
            grace=grace,
            count_calls=count_calls,
        )
