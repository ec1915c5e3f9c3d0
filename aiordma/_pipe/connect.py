"""The client's side."""

from contextlib import ExitStack

from .._arguments import time_limit
from .._cm import connect as connect_qp
from .._cm import late_error
from .._core import Device, link_of
from .._errors import ConnectError
from .._runtime import current_runtime
from .handshake import Refused, check_greeting, greeting
from .options import MessageSettings
from .pending import PendingConnection
from .pipe import MessagePipe


async def dial(
    host: str,
    port: int | str,
    device: Device | str | None,
    seconds: float | None,
    settings: MessageSettings,
    note: bytes = b"",
) -> MessagePipe:
    """Connect and shake hands. The caller must close the pipe. Cancelling leaves nothing.

    `note` follows the greeting, for the listener's `choose_device`.
    """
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
                    private_data=greeting(settings.service) + note,
                    connect_timeout=None,
                    **settings.qp,
                )
                link = link_of(qp)
                undo.callback(link.ownership.abort)
                check_greeting(link.private_data, settings.service)
                pending = PendingConnection(
                    link, settings, lambda _: changes.wake_all(), is_client=True
                )
                await changes.until(lambda: pending.pipe or pending.failure)
            if pending.pipe is None:
                raise Refused(pending.failure)
        except Refused as refusal:
            raise ConnectError(f"cannot connect to {host} port {port}: {refusal}.") from None
        except TimeoutError:
            raise late_error(host, port, seconds) from None
        undo.pop_all()
    return pending.pipe
