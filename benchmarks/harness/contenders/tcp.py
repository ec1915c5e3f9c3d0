"""asyncio's streams over TCP. Both loops set TCP_NODELAY."""

import asyncio
from asyncio import StreamReader, StreamWriter

from . import HUGE, SMALL, Run, Setup, check


async def _echo(reader: StreamReader, writer: StreamWriter) -> None:
    while True:
        writer.write(await reader.readexactly(len(SMALL)))
        await writer.drain()


async def _sink(reader: StreamReader, writer: StreamWriter) -> None:
    while True:
        writer.write((await reader.readexactly(HUGE))[-len(SMALL) :])
        await writer.drain()


async def server(setup: Setup) -> None:
    # The default limit of 64 KiB would pause and resume the reader all through a large message.
    servers = [await asyncio.start_server(f, setup.host, 0, limit=HUGE) for f in (_echo, _sink)]
    setup.swap([each.sockets[0].getsockname()[1] for each in servers])
    await asyncio.Event().wait()


async def client(setup: Setup) -> dict[str, Run]:
    async def exchanges(port: int, payload: bytes) -> Run:
        reader, writer = await asyncio.open_connection(setup.host, port)

        async def run(count: int) -> None:
            for _ in range(count):
                writer.write(payload)
                await writer.drain()
                echo = await reader.readexactly(len(SMALL))
            check(echo)

        return run

    echo_port, sink_port = setup.swap()
    return {
        "round-trip": await exchanges(echo_port, SMALL),
        "huge-message": await exchanges(sink_port, SMALL * (HUGE // len(SMALL))),
    }
