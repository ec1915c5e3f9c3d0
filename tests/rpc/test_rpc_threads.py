"""Handlers that are not async."""

import functools
import threading
from collections.abc import AsyncIterator, Iterator

import anyio
import pytest
from helpers import turns, until

from aiordma import rpc

pytestmark = [pytest.mark.anyio, pytest.mark.soft]  # nothing here depends on the device


async def ping():
    return "pong"


async def test_blocking_handlers_share_a_bounded_pool_and_leave_the_loop_free(serve):
    def block(number: int):
        threads.add(threading.current_thread())
        entered.append(number)
        may_return.wait()
        return rpc.current_call().metadata["n"]

    async def call(number):
        results.append(await client.call("block", number, metadata={"n": str(number)}))

    threads, entered, results, may_return = set(), [], [], threading.Event()
    async with serve(block, ping, max_threads=2) as (client, _), anyio.create_task_group() as tasks:
        try:
            for number in range(5):
                tasks.start_soon(call, number)
            await until(lambda: len(entered) == 2)
            assert await client.call("ping") == "pong"
            assert len(entered) == 2
        finally:
            may_return.set()
    assert sorted(results) == list("01234")
    assert len(threads) == 2
    for thread in threads:
        thread.join()  # closing the listener ends them


async def test_a_cancelled_thread_is_told_and_waited_for_and_a_queued_one_never_runs(serve):
    def block(name):
        calls.append(rpc.current_call())
        rpc.current_connection().on_close(lambda: events.append("closed"))
        may_return.wait()
        events.append(name)

    calls, events, may_return = [], [], threading.Event()
    async with serve(block, max_threads=1) as (client, listener):
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(client.call, "block", "first")
                await until(lambda: calls)
                tasks.start_soon(client.call, "block", "queued")
                dispatcher = listener.connections[0]._dispatcher
                await until(lambda: dispatcher.tasks == 2)
                assert not calls[0].cancelled
                tasks.cancel_scope.cancel()
            await client.aclose()
            await until(lambda: dispatcher.has_ended and dispatcher.tasks == 1)
            await turns(10)
            assert calls[0].cancelled
        finally:
            may_return.set()
    assert events == ["first", "closed"]


async def test_generators_and_inputs_in_threads(serve, caplog):
    def doubled(numbers: Iterator[int]) -> Iterator[int]:
        try:
            for number in numbers:
                yield 2 * number
        finally:
            closed_in.append(threading.current_thread())

    def total(numbers: Iterator[int]):
        try:
            return sum(numbers)
        finally:
            closed_in.append(threading.current_thread())

    async def stalling():
        yield 1
        scope.cancel()
        await anyio.sleep_forever()

    closed_in = []
    async with serve(doubled, total, max_threads=1) as (client, _):
        items = client.stream("doubled", iter(range(20)))
        assert [item async for item in items] == list(range(0, 40, 2))
        async with client.stream("doubled", list(range(100))) as items:
            await anext(items)
            assert await client.call("total", iter(range(20))) == 190  # the one thread is free
        with anyio.CancelScope() as scope:
            await client.call("total", stalling())
        await until(lambda: len(closed_in) == 4)
    assert threading.current_thread() not in closed_in
    assert not caplog.records


@pytest.mark.one_loop
async def test_every_kind_of_callable(rdma_device):
    @functools.wraps(ping)
    def wrapped():
        assert threading.current_thread() is threading.main_thread()
        return ping()

    class Callable:
        async def __call__(self, number: int):
            yield number

    def fail():
        raise rpc.Error("no")

    def wrong(items: AsyncIterator[int]): ...

    server = rpc.Server()
    server.method(wrapped)
    server.method(fail)
    server.method(lambda: ping(), name="lambda")
    server.method(Callable(), name="object")
    with pytest.raises(TypeError, match="a `def` an Iterator"):
        server.method(wrong)
    async with (
        server.listen("127.0.0.1", 0) as listener,
        rpc.connect(listener.host, listener.port) as client,
    ):
        assert await client.call("ping") == await client.call("lambda") == "pong"
        assert [item async for item in client.stream("object", 1)] == [1]
        with pytest.raises(rpc.RemoteError, match="raised no"):
            await client.call("fail")
