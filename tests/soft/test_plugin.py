"""The plugin, as a user's own pytest run meets it."""

import pytest

import aiordma
from aiordma import messages, rpc, streams
from aiordma.testing import Faults

pytestmark = pytest.mark.soft

USERS_TESTS = """
import pytest

async def ping(pair):
    await pair[0].send(b"ping")
    assert await pair[1].recv() == b"ping"

@pytest.mark.asyncio
async def test_asyncio(qp_pair):
    await ping(qp_pair)

@pytest.mark.anyio
async def test_anyio(qp_pair):
    await ping(qp_pair)

@pytest.mark.asyncio
async def test_leaks_a_region(rdma_device):
    await rdma_device.alloc(64)

@pytest.mark.asyncio
async def test_leaks_an_ack(rdma_device):
    async with rdma_device.create_cq() as cq:
        cq._state.handle.target.unacked += 1

@pytest.mark.asyncio(loop_scope="module")
async def test_on_a_shared_loop(qp_pair):
    await ping(qp_pair)

@pytest.mark.asyncio
async def test_a_transport_that_is_still_closing_is_no_leak(rdma_device):
    import asyncio
    from aiordma import streams

    server = await streams.start_server(lambda *_: server.close(), "localhost", 0)
    serving = asyncio.create_task(server.serve_forever())
    _, writer = await streams.open_connection("localhost", server.port)
    writer.write(bytes(3 << 20))
    writer.close()
    await serving
"""


def test_both_async_plugins_work_and_leaks_fail(pytester):
    pytester.makepyfile(USERS_TESTS)
    result = pytester.runpytest_subprocess("--rdma-seed=3")
    result.assert_outcomes(passed=7, errors=2)
    result.stdout.fnmatch_lines_random(
        [
            "aiordma: device soft (TCP, not RDMA)",
            "*leaked <Region of 64 bytes*test_both_async*.py:17*",
            "*1 unacked events*",
            "*varies its timing with seed 3",
        ]
    )


def test_auto_mode_and_a_device_that_is_not_there(pytester):
    pytester.makepyfile("async def test_it(qp_pair): await qp_pair[0].send(b'')")
    shared_loop = "--override-ini=asyncio_default_test_loop_scope=session"
    pytester.runpytest_subprocess("--asyncio-mode=auto", shared_loop).assert_outcomes(passed=1)
    result = pytester.runpytest_subprocess("--asyncio-mode=auto", "--rdma-device=no-such-nic")
    result.assert_outcomes(errors=1)


@pytest.mark.anyio
@pytest.mark.asyncio_only
@pytest.mark.one_loop
async def test_faults_take_whatever_runs_on_a_qp(rdma_faults):
    async with (
        messages.listen("localhost", 0) as listener,
        messages.connect("localhost", listener.port) as connection,
    ):
        rdma_faults.overrun(connection)
        with pytest.raises(aiordma.ConnectionLostError):
            await connection.recv()
    async with (
        rpc.Server().listen("localhost", 0) as listener,
        rpc.connect("localhost", listener.port) as client,
    ):
        rdma_faults.fail(client, aiordma.Status.RETRY_EXC_ERR)
        with pytest.raises(aiordma.ConnectionLostError):
            await client.call("anything")
    async with streams.listen("localhost", 0) as listener:
        reader, writer = await streams.open_connection("localhost", listener.port)
        async with listener.accept() as stream:
            assert rdma_faults.held(stream) == rdma_faults.held(writer.transport) == 0
            rdma_faults.cut(writer)
            with pytest.raises(ConnectionResetError):
                await reader.read()


@pytest.mark.anyio
@pytest.mark.one_loop
async def test_a_wrong_fault_is_refused_at_once(qp_pair, rdma_faults):
    qp, _ = qp_pair
    for call, arguments in (
        (Faults, ["soft"]),
        (rdma_faults.cut, [qp_pair]),
        (rdma_faults.set_quirks, ["LATE_EVENT"]),
        (rdma_faults.fail, [qp, "REM_ACCESS_ERR"]),
        (rdma_faults.fail, [qp, 1000]),
        (rdma_faults.release, [qp, -1]),
    ):
        with pytest.raises((TypeError, ValueError)):
            call(*arguments)
