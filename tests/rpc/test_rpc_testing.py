"""The `rpc_serve` fixture, and faults aimed at listeners and at other loops."""

import anyio
import anyio.from_thread
import pytest
from helpers import until

import aiordma
from aiordma import ConnectionLostError, Reason, messages, rpc
from aiordma.testing import Faults

pytestmark = [pytest.mark.anyio, pytest.mark.soft]


def server_named(name):
    async def who():
        return name

    server = rpc.Server()
    server.method(who)
    return server


async def test_the_fixture_serves_restarts_and_cleans_up(rpc_serve):
    with pytest.raises(ValueError, match="nothing is served"):
        await rpc_serve.restart()
    client = await rpc_serve(server_named("old"), secret="s", client={"reconnect": True})
    assert await client.call("who") == "old"
    await rpc_serve.restart(server_named("new"))
    assert await client.call("who") == "new"
    rpc_serve.listener.abort()
    await until(lambda: not client.connected)
    await rpc_serve.restart()
    assert await client.call("who") == "new"
    assert client.stats().connections_made == 3


async def test_a_fault_hits_all_of_one_listeners_connections(rpc_serve, rdma_faults):
    spared = await rpc_serve(server_named("spared"))
    first, listener = await rpc_serve(server_named("hit")), rpc_serve.listener
    async with rpc.connect(listener.host, listener.port) as second:
        async with anyio.create_task_group() as tasks:
            await first.call("who")
            with rdma_faults.holding(listener):
                for client in first, second:
                    tasks.start_soon(client.call, "who")
                await until(lambda: all(map(rdma_faults.held, listener.connections)))
                assert rdma_faults.held(listener) >= 2
                assert await spared.call("who") == "spared"
        rdma_faults.cut(listener)
        for client in first, second:
            with pytest.raises(ConnectionLostError):
                await client.call("who")
    assert await spared.call("who") == "spared"
    await listener.aclose()
    with pytest.raises(ValueError, match="has no connection"):
        rdma_faults.cut(listener)


@pytest.mark.one_loop
@pytest.mark.parametrize("layer", [aiordma, messages], ids=["qp", "messages"])
async def test_other_listeners_take_faults_too(rdma_faults, layer):
    async with (
        layer.listen("127.0.0.1", 0) as listener,
        layer.connect(listener.host, listener.port),
        listener.accept() as accepted,
    ):
        rdma_faults.cut(listener)
        with pytest.raises(ConnectionError):
            await accepted.recv()


@pytest.mark.one_loop
@pytest.mark.parametrize("backend", ["asyncio", "trio"])
async def test_faults_reach_a_server_in_another_thread(rdma_faults, backend):
    def cut(listener):
        rdma_faults.cut(listener)

    def unplug(listener):
        Faults(listener.connections[0].device).remove_device()

    with (
        anyio.from_thread.start_blocking_portal(backend) as portal,
        portal.wrap_async_context_manager(server_named("far").listen("127.0.0.1", 0)) as listener,
    ):
        for fault in cut, unplug:
            async with rpc.connect(listener.host, listener.port) as client:
                assert await client.call("who") == "far"
                fault(listener)
                await until(lambda: not client.connected)
                with pytest.raises(ConnectionLostError) as caught:
                    await client.call("who")
                assert caught.value.reason is Reason.PEER_LOST
            await until(lambda: not listener.connections)
