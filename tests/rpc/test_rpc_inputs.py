"""Client and two-way streaming."""

import itertools
from collections.abc import AsyncIterator

import anyio
import numpy as np
import pytest
from cancelling import at_every_await
from helpers import turns, until
from inside import pins_on

from aiordma import ConnectionLostError, RdmaError, rpc
from aiordma.rpc._frames import STREAM_WINDOW

pytestmark = pytest.mark.anyio


async def total(numbers: AsyncIterator[int], start: int = 0) -> int:
    return start + sum([number async for number in numbers])


async def echo_each(items):
    async for item in items:
        yield item


async def each(items):
    for item in items:
        yield item


async def test_an_iterator_is_sent_as_a_stream(serve):
    async with serve(total, echo_each, max_calls=1) as (client, _):
        assert await client.call("total", each(range(30)), 1) == 436
        assert await client.call("total", kwargs={"numbers": iter(range(8))}, timeout=500) == 28
        assert await client.call("total", each([])) == 0
        assert await client.call("total", [1, 2]) == 3
        arrays = [np.full(size, size) for size in (1, 1000, 20_000)]
        echoed = [array.sum() async for array in client.stream("echo_each", each(arrays))]
        assert echoed == [array.sum() for array in arrays]


@pytest.mark.soft
async def test_a_conversation(serve):
    async def questions():
        for number in range(20):
            yield number
            await until(lambda: len(answers) > number)  # noqa: B023

    answers = []
    async with serve(echo_each) as (client, _), client.stream("echo_each", questions()) as items:
        async for item in items:
            answers.append(item)
    assert answers == list(range(20))


async def test_the_handler_sets_the_pace_and_may_stop_early(serve):
    async def endless():
        try:
            for number in itertools.count():
                made.append(number)
                yield number
        finally:
            closed.append(True)

    async def first(numbers: AsyncIterator[int]):
        await client.call("total", [])
        assert not made
        number = await anext(numbers)
        await until(lambda: len(made) == STREAM_WINDOW)
        await client.call("total", each([1]))
        await turns(20)
        kept.append(numbers)
        return number

    made, closed, kept = [], [], []
    async with serve(first, total) as (client, _):
        assert await client.call("first", endless()) == 0
        assert (len(made), closed) == (STREAM_WINDOW, [True])
        with pytest.raises(RdmaError, match="call is over"):
            await anext(kept[0])


@pytest.mark.soft
async def test_a_failed_input_cancels_its_handler(serve):
    async def broken():
        yield 1
        raise KeyError("mine")

    async def store(items):
        try:
            stored.append([item async for item in items])
        finally:
            ended.append(True)

    stored, ended = [], []
    async with serve(store, echo_each) as (client, _):
        with pytest.raises(KeyError, match="mine"):
            await client.call("store", broken())
        with pytest.raises(TypeError, match="cannot be sent"):
            await client.call("store", each([1, object()]))
        with pytest.raises(KeyError, match="mine"):
            [item async for item in client.stream("echo_each", broken())]
        await until(lambda: len(ended) == 2 and not client._caller.calls)
        assert not stored


@pytest.mark.one_loop
@pytest.mark.soft
async def test_wrong_inputs(serve, caplog):
    async def again(call, proceed):
        await proceed()
        return await proceed()

    async with serve(total) as (client, listener):
        with pytest.raises(rpc.RemoteError, match="Expected `int`, got `str`") as caught:
            await client.call("total", each([1, "2"]))
        assert caught.value.code == "aiordma.InvalidItem"
        untouched = iter([1])
        with pytest.raises(rpc.RemoteError, match="argument start: it takes a value"):
            await client.call("total", [], untouched)
        assert next(untouched) == 1
        with pytest.raises(TypeError, match="only one argument"):
            await client.call("total", iter([]), iter([]))
        async with rpc.connect(listener.host, listener.port, interceptors=[again]) as twice:
            with pytest.raises(RdmaError, match="input has been read"):
                await twice.call("total", each([1]))
    assert not caplog.records


@pytest.mark.soft
async def test_an_input_ends_with_its_connection_or_its_memory(serve, monkeypatch, rdma_faults):
    def no_memory(nbytes, zeroed):
        raise RdmaError("cannot allocate")

    async def cutting():
        yield 1
        rdma_faults.cut(client)
        await anyio.sleep_forever()

    async with serve(total, echo_each) as (client, _):
        monkeypatch.setattr("aiordma.rpc._assembler.new_store", no_memory)
        with pytest.raises(rpc.RemoteError, match="no memory") as caught:
            await anext(client.stream("echo_each", each([bytes(60_000)])))
        assert caught.value.code == "aiordma.InvalidItem"  # it ran, so not aiordma.Unavailable
        with pytest.raises(ConnectionLostError):
            await client.call("total", cutting())


@pytest.mark.soft
async def test_inputs_at_every_await(serve):
    async def sizes(items):
        return [len(item) async for item in items]

    async def call():
        assert await client.call("sizes", each([b"", large])) == [0, len(large)]

    async def stream():
        async with client.stream("echo_each", each([large])) as items:
            assert [item async for item in items] == [large]

    large, patient = bytearray(60_000), {"cancel_grace": 60}
    async with serve(sizes, echo_each, max_calls=1, client=patient) as (client, listener):
        for operation in call, stream:
            async for _ in at_every_await(operation):
                assert pins_on(client.device) <= 2  # the ring, and a reply being read
        await until(lambda: not listener.connections[0]._dispatcher.tasks)
        assert not client._caller.calls
        assert not client._caller._streams
