"""A server at work on one port: taking clients in, and stopping."""

import copy
import logging

from .._core.listen import ConnectRequest
from .._core.options import duration
from .._core.resource import Resource
from ..messages._listen import Listener as MessageListener
from ._dispatcher import UNWIND_SECONDS, Handlers
from ._methods import Method
from ._session import Connection

logger = logging.getLogger("aiordma")


class Listener(Resource):
    """Serves calls for as long as it is open, from `Server.listen`.

    `abort`, or an exception that leaves its `async with`, drops the clients and cancels their
    handlers at once.

    Attributes:
        host: The address that it is bound to.
        port: The port that it is bound to.
    """

    def __init__(
        self,
        door: MessageListener,
        methods: dict[bytes, Method],
        *,
        max_connections: int,
        max_calls: int,
        max_handlers: int,
        grace: float,
    ) -> None:
        super().__init__(door._runtime)
        self.host, self.port = door.host, door.port
        self._door = door
        self._handlers = Handlers(self._runtime, methods, max_handlers)
        self._max_connections = max_connections
        self._max_calls = max_calls
        self._grace = grace
        self._connections: dict[Connection, None] = {}  # each until its last handler has ended
        self._awaited: set[Connection] = set()  # while stopping, those with handlers left
        self._changes = self._runtime.wait_queue()
        door._origin = None
        door._on_news = self._take_clients
        door._qps._on_request = self._screen

    @property
    def connections(self) -> list[Connection]:
        """The clients that are connected now."""
        return [connection for connection in self._connections if not connection.closed]

    async def aclose(self, *, grace: float | None = None) -> None:
        """Stop: refuse new calls, let running ones finish for `grace` seconds, cancel the rest.

        `grace` defaults to the one given to `listen`. Repeatable; if cancelled, it aborts. It waits
        for every handler, so one that wants to stop the server must leave that to another task.
        """
        if grace is not None:
            self._grace = duration("grace", grace)
        await super().aclose()

    async def wait_closed(self) -> None:
        """Wait until it has been closed.

        Raises:
            ConnectionLostError: Its device was removed, so no client can connect any more.
        """
        self._runtime.reactor.check()
        qps = self._door._qps
        await self._changes.until(lambda: self._is_closed or (qps._cause and not qps.closed))
        if not self._is_closed:
            assert qps._cause is not None
            raise copy.copy(qps._cause)

    async def _wind_down_after_error(self) -> None:
        """Running calls get no grace."""

    def __repr__(self) -> str:
        return f"<RPC listener on {self.host} port {self.port}>"

    def _screen(self, request: ConnectRequest) -> None:
        self._door._screen(request)
        if len(self._connections) + self._door._count_waiting() >= self._max_connections:
            request._turn_away("the server is full; try again, or raise its max_connections=")

    def _take_clients(self) -> None:
        while self._door._ready:
            connection = Connection(self._door._ready.popleft(), self)
            self._connections[connection] = None
            connection._start()
        if self._door.closed and not self._handlers.is_stopping:  # by its device
            self.abort()
        elif self._door._qps._cause is not None:
            self._changes.wake_all()

    def _refuse_calls(self) -> None:
        self._handlers.is_stopping = True
        self._handlers.drop_spare()
        self._door.abort()

    def _note_done(self, connection: Connection) -> None:
        self._awaited.discard(connection)
        if self._handlers.is_stopping and not self._awaited:
            self._changes.wake_all()

    def _is_idle(self) -> bool:
        return not self._awaited

    async def _wind_down(self) -> None:
        if not self._handlers.is_stopping:
            self._refuse_calls()
            self._awaited.update(one for one in self._connections if one._tasks)
        if not await self._changes.until(self._is_idle, seconds=self._grace):
            for connection in list(self._connections):
                connection._cancel_all()
            if not await self._changes.until(self._is_idle, seconds=UNWIND_SECONDS):
                logger.warning("%r is closing with handlers that ignore cancellation", self)
        await self._runtime.run_together([one._dismiss for one in self.connections])

    def _release(self) -> None:
        self._refuse_calls()
        self._awaited.clear()
        for connection in list(self._connections):
            connection.abort()
        self._changes.wake_all()
