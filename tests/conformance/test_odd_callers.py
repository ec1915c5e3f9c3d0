"""Code that runs at awkward moments, and objects used in ways that they were not meant for."""

import asyncio
import copy
import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
from helpers import ALL_ACCESS

import aiordma
from aiordma import Access
from aiordma.testing import connected_pair

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("rdma_device")]


async def test_a_qp_closed_while_its_work_is_being_planned(qp_pair, rdma_device):
    a, _ = qp_pair
    async with rdma_device.alloc(8, access=ALL_ACCESS) as region:

        def pairs():
            a.abort()
            yield region, region.remote

        with pytest.raises(aiordma.ClosedError):
            await a.write_many(pairs())
        assert region._uses == 0


@pytest.mark.soft
async def test_a_finalizer_that_polls_in_mid_batch_loses_nothing(rdma_device, rdma_faults):
    class Buffer(bytearray):
        def __del__(self):
            bystander.abort()

    async with (
        rdma_device.create_cq() as cq,
        connected_pair(cq=cq, recv_size=None, recv_depth=40) as (a, b),
    ):
        bystander = await rdma_device.create_qp(cq=cq)
        receives = [b.post_recv(Buffer(1)) for _ in range(40)]
        with rdma_faults.holding(b):
            for _ in receives:
                await a.send(b"x")
        assert [(await pending).nbytes for pending in receives] == [1] * 40
        assert bystander.closed


@pytest.mark.soft
async def test_an_aborted_qp_still_delivers_what_had_arrived(qp_pair, rdma_device, rdma_faults):
    a, b = qp_pair
    region = await rdma_device.alloc(8)
    with rdma_faults.holding(b):
        await a.send(b"arrived")
    b.post_send(region)
    region.abort()
    assert await b.recv() == b"arrived"
    with pytest.raises(aiordma.ConnectionLostError, match="region was closed"):
        await b.recv()


@pytest.mark.needs("write_immediates")
async def test_a_write_with_immediate_is_told_from_a_send(rdma_device):
    async with (
        connected_pair(device=rdma_device, recv_size=None) as (a, b),
        rdma_device.alloc(4, access=ALL_ACCESS) as region,
    ):
        pending = b.post_recv(bytearray(4))
        await a.write(b"1234", region.remote, imm=1)
        assert (await pending).is_write


@pytest.mark.parametrize("verdict", [lambda _: False, lambda _: anyio.sleep(0)])
async def test_a_screen_that_says_no_or_is_async_admits_nobody(verdict):
    async with aiordma.listen("localhost", 0, on_request=verdict) as listener:
        with pytest.raises(aiordma.ConnectError, match="rejected"):
            await aiordma.connect("localhost", listener.port)


@pytest.mark.asyncio_only
async def test_pinning_needs_no_thread_of_the_default_executor(rdma_device):
    loop, release = asyncio.get_running_loop(), threading.Event()
    loop.set_default_executor(ThreadPoolExecutor(1))
    busy = loop.run_in_executor(None, release.wait)
    async with rdma_device.alloc("4MiB") as region:
        assert len(region) == 4 << 20
    release.set()
    await busy


async def test_empty_batches_do_not_starve_the_loop(qp_pair):
    with anyio.move_on_after(0.001) as scope:
        while True:
            await qp_pair[0].write_many([])
    assert scope.cancelled_caught


async def test_a_task_whose_answers_come_at_once_does_not_starve_the_loop(rdma_device):
    """Whether it spins depends on the device; model/test_spin.py makes sure that it does."""
    async with (
        connected_pair(device=rdma_device, busy_poll=1000) as (a, b),
        rdma_device.alloc(8, access=ALL_ACCESS) as region,
    ):
        with anyio.move_on_after(0.01) as scope:
            while True:
                await a.write(b"spinning", region.remote)
        with anyio.move_on_after(0.01) as idle:
            await b.recv()  # and a spin in vain ends long before busy_poll does
    assert scope.cancelled_caught
    assert idle.cancelled_caught


async def test_memory_by_address_is_writable_unless_said(qp_pair, rdma_device):
    a, _ = qp_pair
    owner = ctypes.create_string_buffer(b"abcdefgh", 8)
    where = ctypes.addressof(owner), 8
    async with rdma_device.register_address(
        *where, owner=owner, access=Access.REMOTE_READ
    ) as region:
        await a.read(region[:4], region.remote[4:])
        assert owner.raw == b"efghefgh"
        with pytest.raises(ValueError, match="at most 4 parts"):
            await a.send([region] * 5)
    async with rdma_device.register_address(*where, owner=owner, readonly=True) as region:
        with pytest.raises(ValueError, match="read-only"):
            await a.read(region, region.remote)


async def test_copies_and_hollow_objects_are_refused(qp_pair, rdma_device):
    async with rdma_device.alloc(16) as region:
        for resource in (rdma_device, qp_pair[0], qp_pair[0].cq, region):
            with pytest.raises(TypeError, match="cannot be copied"):
                copy.copy(resource)
        offsets = (ctypes.c_uint32 * 2)(0, 8)
        pages = aiordma.Pages(
            region, region.remote, local_offsets=offsets, remote_offsets=offsets, nbytes=8
        )
        assert len(pages) == 2
    with pytest.raises(TypeError):
        _ = aiordma.RegionSlice.__new__(aiordma.RegionSlice).view
    with pytest.raises(TypeError):
        await aiordma.Pending.__new__(aiordma.Pending)


async def test_a_compiled_method_can_be_a_task_of_its_own(qp_pair):
    a, b = qp_pair
    async with anyio.create_task_group() as group:
        group.start_soon(b.recv)
        group.start_soon(a.send, b"first")
    await a.send(b"second")
    assert await b.recv() == b"second"
