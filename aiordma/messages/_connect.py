"""The client's side."""

from contextlib import ExitStack
from typing import Unpack

from .._core.connect import connect as connect_qp
from .._core.connect import late_error
from .._core.device import Device
from .._core.options import time_limit
from .._core.resource import caller, factory
from .._core.runtime import current_runtime
from .._errors import ConnectError
from ._connection import Connection
from ._handshake import Refused, check_greeting, greeting
from ._opening import Opener
from ._options import ConnectionOptions, Settings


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
    connection = await dial(host, port, device, connect_timeout, Settings(options))
    connection._origin = caller()
    return connection


async def dial(
    host: str,
    port: int | str,
    device: Device | str | None,
    seconds: float | None,
    settings: Settings,
) -> Connection:
    seconds = time_limit("connect_timeout", seconds)
    runtime = current_runtime()
    changes = runtime.wait_queue()
    with ExitStack() as undo:
        try:
            async with runtime.loop.timeout(seconds):
                qp = await connect_qp(
                    host,
                    port,
                    device=device,
                    private_data=greeting(settings.service),
                    connect_timeout=None,
                    **settings.qp,
                )
                undo.callback(qp.abort)
                check_greeting(qp.private_data, settings.service)
                opener = Opener(qp, settings, lambda _: changes.wake_all(), is_client=True)
                await changes.until(lambda: opener.connection or opener.failure)
            if opener.connection is None:
                raise Refused(opener.failure)
        except Refused as refusal:
            raise ConnectError(f"cannot connect to {host} port {port}: {refusal}.") from None
        except TimeoutError:
            raise late_error(host, port, seconds) from None
        undo.pop_all()
    return opener.connection
