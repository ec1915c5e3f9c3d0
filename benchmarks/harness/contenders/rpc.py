"""aiordma.rpc."""

import asyncio

import aiordma.rpc

from . import SMALL, Run, Setup, check, in_flight


async def server(setup: Setup) -> None:
    methods = aiordma.rpc.Server()

    @methods.method
    async def echo(data: bytes) -> bytes:
        return data

    async with methods.listen(setup.host, 0, device=setup.device, **setup.qp_options) as listener:
        setup.swap(listener.port)
        await asyncio.Event().wait()


async def client(setup: Setup) -> dict[str, Run]:
    peer = await aiordma.rpc.connect(
        setup.host, setup.swap(), device=setup.device, **setup.qp_options
    )

    async def calls(count: int) -> None:
        for _ in range(count):
            echo = await peer.call("echo", SMALL)
        check(echo)

    return {"round-trip": calls, "calls": in_flight(calls)}
