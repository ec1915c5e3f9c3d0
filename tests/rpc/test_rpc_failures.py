"""Cancellation everywhere, and peers that die, stall or lie."""

import os
import resource
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import anyio
import pytest
import trio.testing
from by_hand import frame, raw_client, read_to_the_end
from cancelling import at_every_await
from helpers import PYTHON, child, footprint, read_line, turns, until
from inside import pins_on

from aiordma import Access, ConnectError, ConnectionLostError, RdmaError, messages, rpc
from aiordma._pipe import bind
from aiordma._pipe.wire import WHOLE, WINDOW
from aiordma.rpc import _frames as frames
from aiordma.rpc._frames import HEADER
from aiordma.rpc._options import settings_of

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("rdma_device")]

LARGE = os.urandom(60_000)

STOPPED_SERVER = """
import asyncio, os, signal, aiordma

async def stop(name):
    os.kill(os.getpid(), getattr(signal, name))

async def main():
    server = aiordma.rpc.Server()
    server.method(stop)
    async with server.listen("127.0.0.1", 0) as listener:
        print(listener.port, flush=True)
        await listener.wait_closed()

asyncio.run(main())
"""


async def echo(value):
    return value


async def repeat(value, times):
    for _ in range(times):
        yield value


async def hang():
    await anyio.sleep_forever()


def request(call_id, name=b"\4hang", body=b"\x90", kind=frames.CALL):
    return HEADER.pack(kind, call_id) + name + body


@pytest.mark.parametrize("value", [b"small", bytearray(LARGE)], ids=["small", "large"])
async def test_calls_and_streams_at_every_await(serve, value):
    async def call():
        assert await client.call("echo", value, timeout=100) == value

    async def stream():
        async with client.stream("repeat", value, 2) as items:
            assert [item async for item in items] == [value] * 2

    patient = {"cancel_grace": 60}
    async with serve(echo, repeat, max_calls=1, client=patient) as (client, listener):
        for operation in call, stream:
            async for _ in at_every_await(operation):
                assert pins_on(client.device) <= 2  # the ring, and a reply being read
                assert await client.call("echo", "well") == "well"
        await until(lambda: not listener.connections[0]._dispatcher.tasks)
        assert not client._caller.calls
        assert pins_on(client.device) == pins_on(listener.connections[0].device) == 1


async def test_cancelling_the_wait_for_an_item_loses_none(serve):
    async def numbers():
        for number in range(1000):
            yield number

    async def take():
        got.append(await anext(items))

    got = []
    async with serve(numbers) as (client, _), client.stream("numbers") as items:
        while len(got) < 20:
            async for _ in at_every_await(take):
                pass
    assert got == list(range(len(got)))


async def test_cancelling_the_wait_for_the_first_item_loses_none(serve):
    async def take():
        got.append(await anext(items))

    async with serve(repeat) as (client, _):
        got, items = [], client.stream("repeat", LARGE, 1000)
        async for _ in at_every_await(take):
            pass
        await items.aclose()
    assert set(got) == {LARGE}


async def test_opening_and_closing_leave_nothing(rdma_device):
    resources = rdma_device._runtime.resources
    before = set(resources)
    server = rpc.Server()
    server.method(echo)

    async def whole_life():
        async with (
            server.listen("127.0.0.1", 0) as listener,
            rpc.connect(listener.host, listener.port) as client,
        ):
            await client.call("echo", 1)
            await listener.aclose()

    async for _ in at_every_await(whole_life):
        assert set(resources) == before


@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_every_call_is_a_checkpoint_on_trio(serve, anyio_backend):
    async with serve(echo, repeat) as (client, listener):
        with trio.CancelScope() as scope:
            scope.cancel()
            await client.call("echo", 1)
        assert client.stats().messages_sent == 0
        items = await client.stream("repeat", 1, 2)
        await until(lambda: not client._caller.calls)
        for call in items.__anext__, items.aclose, client.aclose, listener.aclose:
            with trio.testing.assert_checkpoints():
                await call()


@pytest.mark.one_loop
@pytest.mark.parametrize("signal", ["SIGKILL", "SIGSTOP"])
async def test_a_killed_or_stopped_server_is_lost(signal):
    async with (
        child(*PYTHON, "-c", STOPPED_SERVER) as server,
        rpc.connect("127.0.0.1", int(await read_line(server)), keepalive=1) as client,
    ):
        for _ in range(2):
            with pytest.raises(ConnectionLostError):
                await client.call("stop", signal, timeout=100)


@pytest.mark.soft
async def test_a_silent_link_cancels_the_handler_and_fails_the_call(serve, rdma_faults):
    async def silence():
        rdma_faults.silence(client)
        await hang()

    async with serve(silence, keepalive=0.3, client={"keepalive": 0.3}) as (client, listener):
        with pytest.raises(ConnectionLostError):
            await client.call("silence")
        await until(lambda: not listener._clients)


async def test_a_lying_client_loses_only_its_own_connection(serve):
    async with serve(echo, hang, max_calls=2) as (client, listener):
        for lies in (
            [b"short"],
            [request(1, kind=63)],
            [request(1), request(1)],
            [request(number) for number in range(3)],
            [request(1, b"", b"\xff\xff", frames.CALL | frames.ATTACHED)],
            [request(1, b"", b"", frames.MORE)],
        ):
            async with raw_client(listener, "rpc") as qp:
                for lie in lies:
                    await qp.send(frame(WHOLE, lie))
                await read_to_the_end(qp)
            await until(lambda: len(listener._clients) == 1)
        assert await client.call("echo", 1) == 1


async def test_a_malformed_call_gets_an_error(serve):
    async with serve(echo) as (_, listener), raw_client(listener, "rpc") as qp:
        assert (await qp.recv())[2:].hex() == "05" + "0000000000000080"
        for name, body, text in [
            (b"", b"", b"UnknownMethod"),
            (b"\xff\xfe", b"", b"UnknownMethod"),
            (b"\5echo", b"", b"UnknownMethod"),
            (b"\4echo", b"", b"InvalidCall"),
            (b"\4echo", b"\xc1", b"InvalidCall"),
            (b"\4echo", b"\x01", b"InvalidCall"),
        ]:
            await qp.send(frame(WHOLE, request(7, name, body)))
            assert text in await qp.recv()
        await qp.send(
            frame(WHOLE, bytes.fromhex("01" + "0000000000000007" + "046563686f" + "912a"))
        )
        assert (await qp.recv())[2:].hex() == "06" + "0000000000000007" + "2a"


async def test_a_client_that_returns_no_credits_is_cut_off(serve):
    async with (
        serve(echo, max_calls=2) as (client, listener),
        raw_client(listener, "rpc", recv_depth=128) as qp,
    ):
        with suppress(RdmaError):
            for number in range(4 * WINDOW):
                await qp.send(frame(WHOLE, HEADER.pack(frames.CANCEL, number)))
        await until(lambda: len(listener._clients) == 1)
        assert await client.call("echo", 1) == 1


@pytest.mark.parametrize(
    "lie",
    [
        HEADER.pack(frames.ITEM, 1) + b"\1",
        HEADER.pack(frames.END, 1),
        HEADER.pack(frames.ERROR, 1) + b"\x92\xa1\xff\xa0",
        HEADER.pack(frames.WELCOME, 5),
    ],
    ids=["item", "end", "error", "welcome"],
)
@pytest.mark.one_loop
async def test_a_lying_server_is_lost(lie):
    async def pretend(door):
        async with door.accept() as conn:
            await conn.send(HEADER.pack(frames.WELCOME, 1))
            await conn.recv()
            await conn.send(lie)

    async with (
        messages.Listener(await bind("127.0.0.1", 0, None, 1, 10, settings_of({}))) as door,
        anyio.create_task_group() as tasks,
    ):
        tasks.start_soon(pretend, door)
        async with rpc.connect(door.host, door.port) as client:
            with pytest.raises(ConnectionLostError, match="faulty"):
                await client.call("anything")


@pytest.mark.soft
async def test_lacking_locked_memory_fails_one_call_or_one_client(serve, rdma_faults, as_released):
    async def fetch():
        return region

    async with serve(echo, fetch, max_calls=1) as (client, listener):
        region = await listener.connections[0].device.alloc(60_000, access=Access.REMOTE_READ)
        ours = await client.device.alloc(60_000, access=Access.REMOTE_READ)
        rdma_faults.limit_locked_memory(0)
        with pytest.raises(rpc.RemoteError, match="no memory"):
            await client.call("echo", ours)
        with pytest.raises(RdmaError, match="locked-memory limit"):
            await client.call("fetch")
        assert await client.call("echo", LARGE) == LARGE  # by copying
        room_for_one_end = rdma_faults._nic.locked.used + (300 << 10)
        rdma_faults.limit_locked_memory(room_for_one_end)
        with pytest.raises(ConnectError, match="lacks the resources"):
            await rpc.connect(listener.host, listener.port)
        rdma_faults.limit_locked_memory(None)
        async with rpc.connect(listener.host, listener.port) as second:
            assert await second.call("echo", 1) == 1


@pytest.mark.soft  # on real verbs a connection takes no fd
@pytest.mark.one_loop
async def test_the_listener_survives_running_out_of_fds(serve):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    async with serve(echo) as (client, listener):
        os.close(lowest_free := os.open("/dev/null", os.O_RDONLY))
        for spare in range(2):  # none for the client, then none for the server
            resource.setrlimit(resource.RLIMIT_NOFILE, (lowest_free + spare, limits[1]))
            try:
                with pytest.raises(RdmaError):
                    await rpc.connect(listener.host, listener.port, connect_timeout=0.2)
            finally:
                resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        assert await client.call("echo", 1) == 1
        async with rpc.connect(listener.host, listener.port) as second:
            assert await second.call("echo", 2) == 2


@pytest.mark.one_loop
@pytest.mark.one_guest
async def test_a_hundred_clients_under_cancellation_and_kills(serve, rdma_device, caplog):
    async def reverse(data: bytes, delay: int) -> bytes:
        await turns(delay)
        return data[::-1]

    def in_use():
        fds, rdma = footprint()
        fds = [fd for fd in fds if fd != "/dev/null"]  # libuv opens a spare with its first pipe
        return fds, rdma, set(rdma_device._runtime.resources), listener._handlers.free

    script = Path(__file__).with_name("storm_clients.py")
    async with serve(reverse, handshake_timeout=100, keepalive=None) as (client, listener):
        before = in_use()
        async with AsyncExitStack() as stack:
            victim, *others = processes = [
                await stack.enter_async_context(
                    child(*PYTHON, script, listener.host, listener.port, count, seed)
                )
                for seed, count in enumerate([20, 40, 40])
            ]
            for process in processes:
                assert await read_line(process) == "connected"
            assert len(listener.connections) == 101
            for process in processes:
                await process.stdin.send(b"\n\n" if process in others else b"\n")
            assert await read_line(victim) == "busy"
            victim.kill()
            for process in others:
                assert await read_line(process) == "busy"
                assert int(await read_line(process)) > 1000
                assert await process.wait() == 0
        while len(listener._clients) > 1:
            await client.call("reverse", b"", 0)
        assert in_use() == before
    assert not [record for record in caplog.records if record.levelname == "ERROR"]
