"""SRQs under the soft device's faults and quirks."""

import pytest
from helpers import until
from inside import nic_of

import aiordma
from aiordma._core.srq import srq_state_of
from aiordma._drivers import AsyncEvent
from aiordma.testing import Quirk, connected_pair

pytestmark = [pytest.mark.anyio, pytest.mark.soft, pytest.mark.needs("shared_receive_queues")]


def posted(srq):
    return len(srq_state_of(srq).handle.target.receives)


@pytest.mark.parametrize("quirk", [quirk for quirk in Quirk if quirk is not Quirk.FAILING_ARM])
@pytest.mark.one_loop
async def test_the_rules_hold(rdma_device, rdma_faults, quirk):
    rdma_faults.set_quirks(quirk)
    async with rdma_device.create_srq(depth=4, recv_size=16) as srq:
        async with connected_pair(srq=srq, busy_poll=0) as (a, b):
            for number in range(20):
                await a.send(b"%d" % number)
                assert await b.recv() == b"%d" % number
            a.post_send(bytes(17))
            with pytest.raises(aiordma.CompletionError, match="a receive"):
                await b.recv()
        assert posted(srq) == 4


@pytest.mark.parametrize("is_in_the_cq", [False, True])
async def test_an_aborted_qps_receives_go_back(rdma_device, rdma_faults, is_in_the_cq):
    async with rdma_device.create_srq(depth=4) as srq, connected_pair(srq=srq) as (a, b):
        rdma_faults.hold(b)
        for _ in range(3):
            await a.send(b"never polled")
        assert posted(srq) == 1
        if is_in_the_cq:
            rdma_faults.release(b)
        b.abort()
        assert posted(srq) == 4


@pytest.mark.parametrize("fault", ["its CQ overruns", "it reports an error", "the NIC is removed"])
async def test_a_failed_srq_fails_its_qps_and_takes_no_more(rdma_device, rdma_faults, fault):
    async with rdma_device.create_srq(depth=4) as srq, rdma_device.create_cq() as cq:
        idle = await rdma_device.create_qp(srq=srq)
        other = await rdma_device.create_qp(srq=srq, cq=cq)
        if fault == "its CQ overruns":
            rdma_faults.overrun(other)
        elif fault == "the NIC is removed":
            rdma_faults.remove_device()
        else:
            handle = srq_state_of(srq).handle.target.handle
            nic_of(rdma_device).events.put((AsyncEvent.SRQ_ERR, handle))
        with pytest.raises(aiordma.RdmaError, match="failed"):
            await idle.recv()
        with pytest.raises(aiordma.RdmaError, match="failed"):
            await rdma_device.create_qp(srq=srq)


async def test_a_reader_far_behind_takes_its_messages_without_yielding(rdma_device, anyio_backend):
    async with rdma_device.create_srq(depth=400) as srq, connected_pair(srq=srq) as (a, b):
        for _ in range(400):
            await a.send(b"")
        await until(lambda: b.stats().receives == 400)
        turns = []
        rdma_device._runtime.loop.call_soon(lambda: turns.append(1))
        for _ in range(300):
            await b.recv()
        assert bool(turns) == (anyio_backend == "trio")
