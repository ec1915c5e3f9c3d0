"""aiordma's QP."""

import asyncio

import aiordma
from aiordma import QP, Access, RemoteRegion

from . import BULK, SMALL, Run, Setup, check, in_flight


async def _echo(qp: QP) -> None:
    while True:
        await qp.send(await qp.recv())


async def server(setup: Setup) -> None:
    listener = await aiordma.listen(setup.host, 0, device=setup.device, **setup.qp_options)
    setup.swap(listener.port)
    first = await listener.accept()
    region = await first.device.alloc(BULK, access=Access.REMOTE_READ | Access.REMOTE_WRITE)
    await first.send(region.remote.to_bytes())
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(_echo(first))
        async for qp in listener:
            tasks.create_task(_echo(qp))


async def client(setup: Setup) -> dict[str, Run]:
    port = setup.swap()
    qps: list[QP] = []

    async def connect(count: int) -> None:
        for _ in range(count):
            qps.append(
                await aiordma.connect(setup.host, port, device=setup.device, **setup.qp_options)
            )

    await connect(1)
    qp = qps[0]
    theirs = RemoteRegion.from_bytes(await qp.recv())
    ours = await qp.device.alloc(BULK)
    ours.view[:] = SMALL * (BULK // len(SMALL))

    async def round_trip(count: int) -> None:
        for _ in range(count):
            await qp.send(SMALL)
            echo = await qp.recv()
        check(echo)

    async def visit(count: int) -> None:
        """A round trip on each of the first `count` connections."""
        for other in qps[:count]:
            await other.send(SMALL)
            check(await other.recv())

    def writes(nbytes: int) -> Run:
        local, remote = ours[:nbytes], theirs[:nbytes]

        async def run(count: int) -> None:
            for _ in range(count):
                await qp.write(local, remote)

        return run

    async def reads(count: int) -> None:
        for _ in range(count):
            await qp.read(ours, theirs)

    return {
        "round-trip": round_trip,
        "small-write": in_flight(writes(len(SMALL))),
        "bulk-write": in_flight(writes(BULK)),
        "bulk-read": in_flight(reads),
        "connect": connect,
        "visit": visit,
    }
