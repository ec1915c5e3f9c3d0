"""aiordma.messages."""

import asyncio

import aiordma.messages

from . import HUGE, SMALL, Run, Setup, check


async def server(setup: Setup) -> None:
    listener = await aiordma.messages.listen(setup.host, 0, device=setup.device, **setup.qp_options)
    setup.swap(listener.port)
    small, huge = await listener.accept(), await listener.accept()

    async def echo() -> None:
        while True:
            await small.send(await small.recv())

    async def sink() -> None:
        buffer = bytearray(HUGE)
        while True:
            await huge.recv_into(buffer)
            await huge.send(buffer[-len(SMALL) :])

    await asyncio.gather(echo(), sink())


async def client(setup: Setup) -> dict[str, Run]:
    port = setup.swap()
    small, huge = [
        await aiordma.messages.connect(setup.host, port, device=setup.device, **setup.qp_options)
        for _ in range(2)
    ]
    payload = SMALL * (HUGE // len(SMALL))

    async def round_trip(count: int) -> None:
        for _ in range(count):
            await small.send(SMALL)
            echo = await small.recv()
        check(echo)

    async def huge_message(count: int) -> None:
        for _ in range(count):
            await huge.send(payload)
            tail = await huge.recv()
        check(tail)

    return {"round-trip": round_trip, "huge-message": huge_message}
