"""anyio's byte stream and listener, on a message connection."""

import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import AsyncExitStack, contextmanager, suppress
from ssl import SSLContext
from typing import Any, Unpack, overload

import anyio
import anyio.abc
import anyio.lowlevel
from anyio.abc import SocketAttribute
from anyio.streams.tls import TLSStream

from .._arguments import Port, whole_number
from .._core import Device
from .._engine import byte_view
from .._errors import ClosedError, PeerClosedError, RdmaError
from .._pipe import ConnectionOptions, MessagePipe, PipeListener
from .._runtime import Opening, Resource, current_runtime, factory, ownership_of
from ._endpoints import (
    Host,
    Resolver,
    connect_to,
    host_text,
    listen_on,
    refuse_reuse_port,
    refuse_source,
)
from ._errors import as_over_tcp
from ._inflow import Inflow
from ._wire import END, LARGEST_CHUNK, stream_settings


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

    def __init__(self, pipe: MessagePipe) -> None:
        super().__init__(pipe.runtime)
        self._ownership.own(pipe.ownership)
        self._pipe = pipe
        self._arrivals = self._runtime.wait_queue()
        self._receiving = anyio.ResourceGuard("reading from")
        self._sending = anyio.ResourceGuard("writing to")
        self._has_sent_eof = self._is_closing = False
        self._inflow = Inflow(pipe, self._arrivals.wake_all)
        self._inflow.start()

    async def receive(self, max_bytes: int = 65536) -> bytes:
        """Wait for data, and return from 1 to `max_bytes` bytes. Cancelling loses nothing.

        Raises:
            anyio.EndOfStream: The peer has ended its direction, and all its data has been taken.
            anyio.BrokenResourceError: The connection was lost.
            anyio.ClosedResourceError: You closed it.
        """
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
        """Send any buffer, waiting while the peer is behind. If cancelled, a part may have gone.

        Raises:
            anyio.BrokenResourceError: The peer has closed, or the connection was lost.
            anyio.ClosedResourceError: You closed it, or called `send_eof`.
        """
        with self._sending, _anyio_errors():
            await self._begin()
            if self._has_sent_eof:
                raise anyio.ClosedResourceError("send_eof() has ended this direction")
            if type(item) is bytes and 0 < len(item) <= LARGEST_CHUNK:
                await self._pipe.send(item)
                return
            view = byte_view(item, True)
            for start in range(0, len(view), LARGEST_CHUNK):
                await self._pipe.send(view[start : start + LARGEST_CHUNK])

    async def send_eof(self) -> None:
        """End this direction, and go on receiving. Calling it again does nothing.

        It raises as `send`, but not if the peer has closed. If cancelled, the end may have gone.
        """
        with self._sending, _anyio_errors():
            await self._begin()
            if not self._has_sent_eof:
                with suppress(PeerClosedError):
                    await self._pipe.send(END)
                self._has_sent_eof = True

    @property
    def extra_attributes(self) -> Mapping[Any, Callable[[], Any]]:
        peer = self._pipe.peer
        return {
            **_local_attributes(*self._pipe.local),
            SocketAttribute.remote_address: lambda: (peer.host, peer.port),
            SocketAttribute.remote_port: lambda: peer.port,
        }

    def __repr__(self) -> str:
        return f"<Stream to {self._pipe.where}>"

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

    async def _flush(self, after_error: bool) -> None:
        self._stop_receiving()
        await self._pipe.aclose()

    def _destroy(self) -> None:
        self._stop_receiving()


class Listener(Resource, anyio.abc.Listener[Stream]):
    """An `anyio.abc.Listener`, from `listen`. Accepted streams are the caller's, and outlive it.

    Attributes:
        host: The address that it is bound to.
        port: The port that it is bound to.
    """

    def __init__(self, listener: PipeListener) -> None:
        super().__init__(current_runtime())
        self._ownership.own(ownership_of(listener))
        self.host, self.port = listener.host, listener.port
        self._listener = listener

    @factory
    async def accept(self) -> Stream:
        """Wait for the next connection. Cancelling loses none.

        Raises:
            anyio.ClosedResourceError: The listener is closed.
            anyio.BrokenResourceError: Its device was removed.
        """
        await anyio.lowlevel.checkpoint()
        with _anyio_errors():
            self._check_open()
            return Stream(await self._listener.acceptor.accept())

    async def serve(
        self, handler: Callable[[Stream], Any], task_group: anyio.abc.TaskGroup | None = None
    ) -> None:
        """Accept for ever, and run `handler` on each stream in a task. It must close the stream.

        It raises as `accept`. Cancelling also cancels the handlers, unless `task_group` is given.
        """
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


class _ConnectOptions(ConnectionOptions, total=False):
    """The keywords of `connect` that do not decide what it gives."""

    remote_host: Host
    remote_port: Port
    local_host: Host
    local_port: Port
    tls_standard_compatible: bool
    happy_eyeballs_delay: float
    device: Device | str | None
    connect_timeout: float | None


@overload
def connect(
    host: Host = None, port: Port = None, **options: Unpack[_ConnectOptions]
) -> Opening[Stream]: ...


@overload
def connect(
    host: Host = None,
    port: Port = None,
    *,
    tls: bool = False,
    ssl_context: SSLContext | None = None,
    tls_hostname: str | None = None,
    **options: Unpack[_ConnectOptions],
) -> Opening[Any]: ...


@factory
async def connect(
    host: Host = None,
    port: Port = None,
    *,
    remote_host: Host = None,
    remote_port: Port = None,
    local_host: Host = None,
    local_port: Port = None,
    tls: bool = False,
    ssl_context: SSLContext | None = None,
    tls_standard_compatible: bool = True,
    tls_hostname: str | None = None,
    happy_eyeballs_delay: float = 0.25,
    device: Device | str | None = None,
    connect_timeout: float | None = 10.0,
    **options: Unpack[ConnectionOptions],
) -> Any:
    """As `anyio.connect_tcp`: a `Stream`, or with TLS anyio's `TLSStream` on one.

    `remote_host` and `remote_port` are anyio's names for `host` and `port`. The other keywords,
    and the errors, are as for `create_connection`. Cancelling leaves nothing behind.
    """
    host, port = _either("host", host, remote_host), _either("port", port, remote_port)
    refuse_source("local_host or local_port", local_host, local_port)
    resolver, settings = Resolver(anyio.getaddrinfo), stream_settings(options)
    stream = Stream(await connect_to(host, port, resolver, device, connect_timeout, settings))
    if not (tls or ssl_context or tls_hostname):
        return stream
    try:
        return await TLSStream.wrap(
            stream,
            server_side=False,
            hostname=tls_hostname or host_text(host) or "localhost",
            ssl_context=ssl_context,
            standard_compatible=tls_standard_compatible,
        )
    except BaseException:
        stream.abort()
        raise


@factory
async def listen(
    host: Host = None,
    port: Port = None,
    *,
    local_host: Host = None,
    local_port: Port = None,
    family: int = socket.AF_UNSPEC,
    reuse_port: bool = False,
    device: Device | str | None = None,
    backlog: int = 512,
    handshake_timeout: float = 10.0,
    **options: Unpack[ConnectionOptions],
) -> Listener:
    """As `anyio.create_tcp_listener`. Cancelling leaves nothing behind.

    `local_host` and `local_port` are anyio's names for `host` and `port`. The other keywords, and
    the errors, are as for `create_server`.
    """
    host, port = host_text(_either("host", host, local_host)), _either("port", port, local_port)
    refuse_reuse_port(reuse_port)
    resolver = Resolver(anyio.getaddrinfo, family, socket.AI_PASSIVE)
    settings = stream_settings(options)
    (listener,) = await listen_on(
        host, port, resolver, device, backlog, handshake_timeout, settings
    )
    return Listener(listener)


def _either(name: str, ours: Any, anyios: Any) -> Any:
    if ours is not None and anyios is not None:
        raise TypeError(f"the {name} was given twice, as {ours!r} and as {anyios!r}")
    return anyios if ours is None else ours
