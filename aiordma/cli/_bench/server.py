"""The passive end of a bench."""

import functools

import aiordma
from aiordma import QP, Access, ConnectRequest, RdmaError

from .._child import Announce
from .loops import run
from .wire import (
    CREDIT,
    END,
    GREETING,
    MESSAGES_PER_CREDIT,
    End,
    Plan,
    Ready,
    Refusal,
    hear,
    patience,
    tell,
)

RECV_DEPTH = 128  # twice what the client has in flight, which would else stall


def run_server(host: str, port: int, announce: Announce, device: str | None, loop: str) -> None:
    """Serve one client."""
    run(loop, functools.partial(_serve, host, port, announce, device, loop))


async def _serve(host: str, port: int, announce: Announce, device: str | None, loop: str) -> None:
    try:
        listener = await aiordma.listen(
            host,
            port,
            device=device,
            backlog=1,
            private_data=GREETING,
            on_request=_screen,
            recv_depth=RECV_DEPTH,
        )
    except ValueError as error:  # the address is another NIC's
        raise RdmaError(str(error)) from None
    async with listener:
        announce(listener.host, listener.port)
        qp = await listener.accept()
    async with qp:
        await follow(qp, loop)


def _screen(request: ConnectRequest) -> None:
    if not request.private_data.startswith(GREETING):
        request.reject(b"this port serves `aiordma bench`, of one version only")


async def follow(qp: QP, loop: str) -> None:
    """Do the server's part on a QP that has `RECV_DEPTH` receives."""
    plan: Plan = await hear(qp, Plan)
    async with patience(plan.time_limit):
        await _follow_plan(qp, plan, loop)


async def _follow_plan(qp: QP, plan: Plan, loop: str) -> None:
    access = Access.REMOTE_READ | Access.REMOTE_WRITE
    try:
        region = await qp.device.alloc(plan.bulk_size, access=access)
    except RdmaError as error:
        await tell(qp, Refusal(str(error)))
        raise
    paced = plan.wants_pacing
    await tell(qp, Ready(End.of(qp, loop), region.remote.to_bytes(), paced))
    while (message := await qp.recv()) != END:
        await qp.send(message)
    count = 0
    while await qp.recv() != END:
        count += 1
        if paced and count % MESSAGES_PER_CREDIT == 0:
            await qp.send(CREDIT)
    await tell(qp, count)
    await qp.recv()
