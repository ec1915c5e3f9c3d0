"""anyio's byte stream and listener, on a message connection."""

import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import AsyncExitStack, contextmanager, suppress
from typing import Any, Unpack

import anyio
import anyio.abc
import anyio.lowlevel
from anyio.abc import SocketAttribute

from .. import messages
from .._core.device import Device
from .._core.options import whole_number
from .._core.resource import Resource, factory
from .._engine import byte_view
from .._errors import ClosedError, PeerClosedError, RdmaError
from ..messages._connect import dial
from ..messages._listen import bind
from ._inflow import Inflow
from ._wire import END, LARGEST_CHUNK, as_over_tcp, stream_settings


@contextmanager
def _anyio_errors() -> Iterator[None]:
    try:
        yield
    except ClosedError as error:
        raise anyio.ClosedResourceError(str(error)) from None
    except RdmaError as error:
        raise anyio.BrokenResourceError(str(error)) from as_over_tcp(error)


def _local_attributes(host: str, port: int) -> dict[Any, Callable[[], Any]]:
    return {
        SocketAttribute.family: lambda: socket.AF_INET6 if ":" in host else socket.AF_INET,
        SocketAttribute.local_address: lambda: (host, port),
        SocketAttribute.local_port: lambda: port,
    }


class Stream(Resource, anyio.abc.ByteStream):
    """An `anyio.abc.ByteStream`, from `connect` or `Listener.accept`.

    It raises anyio's errors: `EndOfStream`, `ClosedResourceError`, `BrokenResourceError`, and
    `BusyResourceError` for two tasks in one direction. `extra` has the `SocketAttribute`s, except
    `raw_socket`. To the peer, `aclose` is the end of the stream, and `abort` breaks it.
    """

    def __init__(self, connection: messages.Connection) -> None:
        super().__init__(connection._runtime)
        connection._origin = None
        self._connection = connection
        self._arrivals = self._runtime.wait_queue()
        self._receiving = anyio.ResourceGuard("reading from")
        self._sending = anyio.ResourceGuard("writing to")
        self._has_sent_eof = self._is_closing = False
        self._inflow = Inflow(connection, self._arrivals.wake_all)
        self._inflow.start()

    async def receive(self, max_bytes: int = 65536) -> bytes:
        """At least one byte, and at most `max_bytes`. Cancelling loses nothing."""
        max_bytes = whole_number("max_bytes", max_bytes, 1, (1 << 63) - 1)
        inflow = self._inflow
        with self._receiving:
            await self._begin()
            while not (inflow.chunks or inflow.has_ended or self._is_closing):
                await self._arrivals.wait()
            self._check_not_closing()
            if inflow.chunks:
                return bytes(inflow.take(max_bytes))
            if inflow.error is None:
                raise anyio.EndOfStream
            with _anyio_errors():
                raise inflow.error

    async def send(self, item: bytes) -> None:
        """Send any buffer, waiting while the peer is behind. If cancelled, a part may have gone."""
        with self._sending, _anyio_errors():
            await self._begin()
            if self._has_sent_eof:
                raise anyio.ClosedResourceError("send_eof() has ended this direction")
            if type(item) is bytes and 0 < len(item) <= LARGEST_CHUNK:
                await self._connection.send(item)
                return
            view = byte_view(item, True)
            for start in range(0, len(view), LARGEST_CHUNK):
                await self._connection.send(view[start : start + LARGEST_CHUNK])

    async def send_eof(self) -> None:
        """End this direction, and go on receiving. Repeatable."""
        with self._sending, _anyio_errors():
            await self._begin()
            if not self._has_sent_eof:
                with suppress(PeerClosedError):
                    await self._connection.send(END)
                self._has_sent_eof = True

    @property
    def extra_attributes(self) -> Mapping[Any, Callable[[], Any]]:
        peer = self._connection.peer
        return {
            **_local_attributes(*self._connection.local),
            SocketAttribute.remote_address: lambda: (peer.host, peer.port),
            SocketAttribute.remote_port: lambda: peer.port,
        }

    def __repr__(self) -> str:
        return f"<Stream to {self._connection._where}>"

    async def _begin(self) -> None:
        self._runtime.reactor.check()
        await anyio.lowlevel.checkpoint()
        self._check_not_closing()

    def _check_not_closing(self) -> None:
        if self._is_closing:
            raise anyio.ClosedResourceError("the Stream is closed")

    def _stop_receiving(self) -> None:
        self._is_closing = True
        self._inflow.discard()
        self._arrivals.wake_all()

    async def _wind_down(self) -> None:
        self._stop_receiving()
        await self._connection.aclose()

    def _release(self) -> None:
        self._stop_receiving()
        self._connection.abort()


class Listener(Resource, anyio.abc.Listener[Stream]):
    """An `anyio.abc.Listener`, from `listen`. Accepted streams are the caller's, and outlive it.

    Attributes:
        host: The address that it is bound to.
        port: The port that it is bound to.
    """

    def __init__(self, listener: messages.Listener) -> None:
        super().__init__(listener._runtime)
        listener._origin = None
        self.host, self.port = listener.host, listener.port
        self._listener = listener

    @factory
    async def accept(self) -> Stream:
        """The next connection. Cancelling loses none.

        Raises:
            anyio.ClosedResourceError: The listener is closed.
            anyio.BrokenResourceError: Its device was removed.
        """
        await anyio.lowlevel.checkpoint()
        with _anyio_errors():
            return Stream(await self._listener.accept())

    async def serve(
        self, handler: Callable[[Stream], Any], task_group: anyio.abc.TaskGroup | None = None
    ) -> None:
        """Run `handler`, which must close it, on each stream. Raises as `accept`."""
        async with AsyncExitStack() as stack:
            if task_group is None:
                task_group = await stack.enter_async_context(anyio.create_task_group())
            while True:
                task_group.start_soon(handler, await self.accept())

    @property
    def extra_attributes(self) -> Mapping[Any, Callable[[], Any]]:
        return _local_attributes(self.host, self.port)

    def __repr__(self) -> str:
        return repr(self._listener)

    def _release(self) -> None:
        self._listener.abort()


@factory
async def connect(
    host: str,
    port: int,
    *,
    device: Device | str | None = None,
    connect_timeout: float | None = 10.0,
    **options: Unpack[messages.ConnectionOptions],
) -> Stream:
    """As `anyio.connect_tcp`. Cancelling leaves nothing behind.

    The keywords, but for `max_size`, and the errors are those of `messages.connect`.
    """
    return Stream(await dial(host, port, device, connect_timeout, stream_settings(options)))


@factory
async def listen(
    host: str | None,
    port: int,
    *,
    device: Device | str | None = None,
    backlog: int = 512,
    handshake_timeout: float = 10.0,
    **options: Unpack[messages.ConnectionOptions],
) -> Listener:
    """As `anyio.create_tcp_listener`.

    The keywords, but for `max_size`, and the errors are those of `messages.listen`.
    """
    settings = stream_settings(options)
    return Listener(await bind(host, port, device, backlog, handshake_timeout, settings))
