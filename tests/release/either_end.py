"""One end of a talk between two versions: `either_end.py serve`, or `either_end.py call PORTS`.

It uses only the first release's API, and first prints which aiordma it has imported.
"""

import asyncio
import json
import pickle
import random
import sys
from contextlib import AsyncExitStack
from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np

import aiordma
from aiordma import Access, RemoteRegion, messages, rpc, streams

HOST = "127.0.0.1"
SECRETS = {"open": None, "secret": "clé"}
# On both sides of a frame, of the copy limit and of a pinned piece.
SIZES = [0, 1, 2046, 2047, 48 << 10, (48 << 10) + 1, (2 << 20) + 1]
NOISE = random.Random(1).randbytes(max(SIZES))
PICKLED = [
    RemoteRegion(addr=1, length=2, rkey=3),
    aiordma.QPAddress(qp_num=1, psn=2, lid=3, gid=bytes(16), mtu=1024),
    aiordma.Endpoint("::1", 7471),
    aiordma.Status.REM_ACCESS_ERR,
]


@dataclass
class Layer:
    name: str
    weights: np.ndarray


server = rpc.Server()
started, cancelled = asyncio.Queue(), asyncio.Queue()


@server.method
async def echo(*args, **kwargs):
    return [args, kwargs]


@server.method
async def double(layer: Layer) -> Layer:
    return Layer(layer.name, layer.weights * 2)


@server.method
async def fill(where: RemoteRegion):
    await rpc.current_connection().write(NOISE[: len(where)], where)


@server.method
async def pieces(count: int, size: int):
    for start in range(count):
        yield NOISE[start : start + size]


@server.method
async def fail():
    raise KeyError("no such key")


@server.method
async def hang():
    started.put_nowait(None)
    try:
        await asyncio.Event().wait()
    finally:
        cancelled.put_nowait(None)


@server.method
async def wait_until(state: str):
    await {"started": started, "cancelled": cancelled}[state].get()


async def serve_messages(listener):
    async for connection in listener:
        async with connection:
            assert pickle.loads(await connection.recv()) == PICKLED
            await connection.send(pickle.dumps(PICKLED))
            async for data in connection:  # raises unless the close is orderly
                await connection.send(data[::-1])


async def serve_stream(reader, writer):
    writer.write((await reader.read())[::-1])
    writer.close()
    await writer.wait_closed()


async def serve():
    """Until its input ends."""
    ports = {}
    async with AsyncExitStack() as stack, asyncio.TaskGroup() as tasks:
        listeners = []
        for name, secret in SECRETS.items():
            services = [
                await stack.enter_async_context(opening(HOST, 0, secret=secret))
                for opening in (
                    messages.listen,
                    server.listen,
                    lambda *address, **key: streams.start_server(serve_stream, *address, **key),
                )
            ]
            ports[name] = [service.port for service in services]
            listeners.append(services[0])
            tasks.create_task(serve_messages(services[0]))
        print(json.dumps(ports), flush=True)
        await asyncio.to_thread(sys.stdin.read)
        for listener in listeners:
            await listener.aclose()


async def failure_of(awaitable, kind):
    try:
        await awaitable
    except kind as error:
        return error
    raise AssertionError(f"no {kind.__name__} was raised")


async def call_messages(port, secret):
    async with messages.connect(HOST, port, secret=secret, connect_timeout=None) as connection:
        await connection.send(pickle.dumps(PICKLED))
        assert pickle.loads(await connection.recv()) == PICKLED
        for size in [*SIZES, *range(150)]:  # more than a window of frames
            await connection.send(NOISE[:size])
            assert await connection.recv() == NOISE[:size][::-1], size


async def call_rpc(port, secret):
    async with rpc.connect(HOST, port, secret=secret, connect_timeout=None) as client:
        values = [None, True, -1, 2**63, 0.5, "é", {"a": [1]}, datetime(2020, 1, 2, tzinfo=UTC)]
        assert await client.call("echo", *values, kwargs={"key": 1}) == [values, {"key": 1}]
        for size in SIZES:
            assert await client.call("echo", NOISE[:size]) == [[NOISE[:size]], {}], size
        for shape in (0,), (2, 3), (40, 40), (300, 400):
            weights = np.arange(np.prod(shape), dtype=">f4").reshape(shape).T
            layer = await client.call("double", Layer("first", weights), returns=Layer)
            assert layer.name == "first"
            assert np.array_equal(layer.weights, weights * 2)
        async with client.device.alloc(10_000, access=Access.REMOTE_WRITE) as region:
            await client.call("fill", region.remote)
            assert region.view == NOISE[:10_000]

        calls = (client.call("echo", number) for number in range(150))  # more than max_calls
        assert await asyncio.gather(*calls) == [[[number], {}] for number in range(150)]
        for count, size in (30, 10), (3, 100_000):
            async with client.stream("pieces", count, size) as items:
                assert [one async for one in items] == [NOISE[i : i + size] for i in range(count)]

        for args, type_name in [
            (["fail"], "KeyError"),
            (["missing"], "aiordma.UnknownMethod"),
            (["double", 1], "aiordma.InvalidCall"),
        ]:
            assert (await failure_of(client.call(*args), rpc.RemoteError)).type_name == type_name
        hanging = asyncio.ensure_future(client.call("hang"))
        await client.call("wait_until", "started")
        hanging.cancel()
        await client.call("wait_until", "cancelled")


async def call_streams(port, secret):
    for size in 0, 5, max(SIZES):
        reader, writer = await streams.open_connection(
            HOST, port, secret=secret, connect_timeout=None
        )
        writer.write(NOISE[:size])
        writer.write_eof()
        assert await reader.read() == NOISE[:size][::-1], size
        writer.close()
        await writer.wait_closed()


async def call(ports):
    for name, secret in SECRETS.items():
        for talk, port in zip((call_messages, call_rpc, call_streams), ports[name], strict=True):
            await talk(port, secret)
            print(talk.__name__, name, flush=True)
    wrong = messages.connect(HOST, ports["secret"][0], secret="wrong", connect_timeout=None)
    assert "secret" in str(await failure_of(wrong, aiordma.ConnectError))


if __name__ == "__main__":
    print(aiordma.__file__, flush=True)
    asyncio.run(serve() if sys.argv[1] == "serve" else call(json.loads(sys.argv[2])))
