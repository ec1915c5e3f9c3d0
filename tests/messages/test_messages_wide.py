"""Wide frames: a connection that carries bulk gets larger receives from its Device's pool."""

import random

import anyio
import pytest
from helpers import footprint, until
from inside import blocks_of, record_pins

from aiordma import Access, messages, open_device
from aiordma._engine import BLOCK_BYTES
from aiordma._pipe.options import COPY_LIMIT, REGION_COPY_LIMIT
from aiordma._pipe.wire import RESERVED_SLOTS, WINDOW

pytestmark = [pytest.mark.anyio, pytest.mark.one_loop]

RING = WINDOW + RESERVED_SLOTS
BODY = BLOCK_BYTES - 2
BULK = 256 << 10


def noise(size):
    return random.Random(size).randbytes(size)


def frames_sent(conn):
    return conn._pipe._protocol.frames_sent


def is_wide(sender):
    return sender._pipe._protocol._has_heard_widen


async def cross(a, b, data):
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(a.send, data)
        assert await b.recv() == data


async def widen(a, b):
    while not is_wide(a):
        await cross(a, b, noise(2047))


async def test_bulk_widens_the_frames_of_its_own_direction(pair):
    async with pair() as (a, b):
        narrow = b.stats().pinned_bytes
        for _ in range(2 * RING):
            await cross(a, b, b"small")
        assert blocks_of(b.device).total == 0
        await widen(a, b)
        assert (a.stats().pinned_bytes, is_wide(b)) == (narrow, False)
        assert b.stats().pinned_bytes == narrow + RING * BLOCK_BYTES
        before = frames_sent(a)
        await cross(a, b, noise(BODY))
        assert frames_sent(a) == before + 1


async def test_every_size_around_a_frame_is_copied_whole(pair):
    sizes = [BODY - 8, BODY, BODY + 1, 2 * BODY - 8, 2 * BODY - 7, 0, BULK, 3000]
    async with pair(copy_limit=BULK) as (a, b), anyio.create_task_group() as tasks:

        async def send_all():
            for size in sizes:
                data = noise(size)
                await a.send(data)
                await a.send([bytearray(data[:7]), b"", memoryview(data)[7:]])

        await widen(a, b)
        tasks.start_soon(send_all)
        for size in sizes:
            assert await b.recv() == noise(size)
            buffer = bytearray(size + 1)
            assert await b.recv_into(buffer) == size
            assert buffer == noise(size) + b"\0"
    assert b.stats().bytes_read == 0


async def test_unread_wide_frames_outlive_their_qp(pair):
    sent = [noise(BODY + 100 + number) for number in range(4)]
    async with pair() as (a, b):
        await widen(a, b)
        await cross(a, b, sent[0])  # so that the pool has blocks to spare
        for data in sent:
            buffer = bytearray(data)
            await a.send(buffer)
            buffer.clear()
        await a.aclose()
        await until(lambda: not b.connected)
        assert blocks_of(b.device).lent
        assert [data async for data in b] == sent
        assert not blocks_of(b.device).lent


async def test_a_closed_connection_gives_its_blocks_back_and_a_closed_device_unpins_them(pair):
    async with pair():
        pass
    before = footprint()
    async with open_device() as device:
        async with pair(device=device) as (a, b):
            await widen(b, a)
            pool = blocks_of(device)
            assert pool.free <= pool.total - RING
        await until(lambda: pool.free == pool.total)
    assert footprint() == before


@pytest.mark.soft
async def test_the_pools_take_a_quarter_of_the_locked_memory_limit_at_most(pair, rdma_faults):
    rdma_faults.limit_locked_memory("8MiB")
    async with pair(copy_limit=BULK) as (a, b):
        for _ in range(8):
            await cross(a, b, noise(BULK))
            await cross(b, a, noise(BULK))
        assert (is_wide(a), is_wide(b)) == (True, False)
        assert (blocks_of(a.device).total + blocks_of(b.device).total) * BLOCK_BYTES <= 2 << 20


@pytest.mark.soft
async def test_with_no_memory_for_blocks_frames_stay_narrow(pair, rdma_faults, monkeypatch):
    async with pair(copy_limit=BULK) as (a, b):
        rdma_faults.limit_locked_memory(0)
        pinned = record_pins(monkeypatch)
        for _ in range(3):
            await cross(a, b, noise(BULK))
        assert (is_wide(a), pinned) == (False, [])


@pytest.mark.soft
async def test_a_sender_with_no_blocks_sends_narrow_frames_to_a_wide_ring(pair, rdma_faults):
    async with pair(copy_limit=BULK) as (a, b):
        await widen(a, b)
        rdma_faults.limit_locked_memory(0)
        before = frames_sent(a)
        await cross(a, b, noise(BULK))
        assert frames_sent(a) - before > 100


@pytest.mark.soft
async def test_by_default_a_buffer_is_copied_up_to_the_limit_and_read_beyond():
    async with (
        messages.listen("localhost", 0) as listener,
        messages.connect("localhost", listener.port) as a,
        listener.accept() as b,
    ):
        await cross(a, b, noise(COPY_LIMIT))
        await cross(a, b, noise(COPY_LIMIT + 1))
        assert b.stats().bytes_read == COPY_LIMIT + 1
        region = await a.device.alloc(REGION_COPY_LIMIT + 1, access=Access.REMOTE_READ)
        for part in region[1:], region:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(a.send, part)
                assert await b.recv() == bytes(len(part))
        assert b.stats().bytes_read == COPY_LIMIT + 1 + len(region)
