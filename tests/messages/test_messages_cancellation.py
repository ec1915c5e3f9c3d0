"""Every call, cancelled at each of its await points."""

import asyncio
import mmap
import random

import anyio
import pytest
import trio.testing
from by_hand import frame, raw_client
from cancelling import at_every_await
from helpers import ALL_ACCESS, turns, until
from inside import pins_on

from aiordma import ConnectionLostError, messages
from aiordma._pipe.wire import BEGIN, OFFER, PING, PONG, RELEASE, WHOLE, WINDOW, WITHDRAW

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("rdma_device")]

PIECE = 20_000
LARGE = random.Random(0).randbytes(3 * PIECE + 2)


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr("aiordma._core.pins.LARGEST_PIECE", PIECE)


@pytest.mark.parametrize(
    ("parts", "copy_limit"),
    [([b"small"], 100), ([b"head", LARGE, b"tail"], 100), ([LARGE] * 2, "1M")],
    ids=["small", "read", "copied past the window"],
)
async def test_a_send_goes_whole_or_not_at_all(pair, parts, copy_limit):
    got, returned = [], []

    async def receive(conn):
        got.extend([data async for data in conn])

    async def send():
        buffers = [bytearray(part) for part in parts]
        try:
            await a.send(buffers)
            returned.append(True)
        finally:
            assert pins_on(a.device) == 1  # the ring
            for buffer in buffers:
                buffer[:] = bytes(len(buffer))

    async with (
        pair(cancel_grace=60, copy_limit=copy_limit) as (a, b),
        anyio.create_task_group() as tasks,
    ):
        tasks.start_soon(receive, b)
        async for _ in at_every_await(send):
            await a.send(b"between")
        await a.aclose()
    assert set(got) == {b"".join(parts), b"between"}
    assert len(got) - got.count(b"between") >= len(returned)


@pytest.mark.parametrize("how", ["recv", "recv_into", "recv_into a region", "iterating"])
async def test_a_receive_loses_nothing(pair, how):
    got = []

    async def send_for_ever(conn, data):
        while True:
            await conn.send(data)
            sent.append(True)
            await until(lambda: len(got) == len(sent))

    async def receive():
        if "into" not in how:
            got.append(await (b.recv() if how == "recv" else anext(b)))
            return
        try:
            size = await b.recv_into(region if "region" in how else region.view)
            got.append(bytes(region.view[:size]))
        finally:
            region.view[:] = bytes(len(region))

    for data in b"small", LARGE:
        got, sent = [], []
        async with pair(cancel_grace=60) as (a, b), anyio.create_task_group() as tasks:
            region = await b.device.alloc(len(LARGE))
            tasks.start_soon(send_for_ever, a, data)
            async for nth in at_every_await(receive):
                if len(got) == nth:
                    got.append(await b.recv())
            await until(lambda: len(sent) == len(got))  # noqa: B023
            assert set(got) == {data}
            tasks.cancel_scope.cancel()


@pytest.mark.parametrize("into", [False, True], ids=["recv", "recv_into"])
@pytest.mark.parametrize("send_depth", [1, 128], ids=["one read posted", "two"])
@pytest.mark.soft
async def test_a_receive_that_is_always_cancelled_gets_on(pair, rdma_faults, into, send_depth):
    async with (
        pair(cancel_grace=60, send_depth=send_depth) as (a, b),
        anyio.create_task_group() as sending,
    ):
        sending.start_soon(a.send, LARGE)
        await b.next_size()
        buffer = bytearray(len(LARGE))
        message = b._pipe._protocol.inbox[0]
        while message.taken < len(LARGE) - 1:
            await until(lambda: b._pipe._protocol._offers_in and b._pipe._link.has_sent_all())
            reads = b.stats().reads
            async with anyio.create_task_group() as receiving:
                with rdma_faults.holding(b):
                    receiving.start_soon(lambda: b.recv_into(buffer) if into else b.recv())
                    await until(lambda: b.stats().reads > reads)  # noqa: B023
                    receiving.cancel_scope.cancel()
                    await turns(3)
        assert await b.recv() == LARGE
        assert b.stats().bytes_read == len(LARGE) + 1


async def test_a_withdrawn_message_is_never_seen(pair):
    async with pair(cancel_grace=60) as (a, b):
        for _ in range(WINDOW):  # its credits come back too
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(a.send, LARGE)
                assert await b.next_size() == len(LARGE)
                tasks.cancel_scope.cancel()
        await a.send(b"next")
        assert await b.recv() == b"next"


async def test_a_send_that_waits_for_credit_cancels_at_once(pair):
    async with pair() as (a, b):
        for _ in range(WINDOW):
            await a.send(b"filler")
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(a.send, b"cancelled")
            await until(lambda: a.stats().credit_waits)
            tasks.cancel_scope.cancel()
        await a.aclose()
        assert [data async for data in b] == [b"filler"] * WINDOW


async def test_memory_is_taken_back_from_a_peer_that_does_not_answer():
    async with (
        messages.listen("127.0.0.1", 0, cancel_grace=0.01) as listener,
        raw_client(listener) as qp,
        listener.accept() as conn,
    ):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(conn.send, bytearray(LARGE))
            await qp.recv()
            tasks.cancel_scope.cancel()
        assert pins_on(conn.device) <= 1  # the QP's own buffers may have gone too
        assert conn.stats().pinned_bytes == 192 << 10
        with pytest.raises(ConnectionLostError, match="cancel_grace"):
            await conn.recv()


async def test_bytes_need_not_be_taken_back():
    async with (
        messages.listen("127.0.0.1", 0, cancel_grace=0) as listener,
        raw_client(listener) as qp,
        listener.accept() as conn,
        anyio.create_task_group() as later,
    ):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(conn.send, LARGE)
            assert [(await qp.recv())[0] for _ in range(4)] == [BEGIN, OFFER, OFFER, OFFER]
            tasks.cancel_scope.cancel()
        later.start_soon(conn.send, b"next")
        assert await qp.recv() == frame(WITHDRAW)
        await qp.send(frame(RELEASE))
        await qp.send(frame(RELEASE))
        await qp.send(frame(PING))
        assert await qp.recv() == frame(PONG)  # the next message waits for the last offer
        await qp.send(frame(RELEASE))
        assert await qp.recv() == frame(WHOLE, b"next")
        assert pins_on(conn.device) == 1


@pytest.mark.parametrize("ending", ["cancelled", "lost", "too large"])
async def test_a_failed_send_leaves_its_buffer_free_to_close(pair, ending):
    async def send():
        with mmap.mmap(-1, 2 * len(LARGE) if ending == "too large" else len(LARGE)) as buffer:
            await a.send([b"head", buffer])

    async def send_and_fail():
        with pytest.raises((ConnectionLostError, ValueError)):
            await send()

    async with pair(max_size=len(LARGE) + 4, cancel_grace=60) as (a, b):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(send_and_fail)
            if ending != "too large":
                await b.next_size()
                (tasks.cancel_scope.cancel if ending == "cancelled" else b.abort)()
        assert a.connected == (ending != "lost")


async def test_the_other_calls(pair):
    async with pair(cancel_grace=60) as (a, b):
        remote = (await b.device.alloc(8, access=ALL_ACCESS)).remote
        await b.send(b"kept")
        for call in (
            a.next_size,
            lambda: a.read(bytearray(8), remote),
            lambda: a.write(bytearray(8), remote),
            lambda: a.read_many([(bytearray(8), remote)]),
            lambda: a.write_many([(bytearray(8), remote)]),
        ):
            async for _ in at_every_await(call):
                assert pins_on(a.device) == 1
        assert await a.recv() == b"kept"


async def test_opening_and_closing_leave_nothing(rdma_device):
    resources = rdma_device._runtime.resources
    before = set(resources)

    async def whole_life():
        async with (
            messages.listen("127.0.0.1", 0, secret="key") as listener,
            messages.connect(listener.host, listener.port, secret="key") as a,
            listener.accept() as b,
        ):
            await a.send(b"hello")
            await b.recv()

    async for _ in at_every_await(whole_life):
        assert set(resources) == before


@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_every_call_is_a_checkpoint_on_trio(pair, anyio_backend):
    async with pair() as (a, b):
        for _ in range(2):
            with trio.testing.assert_checkpoints():
                await a.send(b"x")
        await until(lambda: len(b._pipe._protocol.inbox) == 2)
        for call in b.next_size, b.recv, lambda: b.recv_into(bytearray(1)), b.aclose, b.aclose:
            with trio.testing.assert_checkpoints():
                await call()


@pytest.mark.asyncio_only
async def test_asyncios_own_cancellation_twice_over(pair):
    async with pair(cancel_grace=60) as (a, b):
        task = asyncio.create_task(a.send(bytearray(LARGE)))
        await b.next_size()
        while task.cancel():
            await asyncio.sleep(0)
        assert task.cancelled()
        assert pins_on(a.device) == 1
        await a.send(b"next")
        assert await b.recv() == b"next"
