"""Calls and streams between a well-behaved client and server."""

import asyncio
import contextvars
import logging
import pickle
import random
import sys
from contextlib import asynccontextmanager, suppress

import anyio
import numpy as np
import pytest
from helpers import ALL_ACCESS, turns, until

from aiordma import (
    ClosedError,
    ConnectError,
    ConnectionLostError,
    PeerClosedError,
    RdmaError,
    RemoteRegion,
    messages,
    open_device,
    rpc,
)
from aiordma.rpc._frames import STREAM_WINDOW

pytestmark = pytest.mark.anyio


async def add(a: int, b: int = 10) -> int:
    return a + b


async def echo(value):
    return value


async def count(stop: int, size: int = 0):
    for number in range(stop):
        yield [number, bytes(size)] if size else number


class Gate:
    """Handlers that wait until they are let through, and record what became of them."""

    def __init__(self):
        self.entered, self.cancelled = [], []
        self.opened = anyio.Event()

    async def wait(self, name=None):
        self.entered.append(name)
        try:
            await self.opened.wait()
        except anyio.get_cancelled_exc_class():
            self.cancelled.append(name)
            raise
        return name


@asynccontextmanager
async def calling(client, *calls):
    """Make calls in the background. Gives the list of their results and errors."""
    outcomes = []

    async def call(*args):
        try:
            outcomes.append(await client.call(*args))
        except RdmaError as error:
            outcomes.append(error)

    async with anyio.create_task_group() as tasks:
        for args in calls:
            tasks.start_soon(call, *args)
        yield outcomes


async def test_a_call(serve):
    async with serve(add) as (client, _):
        assert await client.call("add", 1, 2) == 3
        assert await client.call("add", 1) == 11
        assert await client.call("add", 1, kwargs={"b": 2}, timeout=60) == 3
        assert await client.call("add", 1, returns=float) == 11.0
        with pytest.raises(RdmaError, match="Expected `str`, got `int`"):
            await client.call("add", 1, returns=str)
        assert client.stats().messages_sent == 5


async def test_replies_are_matched_by_id(serve):
    gate = Gate()
    async with serve(gate.wait, add) as (client, _):
        async with calling(client, ("wait", "slow")) as outcomes:
            await until(lambda: gate.entered)
            assert await client.call("add", 1, 1) == 2
            gate.opened.set()
        assert outcomes == ["slow"]


async def test_more_calls_of_every_size_than_there_are_places(serve):
    async def check(client, number):
        value = random.Random(number).randbytes([9, 9, 9, 9, 9, 9, 3000, 60_000][number % 8])
        assert await client.call("echo", value) == value

    async with serve(echo, max_calls=60) as (client, _), anyio.create_task_group() as tasks:
        for number in range(130):
            tasks.start_soon(check, client, number)


async def test_arrays_and_large_buffers_are_not_copied(serve):
    async def scale(weights: dict[str, np.ndarray], blob: bytes):
        for array in weights.values():
            array *= 2
        return weights, blob

    weights = {"big": np.arange(100_000, dtype="f4"), "small": np.arange(6).reshape(2, 3)}
    blob = random.randbytes(50_000)
    async with serve(scale) as (client, listener):
        doubled, returned = await client.call("scale", weights, blob)
        assert returned == blob
        for name, array in weights.items():
            np.testing.assert_array_equal(doubled[name], array * 2, strict=True)
        for stats in client.stats(), listener.connections[0].stats():
            assert stats.bytes_written == 450_000
            assert 450_000 < stats.bytes_sent < 451_000
            assert 450_000 < stats.bytes_received < 451_000


async def test_one_sided_transfers_both_ways(serve):
    async def swap(theirs: RemoteRegion) -> RemoteRegion:
        connection = rpc.current_connection()
        region = await connection.device.alloc(8, access=ALL_ACCESS)
        await connection.read(region[:2], theirs[:2])
        await connection.read_many([(region[2:4], theirs[2:4])])
        await connection.write(b"AB", theirs[:2])
        await connection.write_many([(b"CD", theirs[2:4])])
        return region.remote

    async with serve(swap) as (client, _):
        ours = await client.device.alloc(4, access=ALL_ACCESS)
        ours.view[:] = b"abcd"
        theirs = await client.call("swap", ours.remote)
        assert ours.view == b"ABCD"
        await client.write(ours, theirs[4:])
        await client.read(both := bytearray(8), theirs)
        assert both == b"abcdABCD"


async def test_a_region_slice_arrives_as_bytes(serve):
    async with serve(echo) as (client, _):
        region = await client.device.alloc(60_000, access=ALL_ACCESS)
        region.view[:3] = b"abc"
        assert await client.call("echo", [region[:3], region]) == [b"abc", bytes(region.view)]


async def test_handlers_know_their_connection_and_the_listeners_context(serve):
    name = contextvars.ContextVar("name")

    async def who():
        return rpc.current_connection().peer, name.get()

    name.set("set before listening")
    async with serve(who) as (client, _):
        assert await client.call("who") == [list(client.local), "set before listening"]
    with pytest.raises(RdmaError, match="only inside"):
        rpc.current_connection()


@pytest.mark.asyncio_only
async def test_each_call_has_a_task_and_a_context_of_its_own_and_none_is_left(serve):
    name, tasks = contextvars.ContextVar("name", default="unset"), []

    async def mark():
        tasks.append(asyncio.current_task())
        found = name.get()
        name.set("set by an earlier call")
        return found

    before = asyncio.all_tasks()
    async with serve(mark) as (client, listener):
        assert [await client.call("mark") for _ in range(3)] == ["unset"] * 3
        assert len(set(tasks)) == 3
        (spare,) = asyncio.all_tasks() - before
        spare.cancel()
        await asyncio.wait([spare])
        assert await client.call("mark") == "unset"
        await listener.aclose()
        await until(lambda: not asyncio.all_tasks() - before)


async def test_an_exception_reaches_the_caller_and_the_log(serve, caplog, monkeypatch):
    # Keep the lone surrogate out of pytest's report, which xdist could not encode.
    monkeypatch.setattr(logging.getLogger("aiordma"), "propagate", False)
    monkeypatch.setattr(logging.getLogger("aiordma"), "handlers", [caplog.handler])

    async def fail(text: str):
        raise LookupError(text + "\udc80")

    async with serve(fail) as (client, _):
        with pytest.raises(rpc.RemoteError) as caught:
            await client.call("fail", "two\nlines")
        with pytest.raises(rpc.RemoteError) as long:
            await client.call("fail", "é" * 10_000)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.type_name, error.message) == ("LookupError", "two\nlines\\udc80")
    assert "\n" not in str(error)
    assert long.value.message == "é" * 1500
    assert caplog.records[0].exc_info[0] is LookupError
    caplog.clear()


async def test_a_bad_call_fails_alone(serve):
    async def unsendable():
        return object()

    async def huge():
        return bytes(5000)

    handlers = add, count, unsendable, huge
    async with serve(*handlers, max_size="8k", client={"max_size": "4k"}) as (client, _):
        for args, type_name, text in [
            (("nope",), "aiordma.UnknownMethod", "'nope'"),
            (("add", "1"), "aiordma.InvalidCall", "argument a: Expected `int`, got `str`"),
            (("add",), "aiordma.InvalidCall", "missing a required argument"),
            (("count", 1), "aiordma.InvalidCall", "client.stream"),
            (("unsendable",), "TypeError", "cannot be sent"),
            (("huge",), "ValueError", "max_size of 4096"),
        ]:
            with pytest.raises(rpc.RemoteError, match=text) as caught:
                await client.call(*args)
            assert caught.value.type_name == type_name
        with pytest.raises(rpc.RemoteError, match=r"client\.call"):
            await anext(client.stream("add", 1))
        with pytest.raises(TypeError, match="cannot be sent"):
            await client.call("add", object())
        with pytest.raises(TypeError, match="kwargs"):
            await client.call("add", kwargs={1: 2})
        with pytest.raises(ValueError, match="max_size of 8192"):
            await client.call("add", bytes(9000))
        assert await client.call("add", 1) == 11
        await until(lambda: not client._caller.calls)


async def test_a_timeout_and_a_cancellation_cancel_the_handler(serve):
    gate = Gate()
    async with serve(gate.wait, add, max_calls=1) as (client, _):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(client.call, "wait", "cancelled")
            await until(lambda: gate.entered)
            tasks.cancel_scope.cancel()
        await until(lambda: gate.cancelled and not client._caller.calls)
        with pytest.raises(TimeoutError, match="wait"):
            await client.call("wait", "late", timeout=0.05)
        assert await client.call("add", 1) == 11  # the only place has come back
        assert gate.cancelled == gate.entered


async def test_a_late_reply_reaches_nobody(serve):
    gate = Gate()

    async def stubborn():
        try:
            await gate.wait()
        except anyio.get_cancelled_exc_class():
            return "late"

    async with serve(stubborn, echo) as (client, _):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(client.call, "stubborn")
            await until(lambda: gate.entered)
            tasks.cancel_scope.cancel()
        while client._caller.calls:
            assert await client.call("echo", "mine") == "mine"
        assert gate.cancelled


async def test_a_lost_client_is_cleaned_up_after_its_handlers(serve, caplog):
    gate, events = Gate(), []

    async def hold():
        connection = rpc.current_connection()
        connection.on_close(lambda: events.append(("older", list(gate.cancelled))))
        connection.on_close(lambda: 1 / 0)
        connection.on_close(lambda: events.append(rpc.current_connection() and "newer"))
        await gate.wait("held")

    async with serve(hold) as (client, listener), calling(client, ("hold",)) as outcomes:
        await until(lambda: gate.entered)
        (connection,) = listener.connections
        client.on_close(lambda: events.append("client"))
        client.abort()
        await until(lambda: not listener._clients)
        connection.on_close(lambda: events.append("too late"))
        with pytest.raises(TypeError, match="plain function"):
            connection.on_close(gate.wait)
    assert events == ["client", "newer", ("older", ["held"]), "too late"]
    assert type(outcomes[0]) is ClosedError
    assert "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize("limit", ["max_calls", "max_handlers"])
async def test_handlers_in_flight_are_bounded(serve, limit):
    gate = Gate()
    async with serve(gate.wait, **{limit: 3}) as (client, listener):
        async with calling(client, *[("wait", n) for n in range(8)]) as outcomes:
            arrived = 3 if limit == "max_calls" else 8
            await until(
                lambda: (
                    len(gate.entered) >= 3 and listener.connections[0]._dispatcher.tasks >= arrived
                )
            )
            await turns(20)
            assert len(gate.entered) == 3
            gate.opened.set()
        assert sorted(outcomes) == list(range(8))


async def test_connections_are_bounded(serve):
    async with serve(add, max_connections=1) as (client, listener):
        with pytest.raises(ConnectError, match="max_connections"):
            await rpc.connect(listener.host, listener.port)
        await client.aclose()
        await until(lambda: not listener._clients)
        async with rpc.connect(listener.host, listener.port) as second:
            assert await second.call("add", 1) == 11


async def test_only_an_rpc_client_with_the_secret_gets_in(serve):
    async with serve(add, secret="key", client={"secret": "key"}) as (_, listener):
        with pytest.raises(ConnectError, match="secrets differ"):
            await rpc.connect(listener.host, listener.port, secret="guess")
        with pytest.raises(ConnectError, match=r"speaks aiordma\.rpc"):
            await messages.connect(listener.host, listener.port, secret="key")
        assert len(listener.connections) == 1


async def test_a_stream(serve):
    async with serve(count) as (client, _):
        assert [n async for n in client.stream("count", 30)] == list(range(30))
        assert [n async for n in await client.stream("count", 0)] == []
        async with client.stream("count", 3, kwargs={"size": 60_000}) as items:
            assert [item async for item in items] == [[n, bytes(60_000)] for n in range(3)]


async def test_a_slow_consumer_slows_its_stream_only(serve):
    made, ended = [], []

    async def endless():
        try:
            while True:
                made.append(len(made))
                yield made[-1]
        finally:
            ended.append(True)

    async with serve(endless, add) as (client, _):
        async with client.stream("endless") as items:
            await until(lambda: len(made) == STREAM_WINDOW)
            assert await client.call("add", 1) == 11
            assert len(made) == STREAM_WINDOW
            assert [await anext(items) for _ in range(20)] == list(range(20))
        await until(lambda: ended and not client._caller.calls)
        with pytest.raises(ClosedError):
            await anext(items)
        async for _ in client.stream("endless"):
            break
        await until(lambda: len(ended) == 2 and not client._caller.calls)


async def test_waiting_streams_leave_room_for_calls(serve):
    async def read_and_call():
        async for number in client.stream("count", 2 * STREAM_WINDOW):
            if not number:
                await until(lambda: len(client._caller._streams) == 3 or finished)
                assert await client.call("add", 1) == 11
        finished.append(True)

    finished = []
    async with (
        serve(count, add, max_calls=4, max_handlers=1) as (client, listener),
        anyio.create_task_group() as tasks,
    ):
        for _ in range(5):
            tasks.start_soon(read_and_call)
    assert len(finished) == 5
    assert listener._handlers.free == 1


@pytest.mark.parametrize("behind", ["a large call", "the last place"])
async def test_closing_a_stream_whose_request_waits(serve, behind, as_released):
    gate, began = Gate(), []

    async def numbers():
        began.append(True)
        yield 1

    async def first_item():
        with pytest.raises(ClosedError):
            await anext(items)

    async with serve(gate.wait, numbers, max_calls=2) as (client, listener):
        delivery = listener.connections[0]._pipe._protocol.on_arrival.__self__
        delivery._is_reading = behind == "a large call"  # so that it takes nothing
        blockers = [("wait", bytes(60_000))] if delivery._is_reading else [("wait",)] * 2
        async with calling(client, *blockers):
            await until(lambda: len(client._caller.calls) == len(blockers))
            items = client.stream("numbers")
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(first_item)
                await until(lambda: client._caller.line or len(client._pipe._sender.line) == 2)
                await items.aclose()
            delivery._after_reading()
            gate.opened.set()
        assert [number async for number in client.stream("numbers")] == [1]
        await until(lambda: not client._caller.calls)
    assert began == [True]


async def test_a_stream_fails_after_its_items(serve):
    gate = Gate()

    async def brittle():
        yield 1
        raise KeyError

    async def stuck():
        yield await gate.wait()

    async with serve(brittle, stuck) as (client, _):
        async with client.stream("brittle") as items:
            await until(lambda: not client._caller.calls)
            assert await anext(items) == 1
            with pytest.raises(rpc.RemoteError, match="KeyError"):
                await anext(items)
        with pytest.raises(RdmaError, match="wrong type"):
            await anext(client.stream("brittle", returns=str))
        with pytest.raises(TimeoutError, match="no item"):
            await anext(client.stream("stuck", timeout=0.05))
        await until(lambda: not client._caller.calls)


async def test_a_graceful_stop_lets_running_calls_finish(serve):
    gate = Gate()
    async with serve(gate.wait, add, grace=100) as (client, listener):
        async with (
            calling(client, ("wait", "done")) as outcomes,
            anyio.create_task_group() as tasks,
        ):
            await until(lambda: gate.entered)
            tasks.start_soon(listener.aclose)
            tasks.start_soon(listener.wait_closed)
            await until(lambda: listener._handlers.is_stopping)
            with pytest.raises(rpc.RemoteError, match=r"aiordma\.Unavailable"):
                await client.call("add", 1)
            with pytest.raises(ConnectError):
                await rpc.connect(listener.host, listener.port)
            gate.opened.set()
        assert outcomes == ["done"]
        with pytest.raises(PeerClosedError):
            await client.call("add", 1)
        assert not client.connected


@pytest.mark.asyncio_only  # trio's cancellation cannot be missed
async def test_a_handler_that_misses_its_cancellation_gets_another(serve, monkeypatch):
    monkeypatch.setattr("aiordma.rpc._dispatcher.UNWIND_SECONDS", 0.01)
    gate = Gate()

    async def forgetful():
        with suppress(asyncio.CancelledError):
            await gate.wait("first")
        await gate.wait("second")

    async with serve(forgetful) as (client, listener), calling(client, ("forgetful",)):
        await until(lambda: gate.entered)
        client.abort()
        await until(lambda: not listener._clients)
    assert gate.cancelled == ["first", "second"]


@pytest.mark.asyncio_only
async def test_a_stray_cancellation_in_a_handler_is_logged(serve, caplog):
    async def stray():
        raise asyncio.CancelledError

    async with serve(stray) as (client, _):
        with pytest.raises(rpc.RemoteError, match=r"aiordma\.Cancelled"):
            await client.call("stray")
    assert "no end asked for" in caplog.text


@pytest.mark.asyncio_only
@pytest.mark.skipif(sys.version_info < (3, 12), reason="eager tasks came with Python 3.12")
async def test_an_eager_handler_drops_its_own_client(serve, caplog):
    gate = Gate()

    async def drop():
        rpc.current_connection().abort()
        await gate.wait()

    loop = asyncio.get_running_loop()
    loop.set_task_factory(lambda loop, run, **_: asyncio.Task(run, loop=loop, eager_start=True))
    async with serve(add, drop) as (client, listener):
        assert await client.call("add", 1) == 11
        with pytest.raises(ConnectionLostError):
            await client.call("drop")
        await until(lambda: not listener._clients)
    assert gate.cancelled
    assert not caplog.records


@pytest.mark.asyncio_only
async def test_handlers_get_their_tasks_from_the_loops_factory(serve):
    made = []

    def factory(loop, run, **_):
        made.append(asyncio.Task(run, loop=loop))
        return made[-1]

    async def is_from_factory():
        return asyncio.current_task() in made

    loop = asyncio.get_running_loop()
    loop.set_task_factory(factory)
    try:
        async with serve(is_from_factory) as (client, _):
            assert [await client.call("is_from_factory") for _ in range(2)] == [True, True]
    finally:
        loop.set_task_factory(None)


@pytest.mark.asyncio_only
async def test_handlers_get_their_tasks_from_a_patched_create_task(serve, monkeypatch):
    loop, made = asyncio.get_running_loop(), []

    def create_task(*arguments, **options):
        made.append(type(loop).create_task(loop, *arguments, **options))
        return made[-1]

    async def was_seen():
        return asyncio.current_task() in made

    monkeypatch.setattr(loop, "create_task", create_task)
    async with serve(was_seen) as (client, _):
        assert [await client.call("was_seen") for _ in range(2)] == [True, True]


@pytest.mark.asyncio_only
async def test_the_stacks_of_a_servers_tasks_can_be_printed(serve, capsys):
    before = asyncio.all_tasks()

    async def dump():
        tasks = asyncio.all_tasks() - before
        for task in tasks:
            task.print_stack()
        return len(tasks)

    async with serve(dump, add) as (client, _):
        count = await client.call("dump")
        await client.call("add", 1)
        count += await dump()  # the spare
    assert capsys.readouterr().out.count("Stack for") == count >= 2


async def test_a_failed_call_leaves_its_buffers_free_to_resize(serve):
    buffer = bytearray(60_000)
    async with serve(add) as (client, _):
        for args, error in [((buffer,), rpc.RemoteError), ((buffer, object()), TypeError)]:
            with pytest.raises(error) as caught:
                await client.call("add", *args)
            buffer.append(0)
            assert caught.value.__traceback__


async def test_a_stop_cancels_what_outlasts_the_grace(serve):
    gate = Gate()
    async with serve(gate.wait, max_calls=1) as (client, listener):
        async with calling(client, ("wait",), ("wait",)) as outcomes:
            await until(lambda: gate.entered)
            await listener.aclose(grace=0)
            assert gate.cancelled == [None]
        assert sum("aiordma.Cancelled" in str(error) for error in outcomes) == 1
        assert len(outcomes) == 2


async def test_a_stop_does_not_wait_for_ever_for_a_deaf_handler(serve, monkeypatch, caplog):
    monkeypatch.setattr("aiordma.rpc._listener.UNWIND_SECONDS", 0.01)
    gate = Gate()

    async def deaf():
        with anyio.CancelScope(shield=True):
            try:
                await gate.wait()
            except anyio.get_cancelled_exc_class():  # asyncio's own kind passes the shield
                await gate.wait()

    async with serve(deaf) as (client, listener), calling(client, ("deaf",)) as outcomes:
        await until(lambda: gate.entered)
        await listener.aclose(grace=0)
        gate.opened.set()
        await until(lambda: not listener._clients)
    assert type(outcomes[0]) is ConnectionLostError  # it ran, so it is not safe to repeat
    assert "ignore cancellation" in caplog.text


async def test_an_exception_in_the_servers_block_is_not_an_orderly_close(serve):
    gate = Gate()
    async with serve(gate.wait) as (client, listener), calling(client, ("wait",)) as outcomes:
        await until(lambda: gate.entered)
        with pytest.raises(KeyError):
            async with listener:
                raise KeyError
        await until(lambda: gate.cancelled)
    assert type(outcomes[0]) is ConnectionLostError


async def test_closing_the_device_closes_what_was_made_on_it(rdma_device):
    async with open_device() as device:
        listener = await rpc.Server().listen("127.0.0.1", 0, device=device)
        client = await rpc.connect(listener.host, listener.port, device=device)
    assert listener.closed
    assert client.closed
    with pytest.raises(ClosedError):
        await client.call("anything")
