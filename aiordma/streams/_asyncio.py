"""asyncio's four ways to make a stream, on RDMA."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar, Unpack

from .._core.device import Device
from .._core.resource import caller, factory
from ..messages import ConnectionOptions
from ..messages._connect import dial
from ..messages._listen import bind
from ._server import Server
from ._transport import Transport
from ._wire import stream_settings

P = TypeVar("P", bound=asyncio.BaseProtocol)
Handler = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None] | None]


async def create_connection(
    protocol_factory: Callable[[], P],
    host: str,
    port: int,
    *,
    device: Device | str | None = None,
    connect_timeout: float | None = 10.0,
    **options: Unpack[ConnectionOptions],
) -> tuple[asyncio.Transport, P]:
    """As `loop.create_connection`. Cancelling leaves nothing behind.

    The keywords, but for `max_size`, and the errors are those of `messages.connect`.
    """
    asyncio.get_running_loop()
    connection = await dial(host, port, device, connect_timeout, stream_settings(options))
    connection._origin = caller()
    try:
        protocol = protocol_factory()
    except BaseException:
        connection.abort()
        raise
    transport = Transport(connection, protocol)
    transport.start()
    return transport, protocol


async def open_connection(
    host: str,
    port: int,
    *,
    limit: int = 1 << 16,
    device: Device | str | None = None,
    connect_timeout: float | None = 10.0,
    **options: Unpack[ConnectionOptions],
) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    """As `asyncio.open_connection`; otherwise as `create_connection`."""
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
    host: str | None = None,
    port: int = 0,
    *,
    start_serving: bool = True,
    device: Device | str | None = None,
    backlog: int = 512,
    handshake_timeout: float = 10.0,
    **options: Unpack[ConnectionOptions],
) -> Server:
    """As `loop.create_server`. Cancelling leaves nothing behind.

    The other keywords, but for `max_size`, and the errors are those of `messages.listen`.
    """
    asyncio.get_running_loop()
    listener = await bind(host, port, device, backlog, handshake_timeout, stream_settings(options))
    server = Server(listener, protocol_factory)
    if start_serving:
        await server.start_serving()
    return server


@factory
async def start_server(
    client_connected_cb: Handler,
    host: str | None = None,
    port: int = 0,
    *,
    limit: int = 1 << 16,
    start_serving: bool = True,
    device: Device | str | None = None,
    backlog: int = 512,
    handshake_timeout: float = 10.0,
    **options: Unpack[ConnectionOptions],
) -> Server:
    """As `asyncio.start_server`; otherwise as `create_server`."""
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
