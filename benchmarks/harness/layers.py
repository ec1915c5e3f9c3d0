"""Each layer's round trip, with both ends on one loop."""

import asyncio
from contextlib import AsyncExitStack
from types import ModuleType
from typing import Any

import aiordma
from aiordma import Device, messages, rpc

from .contenders import SMALL, Run, check


async def _echoing(layer: ModuleType, options: dict[str, Any], stack: AsyncExitStack) -> Run:
    async with layer.listen("localhost", 0, **options) as listener:
        near = await stack.enter_async_context(layer.connect("localhost", listener.port, **options))
        far = await stack.enter_async_context(listener.accept())

    async def echo() -> None:
        while True:
            await far.send(await far.recv())

    async def run(count: int) -> None:
        for _ in range(count):
            await near.send(SMALL)
            reply = await near.recv()
        check(reply)

    stack.callback(asyncio.create_task(echo()).cancel)
    return run


async def _calling(options: dict[str, Any], stack: AsyncExitStack) -> Run:
    server = rpc.Server()

    @server.method
    async def echo(data: bytes) -> bytes:
        return data

    listener = await stack.enter_async_context(server.listen("localhost", 0, **options))
    client = await stack.enter_async_context(rpc.connect("localhost", listener.port, **options))

    async def run(count: int) -> None:
        for _ in range(count):
            reply = await client.call("echo", SMALL)
        check(reply)

    return run


async def round_trips(
    device: Device, options: dict[str, Any], stack: AsyncExitStack
) -> dict[str, Run]:
    options = {"device": device, **options}
    return {
        "qp": await _echoing(aiordma, options, stack),
        "messages": await _echoing(messages, options, stack),
        "rpc": await _calling(options, stack),
    }
