"""An asyncio server on a message listener."""

import asyncio
import contextvars
import socket
from collections.abc import Callable
from dataclasses import dataclass

from .._core.resource import Resource
from .._errors import ClosedError
from ..messages import Listener
from ._transport import Transport

CLOSE_SECONDS = 10.0


@dataclass(frozen=True, slots=True)
class _SocketName:
    """Enough of a socket for `server.sockets[0].getsockname()`."""

    _address: tuple[str, int]

    @property
    def family(self) -> socket.AddressFamily:
        return socket.AF_INET6 if ":" in self._address[0] else socket.AF_INET

    def getsockname(self) -> tuple[str, int]:
        return self._address


class Server(Resource, asyncio.AbstractServer):  # type: ignore[misc]
    """An `asyncio.AbstractServer`, from `create_server` or `start_server`.

    `close` only stops listening, as in asyncio. `aclose`, or leaving its `async with`, also closes
    its connections, and aborts those that have not flushed in 10 seconds.

    Attributes:
        host: The address that it is bound to.
        port: The port that it is bound to.
    """

    def __init__(
        self, listener: Listener, protocol_factory: Callable[[], asyncio.BaseProtocol]
    ) -> None:
        super().__init__(listener._runtime)
        self.host, self.port = listener.host, listener.port
        self._origin = None  # the listener speaks for it
        self._loop = asyncio.get_running_loop()
        self._listener = listener
        self._protocol_factory = protocol_factory
        self._context = contextvars.copy_context()
        self._transports: set[Transport] = set()
        self._changes = self._runtime.wait_queue()
        self._is_started = False
        listener._on_news = self._on_news

    @property
    def sockets(self) -> tuple[_SocketName, ...]:
        """While it listens, one stand-in that has `getsockname()` and `family`."""
        return () if self._listener.closed else (_SocketName((self.host, self.port)),)

    def get_loop(self) -> asyncio.AbstractEventLoop:
        """The loop that it runs on."""
        return self._loop

    def is_serving(self) -> bool:
        """Whether it accepts connections."""
        return self._is_started and not self._listener.closed

    async def start_serving(self) -> None:
        """Accept connections. Repeatable. Raises `ClosedError` once it is closed."""
        if self._listener.closed:
            raise ClosedError("the Server is closed")
        self._is_started = True
        self._on_news()

    async def serve_forever(self) -> None:
        """Serve until it is closed. Cancelling aborts it and its connections.

        Raises:
            ConnectionLostError: Its device was removed.
        """
        await self.start_serving()
        qps = self._listener._qps
        try:
            await self._changes.until(lambda: self._listener.closed or qps._cause)
            if not self._listener.closed:
                await self._listener.accept()  # which raises the cause
        except BaseException:
            self.abort()
            raise

    def close(self) -> None:
        """Stop listening. Connections go on."""
        self._listener.abort()

    def close_clients(self) -> None:
        """Close every connection, once it has sent what was written."""
        for transport in list(self._transports):
            transport.close()

    def abort_clients(self) -> None:
        """Abort every connection."""
        for transport in list(self._transports):
            transport.abort()

    async def wait_closed(self) -> None:
        """Wait until it is closed and all its connections have ended."""
        await self._changes.until(self._is_over)

    def __repr__(self) -> str:
        return f"<Server on {self.host} port {self.port}>"

    def _is_over(self) -> bool:
        return self._listener.closed and not self._transports

    def _on_news(self) -> None:
        if self._listener._ready:
            self._loop.call_soon(self._accept, context=self._context)
        self._note_change()

    def _accept(self) -> None:
        while self._is_started and self._listener._ready:
            connection = self._listener._ready.popleft()
            try:
                transport = Transport(connection, self._protocol_factory(), self._forget)
            except Exception as error:
                connection.abort()
                message = "the protocol factory failed, so a connection was dropped"
                self._loop.call_exception_handler({"message": message, "exception": error})
            else:
                self._transports.add(transport)
                transport._context.run(transport.start)

    def _forget(self, transport: Transport) -> None:
        self._transports.discard(transport)
        self._note_change()

    def _note_change(self) -> None:
        self._changes.wake_all()
        if self._is_over():
            self.abort()

    async def _wind_down(self) -> None:
        self.close()
        self.close_clients()
        await self._changes.until(self._is_over, seconds=CLOSE_SECONDS)

    def _release(self) -> None:
        self.close()
        self.abort_clients()
