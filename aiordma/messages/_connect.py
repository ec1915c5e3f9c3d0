"""The client's side."""

from typing import Unpack

from .._core import Device
from .._pipe import ConnectionOptions, MessageSettings, dial
from .._runtime import factory
from ._connection import Connection


@factory
async def connect(
    host: str,
    port: int | str,
    *,
    device: Device | str | None = None,
    connect_timeout: float | None = 10.0,
    **options: Unpack[ConnectionOptions],
) -> Connection:
    """Connect to a `messages.listen`. Cancelling leaves nothing behind.

    Args:
        host: A name or an address.
        port: The listener's port.
        device: As for `aiordma.connect`.
        connect_timeout: Seconds for all of it, the handshake included; None for no limit.
        **options: See `ConnectionOptions`.

    Raises:
        ConnectError: Refused, unreachable or late; the server speaks another protocol; or the
            secrets differ.
        RdmaError: This host lacks a device, or the resources for a connection.
    """
    return Connection(await dial(host, port, device, connect_timeout, MessageSettings(options)))
