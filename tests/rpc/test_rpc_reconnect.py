"""Errors that can be told apart, and clients that connect again."""

import itertools
import pickle
from contextlib import AsyncExitStack, asynccontextmanager

import anyio
import pytest
from cancelling import at_every_await
from helpers import until

from aiordma import (
    Access,
    ClosedError,
    ConnectError,
    ConnectionLostError,
    PeerClosedError,
    RdmaError,
    Reason,
    RemoteRegion,
    messages,
    rpc,
)
from aiordma.rpc import _dialing

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("rdma_device")]


class Service:
    def __init__(self, name=""):
        self.name, self.entered, self.may_return = name, 0, anyio.Event()
        self.server = rpc.Server()
        self.server.add(self)

    async def who(self):
        return self.name

    async def wait(self):
        self.entered += 1
        await self.may_return.wait()
        return self.name

    async def each(self, items):
        async for item in items:
            yield [self.name, item]

    async def fill(self, remote: RemoteRegion):
        await rpc.current_connection().write(self.name.encode(), remote)


@asynccontextmanager
async def serving(name="", port=0, **options):
    service = Service(name)
    async with service.server.listen("127.0.0.1", port, grace=200, **options) as service.listener:
        service.port = service.listener.port
        yield service


async def note(outcomes, awaitable):
    try:
        outcomes.append(await awaitable)
    except RdmaError as error:
        outcomes.append((type(error), error.reason, error.safe_to_retry))


@pytest.mark.one_loop
async def test_why_a_client_cannot_connect():
    async def reason(port, **options):
        with pytest.raises(ConnectError) as caught:
            await rpc.connect("127.0.0.1", port, **options)
        assert caught.value.safe_to_retry
        return pickle.loads(pickle.dumps(caught.value)).reason

    async with serving(secret="a") as service:
        assert await reason(service.port) is Reason.WRONG_SECRET
        lasting = {"reconnect": True, "connect_timeout": None}
        assert await reason(service.port, secret="b", **lasting) is Reason.WRONG_SECRET
    async with serving(max_connections=1) as service, rpc.connect("127.0.0.1", service.port):
        assert await reason(service.port) is Reason.SERVER_FULL
        assert await reason(service.port, connect_timeout=0) is Reason.UNREACHABLE
    assert await reason(service.port) is Reason.NO_LISTENER
    async with messages.listen("127.0.0.1", 0) as other:
        assert await reason(other.port, **lasting) is Reason.INCOMPATIBLE


@pytest.mark.parametrize("ending", ["abort", "evict"])
async def test_a_lost_or_evicted_client_knows_which_calls_are_in_doubt(ending):
    outcomes = []
    async with serving(max_calls=1) as service, rpc.connect("127.0.0.1", service.port) as client:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(note, outcomes, client.call("wait"))
            await until(lambda: service.entered)
            tasks.start_soon(note, outcomes, client.call("wait", timeout=500))
            await until(lambda: client._caller.line)
            connection = service.listener.connections[0]
            connection.abort() if ending == "abort" else connection.evict("too\ngreedy")
            assert not service.listener.connections
        with pytest.raises(ConnectionLostError) as caught:
            await anext(client.stream("each", []))
        await until(lambda: connection.closed)
    reason = Reason.PEER_LOST if ending == "abort" else Reason.EVICTED
    assert set(outcomes) == {(ConnectionLostError, reason, safe) for safe in (False, True)}
    assert (caught.value.reason, caught.value.safe_to_retry) == (reason, True)
    assert (r"'too\ngreedy'" in str(caught.value)) == (ending == "evict")


@pytest.mark.soft
async def test_what_a_stopping_server_says():
    outcomes = []
    async with serving() as service, rpc.connect("127.0.0.1", service.port) as client:
        await note(outcomes, client.call("nothing"))
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(note, outcomes, client.call("wait"))
            await until(lambda: service.entered)
            async with anyio.create_task_group() as stopping:
                stopping.start_soon(service.listener.aclose)
                await until(lambda: client._caller.goodbye)
                await note(outcomes, client.call("who"))
                await service.listener.aclose(grace=0)
        await note(outcomes, client.call("who"))
    assert outcomes == [
        (rpc.RemoteError, None, True),
        (rpc.RemoteError, Reason.SERVER_STOPPING, True),
        (rpc.RemoteError, Reason.SERVER_STOPPING, False),  # it was cancelled, having begun
        (PeerClosedError, Reason.SERVER_STOPPING, True),
    ]


@pytest.mark.one_loop
@pytest.mark.soft
async def test_a_call_is_in_doubt_if_any_attempt_ran(serve):
    async def again(call, proceed):
        await proceed()
        await listener.aclose()
        return await proceed()

    async def relay():
        return await client.call("nothing")

    outcomes = []
    async with serve(relay, Service().who) as (client, listener):
        await note(outcomes, client.call("relay"))
        async with rpc.connect(listener.host, listener.port, interceptors=[again]) as twice:
            await note(outcomes, twice.call("who"))
    assert outcomes == [
        (rpc.RemoteError, None, False),
        (PeerClosedError, Reason.SERVER_STOPPING, False),
    ]


@pytest.mark.parametrize("is_released", [False, True], ids=["new", "released"])
async def test_calls_move_to_the_new_server_while_the_old_one_finishes(request, is_released):
    if is_released:
        request.getfixturevalue("as_released")
    outcomes, closed = [], []
    async with AsyncExitStack() as stack:
        old = await stack.enter_async_context(serving("old", max_calls=1 + is_released))
        client = await stack.enter_async_context(rpc.connect("127.0.0.1", old.port, reconnect=True))
        client.on_close(lambda: closed.append(True))
        region = await client.device.alloc(3, access=Access.REMOTE_WRITE)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(note, outcomes, client.call("wait"))
            await until(lambda: old.entered)
            tasks.start_soon(old.listener.aclose)
            await until(lambda: old.listener._listener.closed)
            tasks.start_soon(note, outcomes, client.call("fill", region.remote))
            await until(client._route.obstacle)
            new = await stack.enter_async_context(serving("new", old.port))
            await until(lambda: outcomes)
            assert bytes(region.view) == b"new"
            old.may_return.set()
        assert outcomes == [None, "old"]
        assert await client.call("who", timeout=500) == "new"
        assert client.connected
        assert client.local == new.listener.connections[0].peer
        assert not closed
        await client.aclose()
        assert closed
        assert region.closed


@pytest.mark.soft
async def test_calls_and_streams_wait_for_a_server_within_their_timeouts():
    async def collect():
        return [item async for item in client.stream("each", iter([1, 2]))]

    outcomes = []
    async with serving("old") as old:
        client = await rpc.connect("127.0.0.1", old.port, reconnect=True)
    async with client:
        await until(client._route.obstacle)
        assert not client.connected
        with pytest.raises(TimeoutError) as caught:
            await client.call("who", timeout=0.01)
        assert caught.value.safe_to_retry
        assert caught.value.__cause__.reason is Reason.NO_LISTENER
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(note, outcomes, collect())
            async with serving("new", old.port):
                await until(lambda: outcomes)
            await until(lambda: not client.connected)
            tasks.start_soon(note, outcomes, client.call("who"))
            await until(lambda: client._route._changes)
            await client.aclose()
    assert outcomes == [[["new", 1], ["new", 2]], (ClosedError, None, True)]


@pytest.mark.one_loop
@pytest.mark.soft
async def test_a_wrong_secret_fails_the_waiting_calls_and_the_next_tries_again():
    async with serving(secret="a") as old:
        client = await rpc.connect("127.0.0.1", old.port, reconnect=True, secret="a")
    async with client:
        async with serving(port=old.port, secret="b"):
            with pytest.raises(ConnectError) as caught:
                await client.call("who")
        assert (caught.value.reason, caught.value.safe_to_retry) == (Reason.WRONG_SECRET, True)
        async with serving("new", old.port, secret="a"):
            assert await client.call("who") == "new"


@pytest.mark.soft
@pytest.mark.one_loop
async def test_each_attempt_resolves_the_name_after_a_growing_random_delay(
    rdma_device, monkeypatch
):
    async def resolve(host, port):
        looked_up.append(host)
        address = "127.0.0.1" if len(looked_up) > 10 else "127.0.0.2"
        return await getaddrinfo(address, port)

    def uniform(low, high):
        delays.append((low, high))
        return 0

    loop, looked_up, delays = rdma_device._runtime.loop, [], []
    getaddrinfo = loop.getaddrinfo
    async with serving() as service:
        monkeypatch.setattr(loop, "getaddrinfo", resolve)
        monkeypatch.setattr(_dialing._jitter, "uniform", uniform)
        async with rpc.connect("store", service.port, reconnect=True, connect_timeout=None):
            assert looked_up == ["store"] * 11
    assert delays[0] == (0.01, 0.02)
    assert delays[-1] == (1, 2)
    assert all(high == min(2 * last, 2) for (_, last), (_, high) in itertools.pairwise(delays))


@pytest.mark.soft
async def test_closing_while_it_reconnects_leaves_nothing(rdma_device, monkeypatch):
    async def whole_life():
        async with rpc.connect("127.0.0.1", service.port, reconnect=True) as client:
            await client.call("who")
            for connection in service.listener.connections:
                connection.abort()
            await until(lambda: client._route._task)
            await client.call("who")

    monkeypatch.setattr(_dialing._jitter, "uniform", lambda low, high: 0)
    resources = rdma_device._runtime.resources
    async with serving() as service:
        before = set(resources)
        async for _ in at_every_await(whole_life):
            await until(lambda: set(resources) <= before)
