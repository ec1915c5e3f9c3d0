"""Devices, regions and CQs."""

import ctypes
import gc
import mmap
import threading
import weakref

import anyio
import numpy as np
import pytest
from helpers import ALL_ACCESS, footprint, landed, on_soft, turns

import aiordma
from aiordma import Access
from aiordma._core.pins import _Registrations
from aiordma.testing import connected_pair

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("rdma_device")]


async def test_devices_are_listed_and_wrong_ones_refused(rdma_device):
    listed_as = "soft" if on_soft() else rdma_device.name
    (info,) = [info for info in aiordma.list_devices() if info.name == listed_as]
    assert info.soft == on_soft()
    assert info.ports[0].active
    assert info.gids[1]
    with pytest.raises(aiordma.RdmaError, match="no RDMA device"):
        await aiordma.open_device("no-such-nic")
    with pytest.raises(ValueError, match="no port 9"):
        await aiordma.open_device(port=9)
    with pytest.raises(ValueError, match="no GID 99"):
        await aiordma.open_device(gid_index=99)


async def test_register_never_copies(qp_pair, rdma_device):
    a, _ = qp_pair
    matrix = np.zeros((4, 8), np.float32)
    async with rdma_device.register(matrix, access=ALL_ACCESS) as region:
        assert (len(region), region.addr) == (128, matrix.ctypes.data)
        await a.write(np.ones(8, np.float32), region[32:64].remote)
        await landed(a, region)
    assert matrix.sum(axis=1).tolist() == [0, 8, 0, 0]


async def test_what_cannot_be_registered(rdma_device):
    for buffer, access, error, text in [
        (np.zeros((4, 4)).T, 0, ValueError, "contiguous"),
        (b"frozen", Access.REMOTE_WRITE, ValueError, "read-only"),
        (b"", 0, ValueError, "empty"),
        ("text", 0, TypeError, "bytes-like"),
        (bytearray(1), 1 << 9, ValueError, "unknown flags"),
    ]:
        with pytest.raises(error, match=text):
            await rdma_device.register(buffer, access=access)
    with pytest.raises(aiordma.RdmaError, match="not mapped"):
        await rdma_device.register_address(4096, 4096, owner=None)


async def test_read_only_memory_can_be_sent_and_served(qp_pair, rdma_device):
    a, b = qp_pair
    pages = mmap.mmap(-1, 1 << 16, prot=mmap.PROT_READ)
    async with rdma_device.register(pages, access=Access.REMOTE_READ) as region:
        await a.send(region[:2000])
        assert await b.recv() == bytes(2000)
        back = bytearray(b"xx")
        await a.read(back, region.remote[:2])
        assert back == bytes(2)
        with pytest.raises(ValueError, match="read-only"):
            await a.read(region[:2], region.remote[:2])


async def test_memory_without_a_buffer_keeps_its_owner(qp_pair, rdma_device):
    a, b = qp_pair
    owner = ctypes.create_string_buffer(b"on a GPU", 8)
    alive = weakref.ref(owner)
    async with rdma_device.register_address(ctypes.addressof(owner), 8, owner=owner) as region:
        del owner
        await a.send(region)
        assert await b.recv() == b"on a GPU"
        with pytest.raises(TypeError, match="no view"):
            _ = region.view
        assert alive() is not None
    assert alive() is None


async def test_slices_count_bytes_and_are_not_cut_to_fit(rdma_device):
    async with rdma_device.alloc(100) as region:
        region.view[:] = bytes(range(100))
        assert region[10:20][-3:].view == bytes([17, 18, 19])
        for whole in (region, region.remote):
            for index in (slice(0, 101), slice(5, 4), slice(-101, None)):
                with pytest.raises(ValueError, match="out of range"):
                    whole[index]
            for index in (3, slice(0, 4, 2)):
                with pytest.raises(TypeError, match="slice"):
                    whole[index]
        for offsets, text in [([93], "out of range"), (np.array([-1]), "range"), ([0, 0], "match")]:
            with pytest.raises(ValueError, match=text):
                aiordma.Pages(
                    region, region.remote, local_offsets=offsets, remote_offsets=[0], nbytes=8
                )


async def test_memory_outlives_its_region_and_is_let_go(qp_pair, rdma_device):
    async with rdma_device.alloc(4096) as region:
        view = region.view
        view[0] = 7
    with pytest.raises(aiordma.ClosedError):
        await qp_pair[0].send(region)
    del region
    gc.collect()
    assert view[0] == 7
    growing = bytearray(10)
    async with rdma_device.register(growing):
        with pytest.raises(BufferError):
            growing.clear()
    growing.clear()


async def test_large_memory_is_pinned_and_unpinned_off_the_loop(qp_pair, monkeypatch):
    def note_thread(method):
        def noting(*arguments):
            on_loop.append(threading.get_ident() == loop_thread)
            return method(*arguments)

        return noting

    on_loop, loop_thread = [], threading.get_ident()
    for name in "register", "destroy":
        monkeypatch.setattr(_Registrations, name, note_thread(getattr(_Registrations, name)))
    a, b = qp_pair
    async with b.device.alloc("32MiB", access=ALL_ACCESS) as region:
        await a.read(back := bytearray(len(region)), region.remote)
        back.clear()  # it is no longer exported
    assert on_loop == [False] * 4


async def test_closing_a_region_aborts_only_the_qps_that_use_it(rdma_device, monkeypatch):
    monkeypatch.setattr("aiordma._core.region.CLOSE_SECONDS", 0.01)
    async with (
        connected_pair(device=rdma_device, recv_size=None) as (user, _),
        connected_pair(device=rdma_device) as (a, b),
    ):
        async with rdma_device.alloc(64) as region:
            pending = user.post_recv(region)
            await a.send(region)
        with pytest.raises(aiordma.ConnectionLostError, match="region was closed"):
            await pending
        await a.send(b"well")
        assert [await b.recv(), await b.recv()] == [bytes(64), b"well"]


async def test_a_shared_cq_reserves_or_refuses(rdma_device):
    depths = {"send_depth": 8, "recv_depth": 8}
    async with rdma_device.create_cq(size=32) as cq:
        a, b = await connected_pair(cq=cq, **depths)
        with pytest.raises(ValueError, match="0 of 32 left"):
            await rdma_device.create_qp(cq=cq, **depths)
        await a.send(b"shared")
        assert await b.recv() == b"shared"
        a.abort()
        c = await rdma_device.create_qp(cq=cq, **depths)
    assert b.closed
    assert c.closed


async def test_closing_a_device_closes_what_was_made_on_it():
    async with connected_pair():
        pass
    before = footprint()
    async with aiordma.open_device() as device:
        made = [
            await device.alloc(64, access=ALL_ACCESS),
            await device.create_cq(),
            await device.create_qp(),
            await aiordma.listen("localhost", 0, device=device),
        ]
        made.append(await aiordma.connect("localhost", made[-1].port, device=device))
    assert all(resource.closed for resource in made)
    assert footprint() == before
    with pytest.raises(aiordma.ClosedError):
        await device.alloc(1)


@pytest.mark.parametrize("options", [{}, {"busy_poll": 0}], ids=["default", "never_polling"])
async def test_an_idle_qp_causes_no_wake_ups_after_traffic(monkeypatch, options):
    async with connected_pair(**options) as (a, b):
        for _ in range(50):
            await a.post_send(b"traffic")
            await b.recv()
        await anyio.sleep(0.005)  # the default window is at most 1 ms
        await turns(3)
        loop, scheduled = a._runtime.loop, []
        with monkeypatch.context() as patch:
            for name in ("call_soon", "call_later"):
                patch.setattr(loop, name, lambda *args: scheduled.append(args))
            before = a.cq.stats(), b.cq.stats()
            await anyio.sleep(0.05)  # the time in which nothing may happen
            assert (a.cq.stats(), b.cq.stats()) == before
        assert not scheduled
