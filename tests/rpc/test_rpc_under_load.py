"""Busy clients, servers that stop or fork, and numbers at the edge of the protocol."""

import gc
import os
import signal
import threading

import anyio
import numpy as np
import pytest
from by_hand import frame, knock
from helpers import PYTHON, child, read_line, until

import aiordma
from aiordma import RemoteRegion, rpc

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("rdma_device")]

SERVER = """
import asyncio, multiprocessing, signal, aiordma

async def reply(size):
    return bytes(size)

async def fork():
    started = multiprocessing.get_context("fork").Event()
    def idle():
        started.set()
        signal.pause()
    process = multiprocessing.get_context("fork").Process(target=idle)
    process.start()
    started.wait()
    return process.pid

async def main():
    server = aiordma.rpc.Server()
    server.method(reply)
    server.method(fork)
    async with server.listen("127.0.0.1", 0) as listener:
        print(listener.port, flush=True)
        await listener.wait_closed()

asyncio.run(main())
"""


@pytest.mark.one_loop
@pytest.mark.one_guest
async def test_a_client_that_fills_every_place_is_not_dropped():
    async def calls(first):
        for number in range(first, first + 24):
            size = 8 if number % 8 else 4096
            assert len(await client.call("reply", size)) == size

    async with (
        child(*PYTHON, "-c", SERVER) as server,
        rpc.connect("127.0.0.1", int(await read_line(server))) as client,
        anyio.create_task_group() as tasks,
    ):
        for first in range(400):
            tasks.start_soon(calls, first)


async def test_a_call_stops_counting_when_its_reply_leaves(serve):
    async def reply(size):
        return np.zeros(size, "u1")

    async def calls(first):
        for number in range(first, first + 6):
            await client.call("reply", (8, 8, 1500, 8, 4096, 60_000)[number % 6])

    async with serve(reply, max_calls=70) as (client, _), anyio.create_task_group() as tasks:
        for first in range(100):
            tasks.start_soon(calls, first)


@pytest.mark.parametrize("size", [8, 30_000])
async def test_refusals_do_not_starve_the_replies_of_a_stopping_server(serve, size):
    async def slow():
        started.append(True)
        await may_finish.wait()
        return bytes(size)

    async def call():
        results.append(await client.call("slow"))

    async def retry():
        while True:
            try:
                await client.call("slow")
            except rpc.RemoteError as error:
                refusals.append(error.type_name)
            except aiordma.PeerClosedError:
                return

    started, results, refusals, may_finish = [], [], [], anyio.Event()
    async with serve(slow, grace=200, cancel_grace=200) as (client, listener):
        async with anyio.create_task_group() as tasks:
            for _ in range(10):
                tasks.start_soon(call)
            await until(lambda: len(started) == 10)
            tasks.start_soon(listener.aclose)
            await until(lambda: listener._handlers.is_stopping)
            for _ in range(100):
                tasks.start_soon(retry)
            await until(lambda: len(refusals) > 200)
            before = len(refusals)
            may_finish.set()
            # Small frames overtake, so each large reply may wait for a round of refusals.
            await until(lambda: len(results) == 10 or len(refusals) > before + 5000)
            assert len(results) == 10
        assert set(refusals) == {"aiordma.Unavailable"}


@pytest.mark.one_loop
@pytest.mark.one_guest
async def test_a_forked_child_keeps_neither_connections_nor_the_port():
    async with child(*PYTHON, "-Wignore", "-c", SERVER) as server:
        port = int(await read_line(server))
        async with rpc.connect("127.0.0.1", port, keepalive=None) as client:
            forked = await client.call("fork")
            try:
                assert await client.call("reply", 60_000) == bytes(60_000)
                server.kill()
                ended = anyio.Event()
                client.on_close(ended.set)
                await ended.wait()
                await until(lambda: server.returncode is not None)
                with pytest.raises(aiordma.ConnectError, match="nothing listens"):
                    await rpc.connect("127.0.0.1", port)
            finally:
                os.kill(forked, signal.SIGKILL)
        async for _ in server.stdout:  # uvloop cannot close while this pipe is open
            pass


async def test_a_stream_that_is_collected_on_another_thread_is_cancelled(serve):
    async def endless():
        try:
            while True:
                yield 1
        finally:
            cancelled.set()

    cancelled = anyio.Event()
    async with serve(endless, max_calls=1) as (client, _):
        held = [await client.stream("endless")]
        await anext(held[0])
        thread = threading.Thread(target=lambda: (held.clear(), gc.collect()))
        thread.start()
        thread.join()
        await cancelled.wait()
        async with client.stream("endless") as items:
            assert await anext(items) == 1


@pytest.mark.one_loop
async def test_a_group_names_its_leaves(serve):
    async def fail():
        inner = ExceptionGroup("inner", [OSError("x" * 10_000), ValueError("the last")])
        raise ExceptionGroup("in a TaskGroup", [KeyError("first"), inner])

    async with serve(fail) as (client, _):
        with pytest.raises(
            rpc.RemoteError, match=r"KeyError: .*first.*ValueError: the last"
        ) as got:
            await client.call("fail")
    assert got.value.type_name == "ExceptionGroup"


@pytest.mark.one_loop
@pytest.mark.parametrize("size", [20, 60_000])
async def test_a_region_arrives_as_bytes_and_the_error_names_the_cure(serve, size):
    async def fill(target: RemoteRegion): ...

    async def echo(value):
        return value

    async with serve(fill, echo) as (client, _), client.device.alloc(size) as region:
        assert await client.call("echo", region) == bytes(size)
        with pytest.raises(rpc.RemoteError, match=r"argument target.*pass `region.remote`"):
            await client.call("fill", region)


@pytest.mark.one_loop
async def test_nesting_is_limited(serve):
    async def echo(value):
        return value

    def nested(depth):
        value = []
        for _ in range(depth):
            value = [value]
        return value

    async with serve(echo) as (client, _):
        assert await client.call("echo", nested(500)) == nested(500)
        with pytest.raises(ValueError, match="nested too deeply"):
            await client.call("echo", nested(200_000))


def hello(window=48, frame_size=2048, max_size=1 << 30):
    return frame(11, bytes([0, window]) + frame_size.to_bytes(4) + max_size.to_bytes(8) + bytes(32))


@pytest.mark.one_loop
@pytest.mark.parametrize("places", [2**61, 2**63, 2**64 - 1])
async def test_a_server_may_announce_the_largest_numbers(places):
    async def pretend():
        async with listener.accept() as qp:
            await qp.recv()
            await qp.send(hello(255, 2**32 - 1, 2**64 - 1))
            await qp.send(frame(1, b"\5" + places.to_bytes(8)))
            await qp.recv()
            await qp.send(frame(1, b"\6" + (2**64 - 1).to_bytes(8) + b"\1"))  # for no open call
            await qp.send(frame(1, b"\6" + (1).to_bytes(8) + b"\x2a"))

    greeting = b"aiordmsg\1\1rpc"
    async with (
        aiordma.listen("localhost", 0, private_data=greeting) as listener,
        anyio.create_task_group() as tasks,
    ):
        tasks.start_soon(pretend)
        async with rpc.connect("localhost", listener.port) as client:
            assert await client.call("anything") == 42


@pytest.mark.one_loop
async def test_a_client_that_takes_no_reply_of_the_least_size_is_refused(serve):
    async with serve() as (_, listener), knock(listener, "rpc") as qp:
        await qp.send(hello(max_size=4095))
        assert b"max_size below 4096" in await qp.recv()
