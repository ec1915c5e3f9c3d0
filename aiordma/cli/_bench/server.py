"""The passive end of a bench."""

from collections.abc import Callable

import aiordma
from aiordma import QP, Access, ConnectRequest, RdmaError

from .wire import END, GREETING, End, Plan, Ready, Refusal, hear, patience, tell


async def serve(
    host: str, port: int, device: str | None, loop: str, announce: Callable[[str, int], object]
) -> None:
    """Serve one client."""
    try:
        listener = await aiordma.listen(
            host,
            port,
            device=device,
            backlog=1,
            private_data=GREETING,
            on_request=_screen,
            recv_depth=128,  # twice what the client has in flight, which would else stall
        )
    except ValueError as error:  # the address is another NIC's
        raise RdmaError(str(error)) from None
    async with listener:
        announce(listener.host, listener.port)
        qp = await listener.accept()
    async with qp:
        plan: Plan = await hear(qp, Plan)
        async with patience(plan.time_limit):
            await _follow(qp, plan, loop)


def _screen(request: ConnectRequest) -> None:
    if not request.private_data.startswith(GREETING):
        request.reject(b"this port serves `aiordma bench`, of one version only")


async def _follow(qp: QP, plan: Plan, loop: str) -> None:
    access = Access.REMOTE_READ | Access.REMOTE_WRITE
    try:
        region = await qp.device.alloc(plan.bulk_size, access=access)
    except RdmaError as error:
        await tell(qp, Refusal(str(error)))
        raise
    await tell(qp, Ready(End.of(qp, loop), region.remote.to_bytes()))
    while (message := await qp.recv()) != END:
        await qp.send(message)
    count = 0
    while await qp.recv() != END:
        count += 1
    await tell(qp, count)
    await qp.recv()
