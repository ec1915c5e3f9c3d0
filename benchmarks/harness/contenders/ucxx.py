"""UCXX's asyncio interface: tag messages between buffers that are wrapped once."""

import asyncio
from typing import Any

import ucxx
from ucxx._lib.arr import Array

from . import HUGE, SMALL, Run, Setup, check


async def server(setup: Setup) -> None:
    async def echo(endpoint: Any) -> None:
        buffer = Array(bytearray(len(SMALL)))
        while True:
            await endpoint.recv(buffer)
            await endpoint.send(buffer)

    async def sink(endpoint: Any) -> None:
        memory = bytearray(HUGE)
        buffer, tail = Array(memory), Array(memoryview(memory)[-len(SMALL) :])
        while True:
            await endpoint.recv(buffer)
            await endpoint.send(tail)

    listeners = [ucxx.create_listener(f, connect_timeout=60) for f in (echo, sink)]
    setup.swap([listener.port for listener in listeners])
    await asyncio.Event().wait()


async def client(setup: Setup) -> dict[str, Run]:
    async def exchanges(port: int, payload: bytes) -> Run:
        endpoint = await ucxx.create_endpoint(setup.host, port, connect_timeout=60)
        echo = bytearray(len(SMALL))
        outgoing, incoming = Array(payload), Array(echo)

        async def run(count: int) -> None:
            for _ in range(count):
                await endpoint.send(outgoing)
                await endpoint.recv(incoming)
            check(echo)

        return run

    echo_port, sink_port = setup.swap()
    return {
        "round-trip": await exchanges(echo_port, SMALL),
        "huge-message": await exchanges(sink_port, SMALL * (HUGE // len(SMALL))),
    }
