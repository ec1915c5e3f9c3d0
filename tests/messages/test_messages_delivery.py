"""Messages arrive whole and in order, whatever their size and however they are held."""

import mmap
import random
import zlib
from contextlib import AsyncExitStack

import anyio
import numpy as np
import pytest
from helpers import ALL_ACCESS, refusal_of, turns, until
from inside import pins_on, record_pins

from aiordma import (
    Access,
    ClosedError,
    ConnectionLostError,
    PeerClosedError,
    RdmaError,
    messages,
    open_device,
)
from aiordma._core.pins import LARGEST_PIECE
from aiordma._pipe.options import NARROW_COPY_LIMIT as COPY_LIMIT
from aiordma._pipe.wire import SLOT_BYTES, WINDOW

pytestmark = pytest.mark.anyio

LARGE = COPY_LIMIT + 1
SIZES = [0, 1, SLOT_BYTES - 2, SLOT_BYTES - 1, COPY_LIMIT, LARGE, 2 * LARGEST_PIECE + 1, 5]


def noise(size):
    return random.Random(size).randbytes(size)


async def cross(a, data, receive):
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(a.send, data)
        return await receive


async def send_all(conn, items):
    for item in items:
        await conn.send(item)


async def test_every_size_arrives_whole_and_in_order(pair):
    sent = [noise(size) for size in SIZES]
    async with pair() as (a, b), anyio.create_task_group() as tasks:
        tasks.start_soon(send_all, a, sent * 2)
        for data in sent:
            got = await b.recv()
            assert type(got) is bytes
            assert got == data
        for data in sent:
            buffer = bytearray(await b.next_size())
            assert await b.recv_into(buffer) == len(data)
            assert buffer == data
            buffer.clear()  # nothing holds a view of it any more
    assert a.stats().messages_sent == b.stats().messages_received == 2 * len(sent)
    assert a.stats().bytes_sent == b.stats().bytes_received == 2 * sum(SIZES)
    assert b.stats().bytes_read == 2 * sum(size for size in SIZES if size > COPY_LIMIT)


async def test_a_list_is_one_message(pair):
    array = np.arange(60_000, dtype="f4").reshape(200, 300)
    parts = [b"head", b"", array, bytearray(noise(3000)), array.T, noise(LARGE), b"tail"]
    expected = b"".join(part.tobytes() if hasattr(part, "tobytes") else part for part in parts)
    async with pair() as (a, b):
        assert await cross(a, parts, b.recv()) == expected
        assert await cross(a, [b"a", bytearray(b"b")], b.recv()) == b"ab"
        assert await cross(a, [], b.recv()) == b""


async def test_regions_are_not_registered_again(pair, monkeypatch):
    data = noise(3 * LARGE)
    async with pair() as (a, b):
        source = await a.device.alloc(len(data), access=Access.REMOTE_READ)
        target = await b.device.alloc(len(data) + 8)
        source.view[:] = data
        idle = a.stats().pinned_bytes
        assert idle <= 256 << 10
        pinned = record_pins(monkeypatch)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(a.send, source[1:])
            await b.next_size()
            assert a.stats().pinned_bytes == idle
            assert await b.recv_into(target[8:]) == len(data) - 1
        assert target.view[8:-1] == data[1:]
        # iWARP reads only into memory that has REMOTE_WRITE.
        assert pinned == ([len(data) - 1] if b.device.capabilities.transport == "iwarp" else [])
        assert await cross(b, target[8:-1], a.recv()) == data[1:]  # a local-only region
        assert await cross(a, source[:5], b.recv()) == data[:5]


async def test_memory_without_a_view_is_read_by_the_peer(pair):
    array = np.arange(10, dtype="u1")
    async with pair() as (a, b):
        where = array.ctypes.data, array.nbytes
        readable = await a.device.register_address(*where, owner=array, access=Access.REMOTE_READ)
        assert await cross(a, [b"x", readable[:3]], b.recv()) == b"x\0\1\2"
        with pytest.raises(ValueError, match="REMOTE_READ"):
            await a.send(await a.device.register_address(*where, owner=array))


async def test_a_registration_ends_with_its_transfer(pair):
    async with pair() as (a, b):
        before = pins_on(a.device), pins_on(b.device)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(a.send, noise(LARGE))
            await until(
                lambda: b._pipe._protocol.inbox and len(b._pipe._protocol.inbox[0].parts) == 2
            )
            offer = b._pipe._protocol.inbox[0].parts[1]
            await b.recv()
        assert (pins_on(a.device), pins_on(b.device)) == before
        await refusal_of(b, b.read(bytearray(len(offer)), offer), "rkey")


async def test_recv_does_not_copy_a_large_message(pair):
    async with pair() as (a, b), anyio.create_task_group() as tasks:
        tasks.start_soon(a.send, noise(LARGE))
        await b.next_size()
        message = b._pipe._protocol.inbox[0]
        assert await b.recv() is message.store.getvalue()


async def test_wrong_arguments_leave_the_connection_well(pair):
    async with pair(server={"max_size": "1k"}) as (a, b):
        with pytest.raises(ValueError, match="max_size of 1024"):
            await a.send(bytes(1025))
        with pytest.raises(TypeError, match="bytes-like"):
            await a.send([b"fine", "text"])
        await a.send(bytes(1024))
        with pytest.raises(ValueError, match="1024 bytes and the buffer 10"):
            await b.recv_into(bytearray(10))
        with pytest.raises(ValueError, match="read-only"):
            await b.recv_into(bytes(2000))
        assert await b.recv() == bytes(1024)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"keepalive": 0}, ValueError),
        ({"secret": b""}, ValueError),
        ({"secret": 7}, TypeError),
        ({"max_size": -1}, ValueError),
        ({"recv_size": 64}, TypeError),
    ],
)
@pytest.mark.soft
async def test_options_are_checked(options, error):
    with pytest.raises(error, match=next(iter(options))):
        await messages.listen("127.0.0.1", 0, **options)


async def test_a_slow_reader_slows_the_sender(pair):
    sent = [b"%d" % n for n in range(3 * WINDOW)]
    async with pair() as (a, b), anyio.create_task_group() as tasks:
        tasks.start_soon(send_all, a, sent)
        await until(lambda: len(b._pipe._protocol.inbox) == WINDOW and a.stats().credit_waits)
        await turns(20)
        assert a.stats().messages_sent == WINDOW
        await b.send(b"the other way is open")
        assert await a.recv() == b"the other way is open"
        assert [await b.recv() for _ in sent] == sent


async def test_both_ends_send_more_than_the_window(pair):
    sent = [noise(size) for size in [7] * 2 * WINDOW + [COPY_LIMIT, LARGE] * 4]

    async def expect(conn):
        assert [await conn.recv() for _ in sent] == sent

    async with pair(send_depth=4) as ends, anyio.create_task_group() as tasks:
        for end in ends:
            tasks.start_soon(send_all, end, sent)
            tasks.start_soon(expect, end)


async def test_many_tasks_share_a_connection(pair):
    sent = [noise(size + n) for n in range(4) for size in (10, 5000, LARGE)]
    got = []

    async def receive(conn):
        got.append(await conn.recv())

    async with pair() as (a, b), anyio.create_task_group() as tasks:
        for data in sent:
            tasks.start_soon(a.send, data)
            tasks.start_soon(receive, b)
    assert sorted(got) == sorted(sent)


@pytest.mark.asyncio_only
async def test_sends_go_in_the_order_of_their_calls(pair):
    sent = [noise(LARGE if n == 90 else n) for n in range(150)]
    async with pair() as (a, b), anyio.create_task_group() as tasks:
        for data in sent:
            tasks.start_soon(a.send, data)
        assert [await b.recv() for _ in sent] == sent


async def test_one_sided_operations(pair):
    async with pair() as (a, b):
        theirs = await b.device.alloc(16, access=ALL_ACCESS)
        await a.write(b"abcd", theirs.remote[:4])
        await a.write_many([(b"ef", theirs.remote[4:6]), (b"gh", theirs.remote[6:8])])
        first, second = bytearray(4), bytearray(4)
        await a.read(first, theirs.remote[:4])
        await a.read_many([(second, theirs.remote[4:8])])
        assert first + second == b"abcdefgh"
        remote = theirs.remote
        b.abort()
        with pytest.raises(ConnectionLostError):
            await a.recv()
        with pytest.raises(ConnectionLostError):
            await a.read(first, remote[:4])


async def test_an_orderly_close_delivers_everything_first(pair):
    sent = [noise(n) for n in range(30)] + [noise(3 * SLOT_BYTES)]
    async with pair() as (a, b):
        await send_all(a, sent)
        await a.aclose()
        assert a.closed
        await until(lambda: b._pipe.error)
        assert [data async for data in b] == sent
        for call in (b.recv, b.next_size, lambda: b.send(b"x")):
            with pytest.raises(PeerClosedError):
                await call()
        for call in (a.recv, a.next_size, lambda: a.send(b"x")):
            with pytest.raises(ClosedError):
                await call()


async def test_closing_lets_a_send_under_way_finish(pair):
    async with pair(cancel_grace=60) as (a, b), anyio.create_task_group() as tasks:
        tasks.start_soon(a.send, noise(LARGE))
        await b.next_size()
        tasks.start_soon(a.aclose)
        await until(lambda: a._pipe._is_closing)
        assert [data async for data in b] == [noise(LARGE)]


async def test_closing_fails_a_send_that_nobody_takes(pair):
    async def send(conn):
        with pytest.raises(ClosedError):
            await conn.send(noise(LARGE))

    async with pair(cancel_grace=0.01) as (a, b):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(send, a)
            await b.next_size()
            await a.aclose()
        assert [data async for data in b] == []


async def test_both_ends_close_at_once(pair):
    async with pair() as ends, anyio.create_task_group() as tasks:
        for end in ends:
            await end.send(b"unread")
            tasks.start_soon(end.aclose)
    assert all(end.closed for end in ends)


async def test_an_exception_is_not_an_orderly_close(pair):
    async def fail(conn):
        async with conn:
            await conn.send(b"last words")
            raise KeyError

    async with pair() as (a, b):
        with pytest.raises(KeyError):
            await fail(a)
        assert await b.recv() == b"last words"
        with pytest.raises(ConnectionLostError, match="without closing"):
            await anext(b)


async def test_closing_the_device_closes_what_was_made_on_it(rdma_device):
    async with open_device() as device:
        listener = await messages.listen("127.0.0.1", 0, device=device)
        conn = await messages.connect(listener.host, listener.port, device=device)
    assert listener.closed
    assert conn.closed


@pytest.mark.soft
async def test_a_message_is_split_at_the_ports_limit(pair, rdma_faults):
    rdma_faults.limit_message_size(4096)
    async with pair() as (a, b):
        assert await cross(a, noise(300_001), b.recv()) == noise(300_001)


@pytest.mark.soft
async def test_a_message_may_be_larger_than_the_locked_memory_limit(pair, rdma_faults):
    rdma_faults.limit_locked_memory("1M")
    async with pair() as (a, b):
        assert await cross(a, noise(3 << 20), b.recv()) == noise(3 << 20)
        assert b.stats().bytes_read == 3 << 20


@pytest.mark.soft
async def test_a_sender_that_cannot_pin_copies(pair, rdma_faults):
    async with pair() as (a, b):
        rdma_faults.limit_locked_memory(0)
        assert await cross(a, noise(200_000), b.recv()) == noise(200_000)
        assert b.stats().reads == 0


@pytest.mark.soft
async def test_slow_readers_leave_locked_memory_for_new_connections(pair, rdma_faults):
    rdma_faults.limit_locked_memory("8M")
    async with AsyncExitStack() as stack:
        pairs = [await stack.enter_async_context(pair()) for _ in range(4)]
        async with anyio.create_task_group() as tasks:
            for a, b in pairs:
                tasks.start_soon(a.send, noise(2 << 20))
                await b.next_size()
            async with pair():
                pass
            for _, b in pairs:
                assert await b.recv() == noise(2 << 20)


async def test_closing_a_region_waits_for_the_peer_to_read_it(pair, monkeypatch):
    monkeypatch.setattr("aiordma._core.region.CLOSE_SECONDS", 100)
    async with pair() as (a, b), anyio.create_task_group() as tasks:
        region = await a.device.alloc(LARGE, access=Access.REMOTE_READ)
        region.view[:] = noise(LARGE)
        tasks.start_soon(a.send, region)
        await until(lambda: b._pipe._protocol._offers_in)
        tasks.start_soon(region.aclose)
        await until(lambda: region._unused or region.closed)
        assert await b.recv() == noise(LARGE)
    assert region.closed


@pytest.mark.soft
async def test_a_receiver_that_cannot_pin_keeps_the_message(pair, rdma_faults):
    async with pair() as (a, b), anyio.create_task_group() as tasks:
        tasks.start_soon(a.send, noise(LARGE))
        await b.next_size()
        rdma_faults.limit_locked_memory(0)
        with pytest.raises(RdmaError, match="locked-memory limit"):
            await b.recv()
        rdma_faults.limit_locked_memory(None)
        assert await b.recv() == noise(LARGE)


@pytest.mark.slow
@pytest.mark.soft
@pytest.mark.one_loop
async def test_a_message_above_four_gib(pair):
    size = (4 << 30) + 12345
    with mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE) as source:
        for offset in [*range(0, size - 8, 1_000_003), size - 8]:
            source[offset : offset + 8] = offset.to_bytes(8)
        async with pair() as (a, b):
            got = await cross(a, source, b.recv())
        assert len(got) == size
        assert zlib.crc32(got) == zlib.crc32(source)
