"""Each layer's round trip on the null device, with both ends on one loop.

The null device has no rdma_cm, so the connections are put together from private parts.
"""

import asyncio
from contextlib import AsyncExitStack
from typing import Any

from aiordma import QP, Device, messages, rpc
from aiordma._core.runtime import current_runtime
from aiordma._drivers.interface import Endpoint
from aiordma.messages._options import Settings
from aiordma.rpc._dispatcher import Handlers

from .contenders import SMALL, Run, check


class _Listener:
    """As much of one as an RPC connection needs."""

    def __init__(self, server: rpc.Server) -> None:
        self._handlers = Handlers(current_runtime(), server._methods, most=1)
        self._max_calls = 1
        self._connections: dict[rpc.Connection, None] = {}
        self._changes = current_runtime().wait_queue()


async def _qps(device: Device, **options: Any) -> tuple[QP, QP]:
    a, b = await device.create_qp(**options), await device.create_qp(**options)
    await a.connect(b.address)
    await b.connect(a.address)
    return a, b


async def _connections(device: Device, options: dict[str, Any]) -> list[messages.Connection]:
    settings = Settings(options)
    qps = await _qps(device, **settings.qp)
    for qp in qps:
        qp.local = qp.peer = Endpoint("null", 0)
    return [messages.Connection(qp, settings, settings.terms) for qp in qps]


def _echoing(near: Any, far: Any, stack: AsyncExitStack) -> Run:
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


def _calling(near: messages.Connection, far: messages.Connection) -> Run:
    server = rpc.Server()

    @server.method
    async def echo(data: bytes) -> bytes:
        return data

    client = rpc.Client(near)
    rpc.Connection(far, _Listener(server))._start()

    async def run(count: int) -> None:
        for _ in range(count):
            reply = await client.call("echo", SMALL)
        check(reply)

    return run


async def round_trips(
    device: Device, options: dict[str, Any], stack: AsyncExitStack
) -> dict[str, Run]:
    return {
        "qp": _echoing(*await _qps(device, **options), stack),
        "messages": _echoing(*await _connections(device, options), stack),
        "rpc": _calling(*await _connections(device, options)),
    }
