"""The private hooks on which the layers above stand."""

import weakref

import anyio
import pytest
from helpers import until

pytestmark = pytest.mark.anyio


async def test_a_wait_lets_go_of_its_condition_without_the_collector(rdma_device):
    def never():
        return False

    alive = weakref.ref(never)
    assert not await rdma_device._runtime.wait_queue().until(never, seconds=0)
    del never
    assert alive() is None


async def test_a_shielded_wait_outlasts_a_wake_up_that_comes_too_early(rdma_device):
    queue, wake_ups, seen = rdma_device._runtime.wait_queue(), [], []

    async def wait():
        with anyio.CancelScope() as scope:
            scope.cancel()
            try:
                await queue.until(lambda: len(wake_ups) == 2, shield=True)
            finally:
                seen.append(len(wake_ups))

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(wait)
        for _ in range(2):
            await until(lambda: queue or seen)
            wake_ups.append(True)
            queue.wake_all()
    assert seen == [2]
