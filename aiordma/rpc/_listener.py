"""A server on one port: accepting clients, and stopping."""

import copy
import functools
import logging
import signal

from .._arguments import duration
from .._errors import ClosedError, RdmaError
from .._pipe import MessagePipe, PipeListener
from .._runtime import Resource, current_runtime, ownership_of
from ._context import current
from ._dispatcher import UNWIND_SECONDS, Dispatcher, Handlers
from ._errors import IS_FULL
from ._frames import STOPPING
from ._peer import CleanUps
from ._session import Connection
from ._signals import on_signals
from ._stats import Ledger, Stats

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
        listener: PipeListener,
        handlers: Handlers,
        *,
        max_connections: int,
        max_calls: int,
        grace: float,
        count_calls: bool,
    ) -> None:
        super().__init__(current_runtime())
        self.host, self.port = listener.host, listener.port
        self._listener = listener
        self._handlers = handlers
        self._max_connections = max_connections
        self._max_calls = max_calls
        self._grace = grace
        self._ledger = Ledger(count_calls)
        handlers.counters = self._ledger.counters
        self._clients: dict[Dispatcher, None] = {}  # each until its last handler has ended
        self._awaited: set[Dispatcher] = set()  # while stopping, those with handlers left
        self._error: RdmaError | None = None  # why no client can connect, unless it is closed
        self._changes = self._runtime.wait_queue()
        self._ownership.own(ownership_of(listener))
        listener.reason_to_reject = self._reason_to_reject
        listener.acceptor.on_end = self._on_listener_end
        listener.acceptor.serve(self._add_client)

    @property
    def connections(self) -> list[Connection]:
        """The clients that are connected now."""
        return [
            client.connection
            for client in self._clients
            if not (client.has_ended or client.is_evicted)
        ]

    def stats(self) -> Stats:
        """Its counters, for all its clients so far. Those of calls need `count_calls`."""
        open_calls = sum(len(client.unanswered) for client in self._clients)
        return self._ledger.stats(open_calls, self._listener.pool.pinned_bytes)

    async def aclose(self, *, grace: float | None = None) -> None:
        """Stop: refuse new calls, let running ones finish for `grace` seconds, cancel the rest.

        `grace` defaults to the one given to `listen`. Repeatable; if cancelled, it aborts. It waits
        for every handler, so one that wants to stop the server must leave that to another task.
        """
        if grace is not None:
            self._grace = duration("grace", grace)
        await super().aclose()

    async def wait_closed(self) -> None:
        """Wait until it has been closed. Cancelling ends only the wait.

        Raises:
            ConnectionLostError: Its device was removed, so no client can connect any more.
        """
        self._runtime.reactor.check()
        await self._changes.until(lambda: self._error or self._is_closed)
        if self._error is not None and not self._is_closed:
            raise copy.copy(self._error)

    async def serve_until_signal(self, *signals: int) -> None:
        """Wait for one of `signals`, by default SIGINT or SIGTERM, and then `aclose`.

        It handles them only while it waits, so a second one interrupts the stop. It also returns
        if something else closes the listener. Cancelling ends the wait, or aborts the stop.
        Do not also give these signals to asyncio's `add_signal_handler`.

        Raises:
            ConnectionLostError: Its device was removed, so no client can connect any more.
            RdmaError: This is not the main thread.
        """
        self._runtime.reactor.check()
        is_signalled = False

        def note() -> None:
            nonlocal is_signalled
            is_signalled = True
            self._changes.wake_all()

        with on_signals(self._runtime.loop, signals or (signal.SIGINT, signal.SIGTERM), note):
            await self._changes.until(lambda: is_signalled or self._error or self._is_closed)
        await (self.aclose() if is_signalled else self.wait_closed())

    def __repr__(self) -> str:
        return f"<RPC listener on {self.host} port {self.port}>"

    def _count_calls(self) -> None:
        self._handlers.counters = self._ledger.count_calls()

    def _reason_to_reject(self) -> str | None:
        if len(self._clients) + self._listener.waiting >= self._max_connections:
            return f"{IS_FULL}; try again, or raise its max_connections="
        return None

    def _add_client(self, pipe: MessagePipe) -> None:
        client, clean_ups = Dispatcher(pipe, self._handlers, self._max_calls), CleanUps(pipe)
        client.connection = Connection(client, clean_ups)
        client.on_idle = functools.partial(self._on_idle, client, clean_ups)
        self._clients[client] = None
        self._ledger.add(pipe)
        client.start()

    def _on_idle(self, client: Dispatcher, clean_ups: CleanUps) -> None:
        if client.has_ended:
            context = self._handlers.context.copy()
            context.run(current.set, client)
            context.run(clean_ups.run)
            self._clients.pop(client, None)
            self._ledger.remove(client.pipe)
            if not self._clients:
                self._handlers.cancel_spare()
        self._awaited.discard(client)
        if self._handlers.is_stopping and not self._awaited:
            self._changes.wake_all()

    def _on_listener_end(self, error: RdmaError) -> None:
        if not isinstance(error, ClosedError):
            self._error = error
            self._changes.wake_all()
        elif not self._handlers.is_stopping:  # closing its Device has closed it
            self.abort()

    def _refuse_calls(self) -> None:
        self._handlers.is_stopping = True
        self._handlers.cancel_spare()

    def _is_idle(self) -> bool:
        return not self._awaited

    async def _flush(self, after_error: bool) -> None:
        if after_error:  # running calls get no grace
            return
        if not self._handlers.is_stopping:
            self._refuse_calls()
            self._awaited.update(client for client in self._clients if client.tasks)
            for client in list(self._clients):
                client.say_goodbye(STOPPING)
            await self._listener.aclose()
        if not await self._changes.until(self._is_idle, seconds=self._grace):
            for client in list(self._clients):
                client.cancel_all()
            if not await self._changes.until(self._is_idle, seconds=UNWIND_SECONDS):
                logger.warning("%r is closing with handlers that ignore cancellation", self)
        await self._runtime.run_together([one.aclose for one in self._clients if not one.has_ended])

    def _destroy(self) -> None:
        self._refuse_calls()
        self._listener.abort()
        self._awaited.clear()
        for client in list(self._clients):
            client.pipe.abort()
        self._handlers.close()
        self._changes.wake_all()
