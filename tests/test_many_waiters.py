"""Many tasks that wait in one place: each is woken for its own result, and gets the first cause."""

import types
from contextlib import asynccontextmanager, suppress

import anyio
import pytest
from helpers import until

import aiordma
from aiordma import messages, rpc
from aiordma.testing import connected_pair

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("rdma_device")]

TASKS = 40


class Crowd:
    """Runs calls in tasks, and counts how often they are resumed."""

    def __init__(self):
        self.started = self.steps = 0
        self.results = []

    @types.coroutine
    def _counted(self, awaitable):
        steps = awaitable.__await__()
        resume, value = steps.send, None
        while True:
            self.steps += 1
            try:
                request = resume(value)
            except StopIteration as stop:
                return stop.value
            try:
                resume, value = steps.send, (yield request)
            except BaseException as error:
                resume, value = steps.throw, error

    async def _run(self, call, then):
        number, self.started = self.started, self.started + 1
        try:
            result = await self._counted(call())
        except aiordma.RdmaError as error:
            result = error
        self.results.append((number, result))
        then()

    @asynccontextmanager
    async def waiting_in(self, call, then=lambda: None):
        async with anyio.create_task_group() as tasks:
            for _ in range(TASKS):
                tasks.start_soon(self._run, call, then)
            await until(lambda: self.started == TASKS)
            await anyio.wait_all_tasks_blocked()
            yield

    async def feed_one_by_one(self, feed):
        for number in range(TASKS):
            await feed(number)
            await until(lambda: len(self.results) > number)  # noqa: B023
        assert self.steps < 12 * TASKS  # waking all for each would take TASKS**2 / 2


@asynccontextmanager
async def message_pair():
    async with (
        messages.listen("localhost", 0) as listener,
        messages.connect("localhost", listener.port) as a,
        listener.accept() as b,
    ):
        yield a, b


@pytest.mark.parametrize("size", [1, 5000])
@pytest.mark.parametrize("into", [False, True])
async def test_a_message_wakes_one_receiver_in_order(size, into):
    async def receive():
        if not into:
            return (await b.recv())[0]
        await b.recv_into(buffer := bytearray(size))
        return buffer[0]

    crowd = Crowd()
    async with message_pair() as (a, b), crowd.waiting_in(receive):
        await crowd.feed_one_by_one(lambda number: a.send(bytes([number]) * size))
    assert crowd.results == [(number, number) for number in range(TASKS)]


async def test_a_cancelled_receiver_passes_its_turn_on():
    async def receive(scope):
        with scope:
            got.append(await b.recv())

    got, scopes = [], [anyio.CancelScope() for _ in range(4)]
    async with message_pair() as (a, b), anyio.create_task_group() as tasks:
        for scope in scopes:
            tasks.start_soon(receive, scope)
            await anyio.wait_all_tasks_blocked()
        for scope in scopes[:3]:
            scope.cancel()
        await a.send(b"for the last")
    assert got == [b"for the last"]


@pytest.mark.parametrize("layer", [aiordma, messages], ids=["qp", "messages"])
async def test_a_client_wakes_one_acceptor(layer):
    async def accept():
        (await listener.accept()).abort()

    async def connect(_):
        with suppress(aiordma.ConnectError):  # the acceptor may hang up first
            async with layer.connect("localhost", listener.port) as client:
                with suppress(ConnectionError):
                    await client.recv()

    crowd = Crowd()
    async with layer.listen("localhost", 0) as listener, crowd.waiting_in(accept):
        await crowd.feed_one_by_one(connect)


async def test_an_item_wakes_one_reader():
    async def relay():
        async for item in outlet:
            yield item

    server, crowd = rpc.Server(), Crowd()
    server.method(relay)
    inlet, outlet = anyio.create_memory_object_stream(1)
    async with (
        outlet,
        server.listen("localhost", 0) as listener,
        rpc.connect("localhost", listener.port) as client,
        client.stream("relay") as items,
        crowd.waiting_in(items.__anext__),
        inlet,
    ):
        await crowd.feed_one_by_one(inlet.send)


def kinds(crowd):
    return {type(error) for _, error in crowd.results}


async def test_the_first_cause_stands_for_receivers():
    for pair, cause in (
        (connected_pair, aiordma.PeerClosedError),
        (message_pair, aiordma.ConnectionLostError),
    ):
        crowd = Crowd()
        async with pair() as (a, b):
            async with crowd.waiting_in(b.recv, then=b.abort):
                a.abort()
            assert kinds(crowd) == {cause}
            with pytest.raises(aiordma.ClosedError):
                await b.recv()


async def test_the_first_cause_stands_for_senders():
    crowd = Crowd()
    async with message_pair() as (a, b), crowd.waiting_in(lambda: b.send(bytes(99_000)), b.abort):
        a.abort()
    assert kinds(crowd) == {aiordma.ConnectionLostError}


async def test_the_first_cause_stands_for_calls_in_line():
    server, crowd = rpc.Server(), Crowd()
    server.method(anyio.sleep_forever, name="hang")
    async with (
        server.listen("localhost", 0, max_calls=4) as listener,
        rpc.connect("localhost", listener.port) as client,
    ):
        async with crowd.waiting_in(lambda: client.call("hang"), then=client.abort):
            listener.abort()
        assert kinds(crowd) == {aiordma.ConnectionLostError}
        with pytest.raises(aiordma.ClosedError):
            await client.call("hang")


@pytest.mark.soft
@pytest.mark.parametrize("layer", [aiordma, messages], ids=["qp", "messages"])
async def test_the_first_cause_stands_for_acceptors(rdma_device, rdma_faults, layer):
    crowd = Crowd()
    async with (
        layer.listen("localhost", 0, device=rdma_device) as listener,
        crowd.waiting_in(listener.accept, then=listener.abort),
    ):
        rdma_faults.remove_device()
    assert kinds(crowd) == {aiordma.ConnectionLostError}
