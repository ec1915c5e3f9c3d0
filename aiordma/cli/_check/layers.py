"""Checks of what stands on a QP: messages, RPC, and the bench."""

import zlib
from collections.abc import AsyncIterator

import aiordma
from aiordma import PeerClosedError, RemoteRegion

from .._bench.client import Report, drive
from .._bench.server import RECV_DEPTH, follow
from .._bench.wire import Plan
from .data import blank, pattern, raises, require_equal, verify
from .trial import Trial

_SECRET = "exercises the handshake; it is no secret"
# Around a frame, the copy limit and the window of frames.
_MESSAGE_SIZES = [
    0,
    1,
    *(size + step for size in (2046, 96 << 10, 512 << 10) for step in (-1, 0, 1)),
]


async def messages(trial: Trial) -> None:
    if trial.acts:
        port = await trial.hear(int)
        connection = await trial.dial(port, aiordma.messages.connect, secret=_SECRET)
    else:
        listener = await trial.listen(aiordma.messages.listen, secret=_SECRET)
        connection = trial.keep(await listener.accept())
    sizes = [*_MESSAGE_SIZES, trial.session.large, *[100] * 300]  # the last use up the credits

    async def send_all() -> None:
        for number, size in enumerate(sizes):
            await connection.send(pattern(size, (trial.acts, number)))

    async def receive_all() -> None:
        for number, size in enumerate(sizes):
            trial.doing = f"message {number}, of {size} bytes"
            verify(trial.doing, await connection.recv(), pattern(size, (not trial.acts, number)))

    await trial.together([send_all(), receive_all()])
    await trial.meet()
    trial.doing = "closing"
    if trial.acts:
        await connection.send(b"last")
        await connection.aclose()
    else:
        verify("the message before the close", await connection.recv(), b"last")
        with raises(PeerClosedError, "recv after a close"):
            await connection.recv()


async def rpc(trial: Trial) -> None:
    if not trial.acts:
        await trial.listen(_rpc_server().listen)
        return
    client = await trial.dial(await trial.hear(int), aiordma.rpc.connect)

    async def echo(size: int) -> None:
        data = pattern(size, "rpc")
        verify(f"the echo of {size} bytes", await client.call("echo", data), data)

    trial.doing = "calls, one at a time"
    for size in (*_MESSAGE_SIZES, min(trial.session.large, 1 << 20)):
        await echo(size)
    trial.doing = "200 calls at once"
    await trial.together([echo(size) for size in range(200)])

    trial.doing = "a stream"
    async with client.stream("count", 50) as numbers:
        require_equal("what the stream gave", [n async for n in numbers], list(range(50)))

    trial.doing = "a handler that reads and writes the caller's memory"
    data = pattern(100_000, "handler")
    access = aiordma.Access.REMOTE_READ | aiordma.Access.REMOTE_WRITE
    region = trial.keep(await client.device.alloc(len(data), access=access))
    region.view[:] = data
    checksum = await client.call("drain", region.remote)
    require_equal("the checksum of what the handler read", checksum, zlib.crc32(data))
    verify("what the handler wrote", region.view, blank(len(data)))

    with raises(aiordma.rpc.RemoteError, "a call of an unknown method"):
        await client.call("unknown")
    await client.aclose()


def _rpc_server() -> "aiordma.rpc.Server":
    server = aiordma.rpc.Server()

    @server.method
    async def echo(data: bytes) -> bytes:
        return data

    @server.method
    async def count(stop: int) -> AsyncIterator[int]:
        for number in range(stop):
            yield number

    @server.method
    async def drain(remote: RemoteRegion) -> int:
        connection, data = aiordma.rpc.current_connection(), bytearray(100_000)
        await connection.read(data, remote)
        await connection.write(blank(len(data)), remote)
        return zlib.crc32(data)

    return server


async def speed(trial: Trial) -> None:
    session = trial.session
    if trial.acts:
        qp = await trial.connect()
        seconds = min(0.5, session.timeout / 40)
        plan = Plan(size=64, bulk_size=min(session.large, 1 << 20), seconds=seconds)
        report = await drive(qp, plan, "asyncio", lambda step: setattr(trial, "doing", step))
        trial.tell(report)
    else:
        qp = await trial.connect(recv_depth=RECV_DEPTH)
        trial.doing = "serving the bench"
        await follow(qp, "asyncio")
        report = await trial.hear(Report)
    session.speeds[trial.acts] = report
