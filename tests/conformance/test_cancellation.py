"""The promises about cancellation, with the loops' own tools and with anyio's."""

import asyncio
import itertools
import sys
import threading

import anyio
import pytest
import trio.testing
from cancelling import at_every_await
from helpers import ALL_ACCESS, footprint, turns
from inside import link_of

import aiordma
from aiordma._core import state_of
from aiordma.testing import connected_pair

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("rdma_device")]


def operations(a, local, remote):
    pairs = [(local[i : i + 8], remote[i : i + 8]) for i in range(0, 8 * 200, 8)]
    atomics = {
        "fetch_add": lambda: a.fetch_add(remote[:8], 1),
        "compare_swap": lambda: a.compare_swap(remote[:8], 0, 1),
    }
    return {
        "send": lambda: a.send(b"copied"),
        "send a region": lambda: a.send(local[:6]),
        "write": lambda: a.write(local, remote),
        "write a buffer": lambda: a.write(bytearray(len(remote)), remote),
        "read": lambda: a.read(local, remote),
        "read into a buffer": lambda: a.read(bytearray(len(remote)), remote),
        "write_many": lambda: a.write_many(pairs),
        "read_many": lambda: a.read_many(pairs),
        **(atomics if a.device.capabilities.atomics else {}),
    }


async def test_every_operation_at_every_await(rdma_device):
    async with (
        connected_pair(device=rdma_device, cancel_grace=60, recv_depth=256) as (a, b),
        rdma_device.alloc(20_000) as local,
        rdma_device.alloc(20_000, access=ALL_ACCESS) as target,
    ):
        resources = len(a._runtime.resources)
        for name, call in operations(a, local, target.remote).items():
            async for _ in at_every_await(call):
                assert local._uses == 0, name
                assert len(a._runtime.resources) == resources, name
            with anyio.move_on_after(0):
                await call()
            async with anyio.create_task_group() as tasks:
                for _ in range(3):
                    tasks.start_soon(call)
                await turns(1)
                tasks.cancel_scope.cancel()
            assert local._uses == 0, name
        await a.send(b"end")
        while (message := await b.recv()) != b"end":
            assert len(message) == 6  # whole or not at all


@pytest.mark.parametrize(
    "what", ["device", "region", "large region", "cq", "qp", "listener", "connection", "pair"]
)
async def test_every_async_with_at_every_await(rdma_device, what):
    async with aiordma.listen("localhost", 0) as listener:
        factory = {
            "device": aiordma.open_device,
            "region": lambda: rdma_device.alloc(64),
            "large region": lambda: rdma_device.alloc("4MiB"),
            "cq": rdma_device.create_cq,
            "qp": rdma_device.create_qp,
            "listener": lambda: aiordma.listen("localhost", 0),
            "connection": lambda: aiordma.connect(listener.host, listener.port),
            "pair": connected_pair,
        }[what]

        async def use():
            async with factory() as resource:
                if what == "connection":
                    resource.post_send(b"in flight")
                await anyio.lowlevel.checkpoint()

        await use()
    before = footprint(), set(rdma_device._runtime.resources)
    async with aiordma.listen("localhost", 0) as listener:
        assert len([nth async for nth in at_every_await(use)]) > 1
    assert (footprint(), set(rdma_device._runtime.resources)) == before


@pytest.mark.parametrize("method", ["recv", "recv_message"])
async def test_a_cancelled_receive_loses_nothing(qp_pair, method):
    a, b = qp_pair
    taken = []

    async def take():
        message = await getattr(b, method)()
        taken.append(getattr(message, "data", message))

    sent = [number.to_bytes(2) for number in range(120)]
    for number, message in enumerate(sent):
        a.post_send(message)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(take)
            await turns(number % 5)
            tasks.cancel_scope.cancel()
        while number - len(taken) > 24:  # on iWARP, a full ring would end the connection
            await take()
    while len(taken) < len(sent):
        await take()
    assert taken == sent


async def test_a_cancelled_accept_loses_nothing():
    accepted = []

    async def accept():
        accepted.append(await listener.accept())

    async with (
        aiordma.listen("localhost", 0) as listener,
        aiordma.connect("localhost", listener.port) as client,
    ):
        for count in itertools.count():
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(accept)
                await turns(count)
                tasks.cancel_scope.cancel()
            if accepted:
                break
        async with accepted.pop() as server:
            assert server.peer.port == client.local.port


async def test_cancelling_a_handle_ends_only_the_wait():
    async with connected_pair(recv_size=None) as (a, b):
        buffer = bytearray(4)
        pending = b.post_recv(buffer)
        with anyio.move_on_after(0.01) as scope:
            await pending
        assert scope.cancelled_caught
        await a.send(b"late")
        assert ((await pending).nbytes, buffer) == (4, b"late")


@pytest.mark.needs("rnr_retries")
async def test_copied_work_cancels_at_once_and_zero_copy_work_costs_the_qp():
    async with connected_pair(recv_size=None, cancel_grace=0.05) as (a, _):  # no send can finish
        small = bytearray(b"copied")
        for data in (small, bytes(100_000)):
            with anyio.move_on_after(0.01):
                await a.send(data)
            assert link_of(a).error is None
        small.clear()
        large = bytearray(100_000)
        with anyio.move_on_after(0.01) as scope:
            await a.send(large)
        assert scope.cancelled_caught
        large.clear()  # BufferError, had we not let go
        with pytest.raises(aiordma.ConnectionLostError, match="cancel_grace"):
            await a.send(b"")


async def test_results_that_are_ready_do_not_starve_the_loop():
    async with connected_pair(recv_depth=256) as (a, b), anyio.create_task_group() as tasks:
        for _ in range(200):
            await a.send(b"")
        others_ran = anyio.Event()

        async def other():
            others_ran.set()

        tasks.start_soon(other)
        # Each of the reactor's callbacks gives up to 65 results. Besides the present one, two may
        # come before `other`: one that was scheduled already, and the channel's reader.
        for _ in range(3 * 65 + 1):
            await b.recv()
        assert others_ran.is_set()


@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_on_trio_every_call_is_a_checkpoint(qp_pair, rdma_device):
    a, b = qp_pair
    async with rdma_device.alloc(2000, access=ALL_ACCESS) as region:
        done = a.post_send(b"ready")
        await done

        async def await_handle():
            await done

        calls = [*operations(a, region, region.remote).values(), lambda: a.write_many([])]
        for call in [*calls, b.recv, b.recv_message, await_handle]:
            before = a.stats()
            with trio.CancelScope() as scope:
                scope.cancel()
                await call()
            assert scope.cancelled_caught
            assert a.stats() == before
            with trio.testing.assert_checkpoints():
                await call()
        for open_resource in (aiordma.open_device, rdma_device.create_cq, rdma_device.create_qp):
            with trio.testing.assert_checkpoints():
                resource = await open_resource()
            for _ in range(2):
                with trio.testing.assert_checkpoints():
                    await resource.aclose()


@pytest.mark.soft
@pytest.mark.asyncio_only
async def test_a_waiter_woken_and_then_cancelled_passes_it_on(qp_pair, rdma_faults):
    a, b = qp_pair
    first, second = asyncio.create_task(b.recv()), asyncio.create_task(b.recv())
    with rdma_faults.holding(b):
        await a.send(b"for whoever")
    state_of(b.cq).drain()  # dispatch inline, so that `first` is woken but has not run
    assert first.cancel()
    assert await second == b"for whoever"
    assert first.cancelled()


@pytest.mark.asyncio_only
async def test_calls_are_coroutines_to_asyncio(qp_pair):
    a, b = qp_pair
    async with asyncio.TaskGroup() as tasks:
        receiving = tasks.create_task(b.recv())
        opening = tasks.create_task(aiordma.open_device())
        await asyncio.wait_for(a.send(b"task"), 60)
    await opening.result().aclose()
    assert receiving.result() == b"task"
    assert (await asyncio.wait_for(a.post_send(b"handle"), 60)).nbytes == 6
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(a.recv(), 0.01)
    waiting = asyncio.create_task(a.recv())
    await turns(1)
    assert "wait_for" in repr(waiting)
    waiting.cancel("the reason")
    with pytest.raises(asyncio.CancelledError, match="the reason"):
        await waiting
    unstarted = a.send(b"never")
    unstarted.close()
    assert a.stats().sends == 2


@pytest.mark.asyncio_only
@pytest.mark.skipif(sys.version_info < (3, 12), reason="eager tasks came in Python 3.12")
async def test_eager_tasks():
    def eager(loop, coroutine, **options):
        return asyncio.Task(coroutine, loop=loop, **options | {"eager_start": True})

    loop = asyncio.get_running_loop()
    loop.set_task_factory(eager)
    try:
        async with (
            connected_pair(send_depth=4, recv_depth=100) as (a, b),
            asyncio.TaskGroup() as tasks,
        ):
            receives = [tasks.create_task(b.recv()) for _ in range(100)]
            for number in range(100):
                tasks.create_task(a.send(bytes([number])))
        assert [task.result()[0] for task in receives] == list(range(100))
    finally:
        loop.set_task_factory(None)


async def test_use_from_another_loop_raises_at_once(qp_pair):
    a, _ = qp_pair
    errors = []

    async def trespass():
        for call in (lambda: a.send(b""), a.recv, a.aclose, lambda: a.device.alloc(1)):
            try:
                await call()
            except aiordma.RdmaError as error:
                errors.append(str(error))

    thread = threading.Thread(target=lambda: asyncio.run(trespass()))
    thread.start()
    thread.join()
    assert len(errors) == 4
    assert all("another event loop" in error for error in errors)
    assert not a.closed
