"""Large values travel beside small ones, and a cancelled one harms no other call."""

import itertools
import random
import struct
from pathlib import Path

import anyio
import numpy as np
import pytest
from helpers import PYTHON, child, read_line, turns, until

from aiordma import ClosedError, ConnectionLostError, RdmaError, rpc
from aiordma._pipe import DirectWrites

pytestmark = pytest.mark.anyio

PIECE_BYTES = 32 << 10
OPEN, PIECE, ASK, PLACE, FILLED, ABANDON = range(12, 18)


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr("aiordma._core.pins.LARGEST_PIECE", PIECE_BYTES)


async def echo(value):
    return value


def pinned_pieces(client, listener):
    ends = client._pipe, listener.connections[0]._pipe
    return sum(pipe.direct_writes().pinned_bytes for pipe in ends)


@pytest.mark.parametrize("size", [40_000, 100_000], ids=["copied", "written"])
async def test_a_small_call_overtakes_large_ones(serve, size):
    order = []

    async def note(name: str, data: bytes):
        order.append(name)

    async with serve(note) as (client, _), anyio.create_task_group() as tasks:
        for _ in range(12):
            tasks.start_soon(client.call, "note", "large", bytes(size))
        await until(lambda: len(client._caller.calls) == 12)
        before = len(order)
        await client.call("note", "small", bytes(4096))
    assert order.index("small") <= before + 3 < 12


async def test_a_small_result_overtakes_large_ones(serve):
    order, everyone = [], anyio.Event()
    arrivals = itertools.count(1)

    async def make(size: int):
        if next(arrivals) == 13:
            everyone.set()
        await everyone.wait()
        await turns(2 if size < 10_000 else 0)
        return bytes(size)

    async def call(size):
        order.append(len(await client.call("make", size)))

    async with serve(make) as (client, _), anyio.create_task_group() as tasks:
        for size in *[40_000] * 12, 4096:
            tasks.start_soon(call, size)
    assert order.index(4096) <= 4


async def test_large_values_take_turns(serve):
    order = []

    async def note(data: bytes):
        order.append(len(data))

    async with serve(note) as (client, _), anyio.create_task_group() as tasks:
        tasks.start_soon(client.call, "note", bytes(30 * PIECE_BYTES))
        await until(lambda: client._caller.calls)
        await client.call("note", bytes(2 * PIECE_BYTES))
    assert order == [2 * PIECE_BYTES, 30 * PIECE_BYTES]


async def test_small_calls_do_not_starve_a_large_one(serve):
    async def chatter():
        while True:
            await client.call("echo", bytes(2000))

    async with serve(echo) as (client, _), anyio.create_task_group() as tasks:
        for _ in range(100):
            tasks.start_soon(chatter)
        await until(lambda: len(client._caller.calls) > 48)
        assert await client.call("echo", bytes(40_000)) == bytes(40_000)
        tasks.cancel_scope.cancel()


async def test_a_streams_items_keep_their_order(serve):
    async def echo_each(items):
        async for item in items:
            yield item

    items = [random.randbytes(size) for size in (100_000, 1, 40_000, 2, 70_000, 20_000, 3)]
    async with serve(echo_each) as (client, _):
        assert [item async for item in client.stream("echo_each", iter(items))] == items


async def test_any_mix_of_parts_arrives_whole(serve, monkeypatch):
    monkeypatch.setattr("aiordma.rpc._frame_sender.COPIED_PIECE_BYTES", 50_000)
    async with serve(echo) as (client, listener):
        region = await client.device.alloc(70_000)
        region.view[:] = random.randbytes(70_000)
        arrays = [np.frombuffer(random.randbytes(n), "u1") for n in (30_000, 0, 66_000, 2000) * 2]
        text, *returned, sliced = await client.call("echo", ["x" * 60_000, *arrays, region[1:]])
        assert (text, sliced) == ("x" * 60_000, region.view[1:])
        assert [one.tobytes() for one in returned] == [one.tobytes() for one in arrays]
        assert await client.call("echo", "y" * 100_000) == "y" * 100_000
        assert pinned_pieces(client, listener) == 0


@pytest.mark.parametrize("end", ["sender", "receiver"])
async def test_a_piece_that_cannot_be_pinned_is_copied(serve, monkeypatch, end):
    pin, is_refused = DirectWrites.pin, itertools.cycle([False, True, True, False])

    async def pin_some(self, piece, *, for_peer):
        if for_peer == (end == "receiver") and next(is_refused):
            return None
        return await pin(self, piece, for_peer=for_peer)

    monkeypatch.setattr(DirectWrites, "pin", pin_some)
    data = random.randbytes(4 * PIECE_BYTES)
    async with serve(echo) as (client, listener):
        assert await client.call("echo", data) == data
        assert client.stats().bytes_written == 2 * PIECE_BYTES
        assert pinned_pieces(client, listener) == 0


@pytest.mark.one_loop
async def test_a_large_call_that_times_out_on_a_blocked_server_fails_no_other(rdma_device):
    async def block():
        assert await client.call("block") == 0

    async with child(*PYTHON, Path(__file__).with_name("blocked_server.py")) as server:
        port = int(await read_line(server))
        async with rpc.connect("127.0.0.1", port, cancel_grace=0) as client:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(block)
                assert await read_line(server) == "blocked"
                data = bytearray(1 << 20)
                with pytest.raises(TimeoutError) as caught:
                    await client.call("take", data, timeout=0.05)
                assert caught.value.safe_to_retry
                data.clear()  # which nothing may have exported
                await server.stdin.send(b"\n")
            assert await client.call("take", b"") == 1


@pytest.mark.soft
async def test_a_call_cancelled_at_any_turn_runs_whole_or_not_at_all(serve):
    seen = []

    async def check(data: bytes):
        seen.append(data == original)

    async def call(data, is_done):
        await client.call("check", data)
        is_done.set()

    original = random.randbytes(3 * PIECE_BYTES + 1)
    async with serve(check, echo, max_calls=2, cancel_grace=200) as (client, listener):
        for count in itertools.count():
            data, is_done = bytearray(original), anyio.Event()
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(call, data, is_done)
                await turns(count)
                tasks.cancel_scope.cancel()
            data[:] = bytes(len(data) + 1)
            assert await client.call("echo", count) == count
            await until(lambda: not pinned_pieces(client, listener))
            if is_done.is_set():
                break
    assert count > 5
    assert set(seen) == {True}


@pytest.mark.soft
async def test_the_rest_of_a_cancelled_calls_result_is_not_sent(serve):
    async def make():
        return bytes(200 * PIECE_BYTES)

    async with serve(make, echo) as (client, listener):
        pipe = listener.connections[0]._pipe
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(client.call, "make")
            await until(lambda: pipe.counters()["writes"] > 2)
            tasks.cancel_scope.cancel()
        await until(lambda: not client._caller.calls)
        assert pipe.counters()["writes"] < 50
        assert await client.call("echo", 1) == 1


@pytest.mark.parametrize("size", [20_000, 100_000], ids=["copied", "written"])
async def test_a_generator_can_resize_the_buffer_that_it_yielded(serve, size):
    async def refill():
        buffer = bytearray()
        for number in range(3):
            buffer += bytes([number]) * size
            yield buffer
            buffer.clear()

    async def join(items):
        return b"".join([item async for item in items])

    expected = [bytes([number]) * size for number in range(3)]
    async with serve(refill, join) as (client, _):
        assert [item async for item in client.stream("refill")] == expected
        assert await client.call("join", refill()) == b"".join(expected)


async def test_no_memory_for_a_large_value_fails_only_its_call(serve, monkeypatch):
    def no_memory(nbytes, zeroed):
        raise RdmaError("cannot allocate")

    async def large():
        return bytes(60_000)

    async with serve(echo, large) as (client, _):
        monkeypatch.setattr("aiordma.rpc._assembler.new_store", no_memory)
        with pytest.raises(rpc.RemoteError, match="no memory") as caught:
            await client.call("echo", bytes(60_000))
        assert caught.value.safe_to_retry
        with pytest.raises(RdmaError, match="cannot allocate"):
            await client.call("large")
        assert await client.call("echo", 1) == 1


@pytest.mark.parametrize("closer", ["client", "server"])
async def test_closing_in_mid_transfer_unpins_all(serve, closer):
    async def call():
        with pytest.raises(ClosedError if closer == "client" else ConnectionLostError) as caught:
            await client.call("echo", data)
        assert caught.value.safe_to_retry

    data = bytearray(30 * PIECE_BYTES)
    async with serve(echo) as (client, listener), anyio.create_task_group() as tasks:
        connection = listener.connections[0]
        ends = [end._pipe.direct_writes() for end in (client, connection)]
        tasks.start_soon(call)
        await until(lambda: all(end.pinned_bytes for end in ends))
        (client if closer == "client" else connection).abort()
        await until(lambda: not any(end.pinned_bytes for end in ends))
    data.clear()


def frame(kind, number, body=b""):
    return struct.pack("!BQ", kind, number) + body


def opening(number=1, nbytes=100_000):
    """A call of `keep` with one buffer of that size, up to the buffer's first byte."""
    head = frame(0x81, 1 << 40, struct.pack("!HQ", 1, nbytes)) + b"\x04keep\x91\xd4\x03\x00"
    return frame(OPEN, number, struct.pack("!Q", len(head) + nbytes) + head)


def ask(nbytes, number=1):
    return frame(ASK, number, struct.pack("!Q", nbytes))


async def test_a_place_that_the_peer_does_not_write_holds_zeros(serve):
    kept = []

    async def keep(data: bytes):
        kept.append(data)

    async with serve(keep) as (client, listener):
        direct = listener.connections[0]._pipe.direct_writes()
        litter = [b"\xff" * (20_000 + n % 2) for n in range(200)]
        del litter[::2]
        for message in opening(nbytes=20_000), ask(20_000):
            await client._pipe.send(message)
        await until(lambda: direct.pinned_bytes)
        await client._pipe.send(frame(FILLED, 1))
        await until(lambda: kept)
    assert kept == [bytes(20_000)]


@pytest.mark.soft
@pytest.mark.one_loop
@pytest.mark.parametrize(
    ("messages", "complaint"),
    [
        ([frame(OPEN, 1, b"1234")], "cut short"),
        ([frame(OPEN, 1, struct.pack("!Q", 100))], "no header"),
        ([opening(nbytes=1 << 40)], "past max_size"),
        ([opening(), opening()], "reused a transfer's id"),
        ([opening(number) for number in range(17)], "opened more"),
        ([frame(PIECE, 1, b"x")], "not open"),
        ([opening(), frame(ABANDON, 1), ask(1)], "not open"),
        ([opening(nbytes=1), frame(PIECE, 1, b"xx")], "more bytes"),
        ([opening(), ask(0)], "empty or too large"),
        ([opening(), ask(60_000), ask(60_000)], "empty or too large"),
        ([opening(nbytes=1 << 22), ask(1 << 22)], "empty or too large"),
        ([opening(), *[ask(1)] * 5], "more than 4 places"),
        ([opening(), frame(FILLED, 1)], "had not been given"),
    ],
)
async def test_a_peer_that_breaks_a_transfers_rules_loses_its_connection(
    serve, messages, complaint
):
    async with serve(echo) as (client, listener):
        pipe = listener.connections[0]._pipe
        for message in messages:
            await client._pipe.send(message)
        await until(lambda: not pipe.connected)
        assert complaint in str(pipe.error)
        await until(lambda: not pipe.direct_writes().pinned_bytes)


@pytest.mark.soft
@pytest.mark.parametrize("place", [b"short", struct.pack("!QQI", 4096, 1, 1)])
async def test_a_wrong_place_is_not_written(serve, monkeypatch, place):
    def answer(self, number, incoming, nbytes):
        self._enqueue(frame(PLACE, number, place))

    monkeypatch.setattr("aiordma.rpc._assembler.Assembler._on_ask", answer)
    async with serve(echo) as (client, _):
        with pytest.raises(ConnectionLostError, match="named a place"):
            await client.call("echo", bytes(60_000))
