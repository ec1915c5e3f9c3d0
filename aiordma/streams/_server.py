"""An asyncio server on message listeners."""

import asyncio
import contextvars
import copy
import functools
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .._errors import ClosedError, RdmaError
from .._pipe import MessagePipe, PipeListener
from .._runtime import Resource, current_runtime
from ._tls import Tls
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

    If its device is removed, it stops listening. `serve_forever` raises that; if nothing awaits
    `serve_forever`, or other hosts are still served, the loop's exception handler is told.

    Attributes:
        host: The address that it is bound to; the first, if there are several.
        port: The port that it is bound to there.
    """

    def __init__(
        self,
        listeners: Sequence[PipeListener],
        protocol_factory: Callable[[], asyncio.BaseProtocol],
        tls: Tls | None,
    ) -> None:
        super().__init__(current_runtime())
        self.host, self.port = listeners[0].host, listeners[0].port
        self._loop = asyncio.get_running_loop()
        self._listeners = listeners
        self._protocol_factory = protocol_factory
        self._tls = tls
        self._context = contextvars.copy_context()
        # Each with the transport that its protocol has, which under TLS is another.
        self._transports: dict[Transport, asyncio.Transport] = {}
        self._stopped = self._runtime.wait_queue()  # tasks in `serve_forever`
        self._over = self._runtime.wait_queue()  # tasks in `wait_closed`
        self._is_started = False
        self._error: RdmaError | None = None  # why it stopped listening, unless it was closed
        for listener in listeners:
            listener.acceptor.on_end = functools.partial(self._on_listener_end, listener)

    @property
    def sockets(self) -> tuple[_SocketName, ...]:
        """For each host that it listens on, a stand-in that has `getsockname()` and `family`."""
        return tuple(_SocketName((each.host, each.port)) for each in self._listening())

    def get_loop(self) -> asyncio.AbstractEventLoop:
        """The loop that it runs on."""
        return self._loop

    def is_serving(self) -> bool:
        """Whether it accepts connections."""
        return self._is_started and bool(self._listening())

    async def start_serving(self) -> None:
        """Accept connections. Repeatable.

        Raises:
            ClosedError: It is closed.
            ConnectionLostError: Its device was removed.
        """
        self._raise_if_lost()
        if not self._listening():
            raise ClosedError("the Server is closed")
        self._is_started = True
        for listener in self._listeners:
            listener.acceptor.serve(self._serve_soon)

    async def serve_forever(self) -> None:
        """Serve until it is closed. Cancelling aborts it and its connections.

        Raises:
            ConnectionLostError: Its device was removed.
        """
        await self.start_serving()
        try:
            await self._stopped.until(lambda: not self._listening())
            self._raise_if_lost()
        except BaseException:
            self.abort()
            raise

    def close(self) -> None:
        """Stop listening. Connections go on."""
        for listener in self._listeners:
            listener.abort()
        self._note_change()

    def close_clients(self) -> None:
        """Close every connection, once it has sent what was written."""
        for transport in list(self._transports.values()):
            if not transport.is_closing():  # asyncio's TLS transport breaks if closed twice
                transport.close()

    def abort_clients(self) -> None:
        """Abort every connection."""
        for transport in list(self._transports):
            transport.abort()

    async def wait_closed(self) -> None:
        """Wait until it is closed and its connections have ended. Cancelling closes nothing."""
        await self._over.until(self._is_over)

    def __repr__(self) -> str:
        return f"<Server on {self.host} port {self.port}>"

    def _listening(self) -> list[PipeListener]:
        return [listener for listener in self._listeners if not listener.closed]

    def _is_over(self) -> bool:
        return not (self._transports or self._listening())

    def _raise_if_lost(self) -> None:
        if self._error is not None:
            raise copy.copy(self._error)

    def _on_listener_end(self, listener: PipeListener, error: RdmaError) -> None:
        if isinstance(error, ClosedError):
            self._note_change()
        elif not self._loop.is_closed():
            self._loop.call_soon(self._fail_listener, listener, error, context=self._context)

    def _serve_soon(self, pipe: MessagePipe) -> None:
        self._loop.call_soon(self._serve, pipe, context=self._context)

    def _serve(self, pipe: MessagePipe) -> None:
        if not self._listening():  # it was closed in the meantime
            pipe.abort()
            return
        try:
            protocol = self._protocol_factory()
            receiver, secure = self._tls.wrap(protocol) if self._tls else (protocol, None)
            transport = Transport(pipe, receiver, self._forget)
        except Exception as error:
            pipe.abort()
            message = "the protocol factory failed, so a connection was dropped"
            self._loop.call_exception_handler({"message": message, "exception": error})
        else:
            self._transports[transport] = secure or transport
            transport.start_in_own_context()

    def _fail_listener(self, listener: PipeListener, error: RdmaError) -> None:
        if listener.closed:
            return
        is_last = self._listening() == [listener]
        will_be_raised = is_last and bool(self._stopped)
        if is_last:
            self._error = error
        listener.abort()
        self._note_change()
        if not will_be_raised:
            message = f"the server on {listener.host} port {listener.port} has stopped listening"
            self._loop.call_exception_handler({"message": message, "exception": error})

    def _forget(self, transport: Transport) -> None:
        self._transports.pop(transport, None)
        self._note_change()

    def _note_change(self) -> None:
        if not self._listening():
            self._ownership.give_to_library()  # `close` is enough, as in asyncio
            self._stopped.wake_all()
            if not self._transports:
                self._over.wake_all()
                self.abort()

    async def _flush(self, after_error: bool) -> None:
        self.close()
        self.close_clients()
        await self._over.until(self._is_over, seconds=CLOSE_SECONDS)

    def _destroy(self) -> None:
        self.close()
        self.abort_clients()
