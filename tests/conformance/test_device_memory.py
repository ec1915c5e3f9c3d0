"""Memory that the NIC can reach and the CPU cannot, as a GPU's: no path may copy it."""

import ctypes
import mmap

import anyio
import pytest
from helpers import ALL_ACCESS

from aiordma import messages
from aiordma._drivers import view_of
from aiordma.testing import connected_pair

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.parametrize("size", [8, 1000]),  # one would go inline, and one would be staged
]


@pytest.fixture
def out_of_reach(rdma_device, monkeypatch):
    """Gives a region that holds some data for the NIC. At its address the CPU finds zeros."""
    if rdma_device.name.startswith("siw"):
        pytest.skip("siw itself copies a short payload from the caller's address")

    async def register(data):
        pages = mmap.mmap(-1, len(data), flags=mmap.MAP_PRIVATE)
        pages[:] = data
        addr = ctypes.addressof(ctypes.c_char.from_buffer(pages))
        with monkeypatch.context() as patch:  # the soft NIC pins nothing, so it gets a copy
            patch.setattr(
                "aiordma._drivers.soft.memory.view_of",
                lambda *span: memoryview(bytearray(view_of(*span))),
            )
            region = await rdma_device.register_address(
                addr, len(data), owner=pages, access=ALL_ACCESS
            )
        pages.madvise(mmap.MADV_DONTNEED)  # the pinned pages stay with the NIC
        assert pages[:] == bytes(len(data))
        return region

    return register


async def test_the_nic_sends_and_writes_it(qp_pair, out_of_reach, size):
    a, b = qp_pair
    data = b"G" * size
    async with (
        await out_of_reach(data) as region,
        b.device.alloc(size, access=ALL_ACCESS) as target,
    ):
        await a.send(region)
        assert await b.recv() == data
        await a.send([b"head", region])
        assert await b.recv() == b"head" + data
        await a.write(region, target.remote)
        assert target.view == data


async def test_the_nic_receives_and_reads_into_it(rdma_device, out_of_reach, size):
    async with (
        connected_pair(device=rdma_device, recv_size=None) as (a, b),
        await out_of_reach(b"G" * 2 * size) as region,
        rdma_device.alloc(size, access=ALL_ACCESS) as source,
    ):
        pending = b.post_recv(region[:size])
        await a.send(b"s" * size)
        await pending
        source.view[:] = b"r" * size
        await b.read(region[size:], source.remote)
        await a.read(back := bytearray(2 * size), region.remote)
        assert back == b"s" * size + b"r" * size


async def test_a_message_is_read_from_it(rdma_device, out_of_reach, size):
    async with (
        messages.listen("localhost", 0) as listener,
        messages.connect("localhost", listener.port, device=rdma_device) as a,
        listener.accept() as b,
        await out_of_reach(b"G" * size) as region,
        anyio.create_task_group() as tasks,
    ):
        tasks.start_soon(a.send, region)
        assert await b.recv() == b"G" * size
