"""asyncio's four ways to make a stream, on RDMA."""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Iterable
from ssl import SSLContext
from typing import TypeVar, Unpack

from .._arguments import Port
from .._core import Device
from .._pipe import ConnectionOptions
from .._runtime import factory
from ._endpoints import (
    Host,
    Resolver,
    connect_to,
    host_text,
    listen_on,
    refuse_reuse_port,
    refuse_socket,
    refuse_source,
)
from ._server import Server
from ._tls import Tls
from ._transport import Transport
from ._wire import stream_settings

P = TypeVar("P", bound=asyncio.BaseProtocol)
Handler = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None] | None]


class _ClientOptions(ConnectionOptions, total=False):
    """What `open_connection` passes on to `create_connection`."""

    ssl: SSLContext | bool | None
    family: int
    proto: int
    flags: int
    sock: None
    local_addr: tuple[Host, Port] | None
    server_hostname: str | None
    ssl_handshake_timeout: float | None
    ssl_shutdown_timeout: float | None
    happy_eyeballs_delay: float | None
    interleave: int | None
    all_errors: bool


class _ServerOptions(ConnectionOptions, total=False):
    """What `start_server` passes on to `create_server`."""

    family: int
    flags: int
    sock: None
    ssl: SSLContext | None
    reuse_address: bool | None
    reuse_port: bool | None
    keep_alive: bool | None
    ssl_handshake_timeout: float | None
    ssl_shutdown_timeout: float | None


async def create_connection(
    protocol_factory: Callable[[], P],
    host: Host = None,
    port: Port = None,
    *,
    ssl: SSLContext | bool | None = None,
    family: int = 0,
    proto: int = 0,
    flags: int = 0,
    sock: None = None,
    local_addr: tuple[Host, Port] | None = None,
    server_hostname: str | None = None,
    ssl_handshake_timeout: float | None = None,
    ssl_shutdown_timeout: float | None = None,
    happy_eyeballs_delay: float | None = None,
    interleave: int | None = None,
    all_errors: bool = False,
    device: Device | str | None = None,
    connect_timeout: float | None = 10.0,
    **options: Unpack[ConnectionOptions],
) -> tuple[asyncio.Transport, P]:
    """Connect a protocol, as `loop.create_connection` does. Cancelling leaves nothing behind.

    Addresses are tried in turn, whatever `happy_eyeballs_delay` and `interleave` say. The other
    keywords, but for `max_size`, are those of `messages.connect`.

    Raises:
        ConnectError: As from `messages.connect`. By its cause it is also a
            `ConnectionRefusedError`, a `TimeoutError` or a `socket.gaierror`.
        RdmaError: This host lacks a device or resources. It is also an `OSError`.
        ssl.SSLError: The TLS handshake failed. A late one is a `ConnectionAbortedError`.
        ValueError: `sock`, `local_addr` or `proto` asks for what RDMA does not have.
    """
    loop = asyncio.get_running_loop()
    refuse_socket(sock)
    if local_addr is not None:
        refuse_source("local_addr", *local_addr[:2])
    if proto not in (0, socket.IPPROTO_TCP):
        raise ValueError(f"proto must be 0 or IPPROTO_TCP, not {proto!r}")
    tls = Tls.for_client(
        ssl, host_text(host), server_hostname, ssl_handshake_timeout, ssl_shutdown_timeout
    )
    resolver, settings = Resolver(loop.getaddrinfo, family, flags), stream_settings(options)
    pipe = await connect_to(
        host, port, resolver, device, connect_timeout, settings, all_errors=all_errors
    )
    pipe.ownership.give_to_caller()
    handshake: asyncio.Future[None] = loop.create_future()
    try:
        protocol = protocol_factory()
        receiver, secure = tls.wrap(protocol, handshake) if tls else (protocol, None)
    except BaseException:
        pipe.abort()
        raise
    transport = Transport(pipe, receiver)
    transport.start()
    if secure is None:
        return transport, protocol
    try:
        await handshake
    except BaseException:
        transport.abort()
        raise
    return secure, protocol


async def open_connection(
    host: Host = None,
    port: Port = None,
    *,
    limit: int = 1 << 16,
    device: Device | str | None = None,
    connect_timeout: float | None = 10.0,
    **options: Unpack[_ClientOptions],
) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    """Connect, and return a reader and a writer, as `asyncio.open_connection` does.

    The other keywords, the errors and cancellation are as for `create_connection`.
    """
    reader = asyncio.StreamReader(limit)
    transport, protocol = await create_connection(
        lambda: asyncio.StreamReaderProtocol(reader),
        host,
        port,
        device=device,
        connect_timeout=connect_timeout,
        **options,
    )
    return reader, asyncio.StreamWriter(transport, protocol, reader, asyncio.get_running_loop())


@factory
async def create_server(
    protocol_factory: Callable[[], asyncio.BaseProtocol],
    host: Host | Iterable[Host] = None,
    port: Port = 0,
    *,
    family: int = socket.AF_UNSPEC,
    flags: int = socket.AI_PASSIVE,
    sock: None = None,
    ssl: SSLContext | None = None,
    reuse_address: bool | None = None,
    reuse_port: bool | None = None,
    keep_alive: bool | None = None,
    ssl_handshake_timeout: float | None = None,
    ssl_shutdown_timeout: float | None = None,
    start_serving: bool = True,
    device: Device | str | None = None,
    backlog: int = 512,
    handshake_timeout: float = 10.0,
    **options: Unpack[ConnectionOptions],
) -> Server:
    """Serve a protocol, as `loop.create_server` does. Cancelling leaves nothing behind.

    `reuse_address` and `keep_alive` change nothing; `keepalive` is on by default. The other
    keywords, but for `max_size`, are those of `messages.listen`.

    Raises:
        RdmaError: As from `messages.listen`. It is also an `OSError` with the cause's `errno`,
            such as `EADDRINUSE`, or a `socket.gaierror`.
        ValueError: `sock` or `reuse_port` asks for what RDMA does not have.
    """
    resolver = Resolver(asyncio.get_running_loop().getaddrinfo, family, flags)
    refuse_socket(sock)
    refuse_reuse_port(reuse_port)
    tls = Tls.for_server(ssl, ssl_handshake_timeout, ssl_shutdown_timeout)
    settings = stream_settings(options)
    listeners = await listen_on(host, port, resolver, device, backlog, handshake_timeout, settings)
    server = Server(listeners, protocol_factory, tls)
    if start_serving:
        await server.start_serving()
    return server


@factory
async def start_server(
    client_connected_cb: Handler,
    host: Host | Iterable[Host] = None,
    port: Port = 0,
    *,
    limit: int = 1 << 16,
    start_serving: bool = True,
    device: Device | str | None = None,
    backlog: int = 512,
    handshake_timeout: float = 10.0,
    **options: Unpack[_ServerOptions],
) -> Server:
    """Call `client_connected_cb(reader, writer)` for each client, as `asyncio.start_server` does.

    The other keywords, the errors and cancellation are as for `create_server`.
    """
    return await create_server(
        lambda: asyncio.StreamReaderProtocol(asyncio.StreamReader(limit), client_connected_cb),
        host,
        port,
        start_serving=start_serving,
        device=device,
        backlog=backlog,
        handshake_timeout=handshake_timeout,
        **options,
    )
