"""The private hooks on which the layers above stand."""

import weakref

import pytest
from helpers import until

import aiordma

pytestmark = pytest.mark.anyio


async def test_a_slice_knows_its_region(rdma_device):
    async with rdma_device.alloc(64) as region:
        assert region._region is region
        assert region[8:][:8]._region is region


async def test_a_listener_tells_of_a_connection_and_of_its_end(rdma_device):
    news = []
    async with aiordma.listen("127.0.0.1", 0) as listener:
        listener._on_news = lambda: news.append((len(listener._ready), listener.closed))
        async with aiordma.connect(listener.host, listener.port):
            await until(lambda: news)
    assert news == [(1, False), (1, True)]


async def test_a_wait_lets_go_of_its_condition_without_the_collector(rdma_device):
    def never():
        return False

    alive = weakref.ref(never)
    assert not await rdma_device._runtime.wait_queue().until(never, seconds=0)
    del never
    assert alive() is None
