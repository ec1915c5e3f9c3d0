"""The plugin, as a user's own pytest run meets it."""

import pytest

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
        cq._port.unacked += 1
"""


def test_both_async_plugins_work_and_leaks_fail(pytester):
    pytester.makepyfile(USERS_TESTS)
    result = pytester.runpytest_subprocess("--rdma-seed=3")
    result.assert_outcomes(passed=5, errors=2)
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
    pytester.runpytest_subprocess("--asyncio-mode=auto").assert_outcomes(passed=1)
    result = pytester.runpytest_subprocess("--asyncio-mode=auto", "--rdma-device=no-such-nic")
    result.assert_outcomes(errors=1)
