"""A listener on a shared Device, whose connections share their buffers."""

import os
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import anyio
import pytest
from by_hand import frame, raw_client
from helpers import capabilities, footprint, until
from inside import nic_of

import aiordma
from aiordma import ConnectionLostError, RdmaError, messages, rpc
from aiordma._core import qp_pool
from aiordma._engine import qp_of
from aiordma._pipe import wire
from aiordma.testing import Faults

pytestmark = [pytest.mark.anyio, pytest.mark.one_loop]
has_groups = pytest.mark.needs("shared_receive_queues", "rnr_retries")


def srq_of(conn):
    return qp_of(conn._pipe._link).srq


@pytest.fixture
def pool_all(monkeypatch):
    monkeypatch.setattr(qp_pool, "UNPOOLED", 0)


@asynccontextmanager
async def serving(**options):
    """Gives the listener and `pair()`. A client's frame that finds no receive posted is fatal."""
    async with (
        aiordma.open_device() as device,
        messages.listen("localhost", 0, device=device, **options) as listener,
        AsyncExitStack() as stack,
    ):

        async def pair(**options):
            client = messages.connect("localhost", listener.port, rnr_retries=0, **options)
            client = await stack.enter_async_context(client)
            return client, await stack.enter_async_context(listener.accept())

        yield listener, pair


async def exchange(client, server, sizes=(0, 100, 2047, 20_000, 300_000)):
    async def echo():
        for _ in sizes:
            await server.send(await server.recv())

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(echo)
        for size in sizes:
            await client.send(data := os.urandom(size))
            assert await client.recv() == data


async def test_connections_beyond_the_first_few_pin_little():
    can = capabilities()
    async with serving() as (_, pair):
        pairs = [await pair() for _ in range(qp_pool.UNPOOLED + 2)]
        *_, (_, own), (_, first), (client, last) = pairs
        assert srq_of(own) is None
        assert srq_of(first) is srq_of(last)
        if can.shared_receive_queues and can.rnr_retries:
            assert last.stats().pinned_bytes <= max(8 << 10, os.sysconf("SC_PAGESIZE"))
        else:
            assert srq_of(last) is None
            assert last.stats().pinned_bytes < own.stats().pinned_bytes
        await exchange(client, last)


@pytest.mark.usefixtures("pool_all")
async def test_clients_that_are_not_read_or_do_not_read_delay_no_other():
    async with serving() as (_, pair):
        stalled = [await pair() for _ in range(4)]  # their windows add up to more than an SRQ
        for client, server in stalled:
            for number in range(wire.WINDOW):
                await client.send(b"%d" % number)
                await server.send(bytes(1000))
            await until(lambda: len(server._pipe._protocol.inbox) == wire.WINDOW)  # noqa: B023
        await exchange(*await pair())
        for _, server in stalled:
            for number in range(wire.WINDOW):
                assert await server.recv() == b"%d" % number


@pytest.mark.usefixtures("pool_all")
async def test_clients_that_flood_or_die_lose_only_their_own_connections():
    async with serving() as (listener, pair):
        bystander = await pair()
        async with raw_client(listener, send_depth=512) as qp, listener.accept() as conn:
            with suppress(RdmaError):
                for _ in range(500):
                    qp.post_send(frame(wire.WHOLE, b"x"))
            await until(lambda: conn._pipe.error)
            qp.abort()
        client, server = await pair()
        for _ in range(20):
            await client.send(bytes(2000))
        client.abort()
        server.abort()
        await exchange(*bystander)


@pytest.mark.soft
@has_groups
@pytest.mark.usefixtures("pool_all")
async def test_a_flood_of_frames_that_need_no_credit_is_cut_off():
    async with (
        serving() as (listener, pair),
        raw_client(listener) as qp,
        listener.accept() as conn,
    ):
        bystander = await pair()
        with Faults(conn.device).holding(conn):  # as if they came faster than we poll
            for _ in range(wire.WINDOW + wire.RESERVED_SLOTS + 1):
                await qp.send(frame(wire.CREDIT))
            await exchange(*bystander)
        with pytest.raises(ConnectionLostError, match="not read"):
            await conn.recv()


@has_groups
@pytest.mark.usefixtures("pool_all")
async def test_groups_are_added_as_needed_and_go_with_their_last_connection(monkeypatch):
    monkeypatch.setattr(qp_pool, "LARGEST_GROUP", 2)
    async with serving() as (listener, pair):
        for end in await pair():
            await end.aclose()
        before = footprint()
        pairs = [await pair() for _ in range(3)]
        srqs = [srq_of(server) for _, server in pairs]
        assert srqs[0] is srqs[1] is not srqs[2]
        for end in pairs.pop(0):
            await end.aclose()
        pairs.append(await pair())
        assert srq_of(pairs[-1][1]) is srqs[0]
        for client, server in pairs:
            client.abort()
            server.abort()
        assert footprint() == before
        survivor = await pair()
        await listener.aclose()
        await exchange(*survivor)


@pytest.mark.soft
@has_groups
@pytest.mark.usefixtures("pool_all")
async def test_a_failed_group_is_replaced():
    async with serving() as (_, pair):
        _, server = await pair()
        Faults(server.device).overrun(server)
        with pytest.raises(RdmaError):
            await server.recv()
        await exchange(*await pair())


@pytest.mark.soft
@has_groups
async def test_a_low_locked_memory_limit_serves_many():
    """With their own rings, fewer than 40 would fit."""
    server = rpc.Server()

    @server.method
    async def echo(data: bytes) -> bytes:
        return data

    theirs = "soft:bnxt" if os.environ["AIORDMA_DEVICE"] != "soft:bnxt" else "soft"
    async with aiordma.open_device() as device, aiordma.open_device(theirs) as other:
        Faults(device).limit_locked_memory("8M")
        async with server.listen("localhost", 0, device=device) as listener:
            clients = [
                await rpc.connect("localhost", listener.port, device=other) for _ in range(100)
            ]
            for size in 10, 5000, 100_000, 1 << 20:
                assert await clients[-1].call("echo", bytes(size)) == bytes(size)


@pytest.mark.usefixtures("pool_all")
async def test_a_cq_that_was_sized_for_rings_still_serves():
    async with (
        aiordma.open_device() as device,
        device.create_cq(size=128 + wire.WINDOW + wire.RESERVED_SLOTS) as cq,
        messages.listen("localhost", 0, cq=cq) as listener,
        messages.connect("localhost", listener.port) as client,
        listener.accept() as server,
    ):
        assert qp_of(server._pipe._link).cq is cq
        await exchange(client, server, sizes=[10])


@has_groups
@pytest.mark.usefixtures("pool_all")
async def test_frames_are_wide_from_the_start_unless_memory_is_short():
    async with serving() as (_, pair):
        client, server = await pair()
        size = srq_of(server).recv_size
        assert client._pipe._protocol.theirs.slot_bytes == size
        limit = nic_of(server.device).locked_memory_limit()
        if limit is None:
            assert size > 16 << 10
        elif limit <= 8 << 20:
            assert size == wire.SLOT_BYTES
        await exchange(client, server, sizes=[16 << 10, 200_000, 200_000])
