"""Leases: however the block ends, the peer's NIC has finished and the connection goes on."""

import gc
import pickle
import signal
import weakref
from contextlib import aclosing, suppress

import anyio
import numpy as np
import pytest
from by_hand import raw_client
from cancelling import at_every_await
from helpers import ALL_ACCESS, PYTHON, child, read_line, turns, until
from hypothesis import given, settings
from hypothesis import strategies as st
from inside import pins_on

import aiordma
from aiordma import (
    ClosedError,
    ConnectionLostError,
    LeaseEndedError,
    Pages,
    RdmaError,
    RemoteRegion,
    UnsupportedError,
    messages,
    rpc,
    tensors,
)
from aiordma._pipe import leases, lending
from aiordma.testing import Faults

pytestmark = pytest.mark.anyio


async def still_works(a, b):
    await b.send(b"ping")
    assert await a.recv() == b"ping"


def small_writes(region, remote, count):
    """Far more requests than a send queue holds."""
    offsets = [8 * (n % (len(remote) // 8)) for n in range(count)]
    return Pages(region, remote, local_offsets=offsets, remote_offsets=offsets, nbytes=8)


async def test_a_handler_that_outlives_its_call_cannot_write_into_reused_memory(serve):
    started, reused, outcomes = anyio.Event(), anyio.Event(), []

    async def fill(remote: RemoteRegion):
        started.set()
        try:
            await anyio.sleep_forever()
        finally:
            with anyio.CancelScope(shield=True):
                await reused.wait()
                try:
                    await rpc.current_connection().write(b"too late", remote)
                except LeaseEndedError as error:
                    outcomes.append(error)

    async def other():
        await reused.wait()
        return "went on"

    async def call_other():
        outcomes.append(await client.call("other"))

    async def cancel_once_started(scope):
        await started.wait()
        scope.cancel()

    async with (
        serve(fill, other) as client,
        client.device.alloc(8, access=ALL_ACCESS) as region,
        anyio.create_task_group() as tasks,
    ):
        tasks.start_soon(call_other)
        with anyio.CancelScope() as scope:
            tasks.start_soon(cancel_once_started, scope)
            async with client.lend(region) as lease:
                await client.call("fill", lease.remote)
        region.view[:] = b"new data"
        reused.set()
        await until(lambda: len(outcomes) == 2)
        assert "went on" in outcomes
        assert await client.call("other") == "went on"
        assert region.view == b"new data"


async def test_every_operation_works_during_a_lease_and_is_refused_after_it(pair):
    source = np.arange(8, dtype=np.uint64).reshape(4, 2)
    target = np.zeros_like(source)
    async with (
        pair() as (a, b),
        a.device.register(target, access=ALL_ACCESS) as region,
        tensors.register(a.device, [target], access=ALL_ACCESS) as lent_set,
        b.device.register(source) as local,
        tensors.register(b.device, [source]) as local_set,
    ):
        pins = pins_on(a.device)
        async with a.lend(region[16:]) as lease, a.lend(lent_set.pages([0, 3])) as set_lease:
            assert (pins_on(a.device), a._pipe._protocol.frames_sent) == (pins, 0)
            remote = pickle.loads(pickle.dumps(lease.remote))[16:32]
            theirs = tensors.RemoteTensorSet.from_bytes(set_lease.remote.to_bytes()).pages([0])
            pages = Pages(local, remote, local_offsets=[16], remote_offsets=[0], nbytes=16)
            operations = [
                lambda: b.write(source[1], remote),
                lambda: b.read(bytearray(16), remote),
                lambda: b.write_many([(local[:8], region.remote[24:32]), (local[16:32], remote)]),
                lambda: b.read_many([(local[16:32], remote)]),
                lambda: b.write_many(pages),
                lambda: b.read_many(pages),
                lambda: local_set.pages([3]).push(b, theirs),
                lambda: local_set.pages([3]).pull(b, theirs),
            ]
            for operation in operations:
                await operation()
        assert target.tolist() == [[6, 7], [0, 0], [2, 3], [0, 0]]
        before = b.stats()
        for operation in operations:
            with pytest.raises(LeaseEndedError, match="ended the lease"):
                await operation()
        assert b.stats() == before
        await still_works(a, b)
        with pytest.raises(ClosedError):
            _ = lease.remote


@pytest.mark.parametrize("kind", ["pages", "tensors", "unpinned", "reads"])
async def test_a_recall_cuts_a_transfer_in_flight_and_nothing_lands_afterwards(pair, kind):
    async def transfer(remote):
        with suppress(LeaseEndedError):
            while True:
                await operation(remote)

    ones, memory = np.ones((512, 2), np.uint64), np.zeros((512, 2), np.uint64)
    order = np.arange(4000) * 7 % 512
    async with (
        pair(send_depth=16) as (a, b),
        tensors.register(a.device, [memory], access=ALL_ACCESS) as lent_set,
        a.device.register(memory, access=ALL_ACCESS) as region,
        tensors.register(b.device, [ones]) as local_set,
        b.device.register(ones) as local,
    ):
        operation = {
            "pages": lambda to: b.write_many(small_writes(local, to, 4000)),
            "tensors": lambda to: local_set.pages(order).push(b, to.pages(order)),
            "unpinned": lambda to: b.write_many([(b"ones", to[:4])] * 4000),
            "reads": lambda to: b.read_many(small_writes(local, to, 4000)),
        }[kind]
        memory[:] = kind == "reads"
        async with anyio.create_task_group() as tasks:
            async with a.lend(lent_set if kind == "tensors" else region) as lease:
                tasks.start_soon(transfer, lease.remote)
                await until(lambda: b.stats().slot_waits or b.stats().writes or memory.any())
            memory[:] = 0
        await still_works(a, b)
        assert not memory.any()
        assert ones.all()


@pytest.mark.soft
async def test_the_answer_waits_for_what_is_posted_and_the_rest_is_never_posted(pair):
    async def write(outcomes, what):
        try:
            outcomes.append(await what())
        except LeaseEndedError:
            outcomes.append("cut")

    async with (
        pair(send_depth=8) as (a, b),
        a.device.alloc(800, access=ALL_ACCESS) as region,
        a.device.alloc(8, access=ALL_ACCESS) as unlent,
        b.device.register(bytearray(b"x" * 800)) as local,
        anyio.create_task_group() as tasks,
    ):
        lease, faults, outcomes = await a.lend(region), Faults(b.device), []
        remote = lease.remote
        await until(b._pipe._link.has_sent_all)
        faults.hold(b)
        for what in [
            lambda: b.write_many(small_writes(local, remote, 100)),
            lambda: b.write(b"y", remote[-1:]),
            lambda: b.write(b"z", unlent.remote[:1]),
        ]:
            waits = b.stats().slot_waits
            tasks.start_soon(write, outcomes, what)
            await until(lambda waits=waits: b.stats().slot_waits > waits)
        await until(lambda: faults.held(b) == 2)  # of 8 writes, in chains of 4
        tasks.start_soon(lease.aclose)
        await until(lambda: faults.held(b) == 3)
        faults.release(b, 3)  # so 8 more are posted, and then the RECALL is handled
        await until(lambda: outcomes and faults.held(b) == 2)
        assert (outcomes, b._pipe._protocol.frames_sent, lease.closed) == (["cut"], 0, False)
        faults.release(b)
        await until(lambda: lease.closed and len(outcomes) == 3)
        assert (outcomes.count("cut"), unlent.view[:1]) == (2, b"z")
        assert region.view == b"x" * 128 + bytes(672)


async def test_a_recall_that_overtakes_the_address_still_ends_the_lease(pair):
    async with pair() as (a, b), a.device.alloc(1, access=ALL_ACCESS) as region:
        async with a.lend(region) as lease:
            await a.send(lease.remote.to_bytes())
        with pytest.raises(LeaseEndedError):
            await b.write(b"x", RemoteRegion.from_bytes(await b.recv()))


@pytest.mark.soft
@pytest.mark.one_loop
async def test_an_ended_lease_never_revives_and_an_open_one_outlasts_any_others(pair):
    async with pair() as (a, b), a.device.alloc(1, access=ALL_ACCESS) as region:
        ended = []
        async with a.lend(region) as lasting:
            for _ in range(3):
                many = [await a.lend(region) for _ in range(400)]  # more than one RECALL holds
                remotes = [lease.remote for lease in many]
                for remote in ended:
                    with pytest.raises(LeaseEndedError):
                        await b.write(b"x", remote)
                await b.write_many([(b"x", remote) for remote in [*remotes, lasting.remote]])
                sent = a._pipe._protocol.frames_sent
                async with anyio.create_task_group() as tasks:
                    for lease in many:
                        tasks.start_soon(lease.aclose)
                assert a._pipe._protocol.frames_sent - sent < 10
                ended += remotes


async def test_a_lease_is_good_only_on_its_own_connection_and_for_the_peer(pair, rdma_device):
    async with (
        pair(device=rdma_device) as (a, b),
        pair(device=rdma_device) as (_, stranger),
        aiordma.testing.connected_pair(device=rdma_device) as (qp, _),
        rdma_device.alloc(8, access=ALL_ACCESS) as region,
        a.lend(region) as lease,
    ):
        for user in stranger, qp, a:
            with pytest.raises(ValueError, match="lent on another connection"):
                await user.write(bytes(8), lease.remote)
        with pytest.raises(ValueError, match="lent on another connection"):
            await qp.fetch_add(lease.remote, 1)
        await b.write(bytes(8), lease.remote)


async def test_a_server_lends_to_its_client_from_a_stream_that_is_then_closed(serve):
    over = anyio.Event()

    async def offer():
        connection = rpc.current_connection()
        try:
            async with (
                connection.device.alloc(4, access=ALL_ACCESS) as region,
                connection.lend(region) as lease,
            ):
                while True:
                    yield lease.remote
        finally:
            over.set()

    async with serve(offer) as client:
        async with client.stream("offer") as items:
            await client.write(b"data", remote := await anext(items))
        await over.wait()
        with pytest.raises(LeaseEndedError):
            await client.write(b"late", remote)
        assert client.connected


async def test_closing_an_async_generator_waits_and_closing_a_coroutine_aborts(pair):
    async def generator():
        async with a.lend(region):
            yield

    class Suspend:
        def __await__(self):
            yield

    async def coroutine(lease):
        async with lease:
            await Suspend()

    async with pair() as (a, b), a.device.alloc(1, access=ALL_ACCESS) as region:
        async with aclosing(generator()) as steps:
            await anext(steps)
        await still_works(a, b)
        abandoned = coroutine(await a.lend(region))
        abandoned.send(None)
        abandoned.close()
        assert not a.connected
        with pytest.raises(ConnectionLostError, match="without waiting"):
            await a.lend(region)


@pytest.mark.soft
async def test_cancelling_at_every_await_keeps_the_promise_and_the_connection(serve):
    writers = set()

    async def scribble(remote: RemoteRegion):
        writers.add(remote)
        with anyio.CancelScope(shield=True), suppress(LeaseEndedError):
            await client_has_data(remote)

    async def client_has_data(remote):
        try:
            for _ in range(5):
                await rpc.current_connection().write_many([(b"x", remote)] * 20)
        finally:
            writers.remove(remote)

    async def borrow():
        async with client.lend(region) as lease:
            await client.call("scribble", lease.remote)

    async def ping():
        pass

    async with serve(scribble, ping) as client, client.device.alloc(1, access=ALL_ACCESS) as region:
        async for nth in at_every_await(borrow):
            region.view[0] = 0
            await client.call("ping")
            await until(lambda: not writers)
            await client.call("ping")
            assert region.view[0] == 0, nth
            assert not client._pipe.lending.lender._open
        assert nth >= 2


@pytest.mark.soft
@pytest.mark.one_loop
@settings(max_examples=20, deadline=None, database=None)
@given(
    st.integers(0, 1000),
    st.lists(st.tuples(st.integers(0, 12), st.integers(1, 40), st.booleans()), max_size=6),
)
async def test_no_write_lands_after_its_lease_whatever_the_timing(seed, scripts):
    async def write(remote, count, scope):
        with scope, suppress(LeaseEndedError):
            while True:
                await b.write_many([(b"x", remote)] * count)

    async def lend(place, delay, count, cancels_writer):
        scope = anyio.CancelScope()
        async with a.lend(region[place : place + 1]) as lease:
            tasks.start_soon(write, lease.remote, count, scope)
            await turns(delay)
            if cancels_writer:  # its copied writes go on without it
                scope.cancel()
        region.view[place] = 0

    async with (
        messages.listen("127.0.0.1", 0, send_depth=8, rnr_retries=0) as listener,
        messages.connect(listener.host, listener.port, rnr_retries=0) as a,
        listener.accept() as b,
        a.device.alloc(8, access=ALL_ACCESS) as region,
    ):
        Faults(a.device).vary_timing(seed)
        async with anyio.create_task_group() as tasks:
            for place, script in enumerate(scripts):
                tasks.start_soon(lend, place, *script)
        await still_works(a, b)
        assert region.view == bytes(8)


WRITER = """
import asyncio, sys
from aiordma import RdmaError, RemoteRegion, messages

async def main():
    conn = await messages.connect("127.0.0.1", int(sys.argv[1]))
    remote = RemoteRegion.from_bytes(await conn.recv())
    await conn.write(b"x", remote)
    print("writing", flush=True)
    try:
        while True:
            await conn.write_many([(b"x", remote)] * 50)
    except RdmaError:
        print("refused", flush=True)
    conn.abort()

asyncio.run(main())
"""


@pytest.mark.one_loop
@pytest.mark.parametrize("fate", [signal.SIGSTOP, signal.SIGKILL], ids=["stopped", "dead"])
async def test_a_peer_that_cannot_answer_loses_its_connection(rdma_device, fate):
    async with (
        messages.listen("127.0.0.1", 0) as listener,
        child(*PYTHON, "-c", WRITER, listener.port) as peer,
        listener.accept() as conn,
        conn.device.alloc(1, access=ALL_ACCESS) as region,
    ):
        async with conn.lend(region, grace=0.05 if fate == signal.SIGSTOP else None) as lease:
            await conn.send(lease.remote.to_bytes())
            assert await read_line(peer) == "writing"
            peer.send_signal(fate)
            await until(lambda: state_of(peer.pid) in "TZ")
        region.view[0] = 0
        with pytest.raises(
            ConnectionLostError, match="grace=0.05" if fate == signal.SIGSTOP else "lost"
        ):
            await conn.recv()
        if fate == signal.SIGSTOP:
            peer.send_signal(signal.SIGCONT)
            assert await read_line(peer) == "refused"
        await peer.wait()
        assert region.view[0] == 0


def state_of(pid):
    try:
        with open(f"/proc/{pid}/stat") as stat:
            return stat.read().rpartition(") ")[2][0]
    except (FileNotFoundError, ProcessLookupError):
        return "Z"


@pytest.mark.soft
async def test_by_default_it_waits_for_the_keepalive_even_when_cancelled(pair):
    async with pair(keepalive=0.3) as (a, b), a.device.alloc(1, access=ALL_ACCESS) as region:
        with anyio.CancelScope() as scope:
            async with a.lend(region):
                Faults(b.device).hold(b)
                scope.cancel()
                await anyio.sleep_forever()
        assert scope.cancelled_caught
        assert not a.connected
        b.abort()


async def test_a_released_peer_has_no_leases_and_its_connection_goes_on(rdma_device):
    async with (
        messages.listen("127.0.0.1", 0) as listener,
        raw_client(listener) as released,
        listener.accept() as conn,
        conn.device.alloc(1, access=ALL_ACCESS) as region,
    ):
        with pytest.raises(UnsupportedError, match="too old for leases"):
            await conn.lend(region)
        await conn.send(b"next")
        assert await released.recv() == b"\x01\x00next"


@pytest.mark.one_loop
async def test_closing_the_connection_or_the_region_first_ends_the_lease(pair, monkeypatch):
    monkeypatch.setattr("aiordma._core.region.CLOSE_SECONDS", 1000)
    async with pair() as (a, _), a.device.alloc(1, access=ALL_ACCESS) as region, a.lend(region):
        await a.aclose()
        with pytest.raises(ClosedError):
            await a.recv()
    async with pair() as (a, _), a.device.alloc(1, access=ALL_ACCESS) as region, a.lend(region):
        region.abort()
        with pytest.raises(ConnectionLostError, match="closed while it was lent"):
            await a.recv()


@pytest.mark.soft
async def test_what_cannot_be_lent(pair, rdma_device, monkeypatch):
    monkeypatch.setattr(leases, "MAX_LEASES", 2)
    monkeypatch.setattr(lending, "MAX_LEASES", 2)
    async with pair() as (a, b), a.device.alloc(1) as region, rdma_device.alloc(1) as elsewhere:
        with pytest.raises(TypeError, match="Register the memory first"):
            await a.lend(bytearray(1))
        with pytest.raises(ValueError, match="another Device"):
            await a.lend(elsewhere)
        with pytest.raises(ValueError, match="grace"):
            await a.lend(region, grace=-1)
        async with a.lend(region), a.lend(region):
            with pytest.raises(RdmaError, match="2 leases are open"):
                await a.lend(region)
        await region.aclose()
        with pytest.raises(ClosedError):
            await a.lend(region)
        await still_works(a, b)


@pytest.mark.soft
async def test_a_lease_that_has_ended_is_freed_without_a_collection(pair):
    async with pair() as (a, _), a.device.alloc(1, access=ALL_ACCESS) as region:
        gc.disable()
        try:
            async with a.lend(region, grace=60) as lease:
                alive = weakref.ref(lease)
            del lease
            await turns(2)
            assert alive() is None
        finally:
            gc.enable()


@pytest.mark.soft
async def test_a_client_that_reconnects_lends_on_its_next_connection(rdma_device):
    async def fill(remote: RemoteRegion):
        await rpc.current_connection().write(b"x", remote)

    server = rpc.Server()
    server.method(fill)
    async with (
        server.listen("127.0.0.1", 0) as listener,
        rpc.connect(listener.host, listener.port, reconnect=True) as client,
        client.device.alloc(1, access=ALL_ACCESS) as region,
    ):
        async with client.lend(region) as old:
            stale = old.remote
            listener.connections[0].abort()
        async with client.lend(region) as lease:
            with pytest.raises(rpc.RemoteError, match="lent on another connection"):
                await client.call("fill", stale)
            assert region.view == b"\0"
            await client.call("fill", lease.remote)
        assert region.view == b"x"
