"""The five completion rules. For each, the engine passes under a quirk where simpler code fails.

The simpler code drives the soft NIC directly, as a C program drives libibverbs.
"""

import asyncio
from contextlib import suppress

import pytest
from bare_verbs import FETCH_ADD, RECV, SEND, WRITE, bare_pair
from helpers import ALL_ACCESS, turns, until
from inside import driver_cq, driver_qp, link_of

import aiordma
from aiordma import Status
from aiordma._core import domain_of, state_of
from aiordma.testing import Quirk, connected_pair

pytestmark = [pytest.mark.anyio, pytest.mark.asyncio_only, pytest.mark.soft]


async def settle():
    await turns(10)  # more than any quirk delays anything


# Rule 1: drain, re-arm, drain again, on every event.


async def test_1_the_engine_rearms_after_an_empty_event(rdma_faults):
    rdma_faults.set_quirks(Quirk.LATE_EVENT)
    async with connected_pair(busy_poll=0) as (a, b):
        with rdma_faults.holding(b):
            await a.send(b"first")
        state_of(
            b.cq
        ).drain()  # a posting task polls inline, and takes the entry ahead of its event
        assert await b.recv() == b"first"
        before = b.cq.stats()
        await settle()
        after = b.cq.stats()
        assert (after.events, after.completions) == (before.events + 1, before.completions)
        await a.send(b"second")
        assert await b.recv() == b"second"


@pytest.mark.parametrize("quirks", [(), (Quirk.LATE_EVENT,)])
async def test_1_arming_once_hangs(rdma_device, rdma_faults, quirks):
    rdma_faults.set_quirks(*quirks)
    async with bare_pair(rdma_device) as (a, b):
        b.cq.arm()
        await b.arrival_from(a)
        b.take_events()
        assert b.cq.poll(8)
        b.cq.arm()  # once; with the quirk, the first event is still on its way
        await settle()
        b.take_events()  # an empty event: the simple code goes back to sleep
        await b.arrival_from(a)
        await settle()
        assert b.is_stranded() == bool(quirks)


# Rule 2: poll after every arm, and never take an event for a particular completion.


@pytest.mark.parametrize("quirk", [Quirk(0), Quirk.EVENT_FOR_UNREAD, Quirk.DEFERRED_ARM])
async def test_2_the_engine_polls_after_arming(rdma_faults, monkeypatch, quirk):
    rdma_faults.set_quirks(quirk)
    async with connected_pair(busy_poll=0) as (a, b):
        with rdma_faults.holding(b):
            for word in (b"first", b"in the gap"):
                await a.send(word)
            arm = driver_cq(b.cq).arm

            def arm_just_too_late():
                rdma_faults.release(b, 1)
                arm()

            monkeypatch.setattr(driver_cq(b.cq), "arm", arm_just_too_late)
            rdma_faults.release(b, 1)
            assert [await b.recv(), await b.recv()] == [b"first", b"in the gap"]
        await settle()
        await a.send(b"third")
        assert await b.recv() == b"third"


@pytest.mark.parametrize("quirks", [(), (Quirk.DEFERRED_ARM,)])
async def test_2_sleeping_straight_after_the_arm_hangs(rdma_device, rdma_faults, quirks):
    rdma_faults.set_quirks(*quirks)
    async with bare_pair(rdma_device) as (a, b):
        b.cq.arm()
        await b.arrival_from(a)
        b.take_events()
        b.cq.poll(8)
        b.cq.arm()
        await b.arrival_from(a)
        await settle()
        assert b.is_stranded() == bool(quirks)


@pytest.mark.parametrize("quirks", [(), (Quirk.EVENT_FOR_UNREAD,)])
async def test_2_an_event_is_not_a_completion(rdma_device, rdma_faults, quirks):
    rdma_faults.set_quirks(*quirks)
    async with bare_pair(rdma_device) as (a, b):
        b.cq.arm()
        await b.arrival_from(a)
        entries_per_event = []
        while b.take_events():  # the textbook order: event, arm, poll "its" entry
            b.cq.arm()
            entries_per_event.append(len(b.cq.poll(1)))
        assert entries_per_event == ([1, 0] if quirks else [1])


# Rule 3: identify a completion by its wr_id alone.


async def test_3_the_engine_tells_a_failed_send_from_a_failed_receive(rdma_faults):
    rdma_faults.set_quirks(Quirk.JUNK_IN_FAILURES)
    async with connected_pair(recv_size=None) as (a, _):
        receives = [a.post_recv(bytearray(1)) for _ in range(2)]
        rdma_faults.fail(a, Status.REM_OP_ERR)
        for pending in (a.post_send(b"x"), *receives):
            with pytest.raises(aiordma.CompletionError, match=r"a send failed \(REM_OP_ERR"):
                await pending
        assert not link_of(a).has_work()
        assert (
            driver_qp(a).qp_num in driver_qp(a)._nic.qps
        )  # flushed, not destroyed after a timeout


@pytest.mark.parametrize("quirks", [(), (Quirk.JUNK_IN_FAILURES,)])
async def test_3_going_by_the_opcode_hangs_the_sender(rdma_device, rdma_faults, quirks):
    rdma_faults.set_quirks(*quirks)
    async with bare_pair(rdma_device) as (a, _):
        a.post(SEND)
        a.qp.to_error()
        ((_, status, opcode, *_),) = a.cq.poll(8)
        assert status == Status.WR_FLUSH_ERR
        wakes_the_sender = not opcode & RECV
        assert wakes_the_sender == (not quirks)


# Rule 4: release ordering for sends.


async def test_4_the_engine_copies_out_and_frees_before_it_publishes(rdma_device, rdma_faults):
    rdma_faults.set_quirks(Quirk.INSTANT_REUSE)
    async with (
        connected_pair(device=rdma_device, send_depth=1, recv_depth=1) as (a, b),
        rdma_device.alloc(8, access=ALL_ACCESS) as counter,
    ):
        count = (16 << 10) // 8 + 100  # once round the staging area, and on
        olds = await asyncio.gather(*(a.fetch_add(counter.remote, 1) for _ in range(count)))
        assert olds == list(range(count))
        buffer = bytearray(20_000)
        async with rdma_device.alloc(20_000, access=ALL_ACCESS) as target:
            await a.write(buffer, target.remote)
        buffer.clear()  # its reference was dropped before we woke
        await a.post_send(b"the one slot is free")
        assert await b.recv() == b"the one slot is free"  # copied out before it was posted again


async def test_4_a_failure_of_unsignaled_work_is_reported(qp_pair, rdma_device, rdma_faults):
    a, _ = qp_pair
    async with rdma_device.alloc(10, access=ALL_ACCESS) as target:
        rdma_faults.fail(a, Status.REM_ACCESS_ERR, nth=4)
        with pytest.raises(aiordma.CompletionError, match="REM_ACCESS_ERR"):
            await a.write_many([(b"x", target.remote[i : i + 1]) for i in range(10)])
        assert target.view == b"xxx" + bytes(7)


@pytest.mark.parametrize("quirks", [(), (Quirk.INSTANT_REUSE,)])
async def test_4_reading_the_slot_after_freeing_it_gives_junk(rdma_device, rdma_faults, quirks):
    rdma_faults.set_quirks(*quirks)
    async with bare_pair(rdma_device) as (a, b):
        b.memory[:8] = b"old word"
        a.post(FETCH_ADD, b)
        await until(lambda: a.cq.poll(1))
        a.post(FETCH_ADD, b)  # the slot is free, and the next in line takes it
        assert (a.memory[:8] == b"old word") == (not quirks)  # only now the woken task looks


async def test_4_a_slot_is_not_free_until_a_completion_is_polled(rdma_device):
    async with bare_pair(rdma_device) as (a, b):
        a.post(WRITE, b, signaled=False)
        a.post(WRITE, b)
        await until(lambda: a.cq.entries)
        with pytest.raises(OSError, match="ibv_post_send"):
            a.post(WRITE, b)
        assert len(a.cq.poll(8)) == 1
        a.post(WRITE, b)
        a.post(WRITE, b)


# Rule 5: destroy a CQ only when every event fetched has been acknowledged.


async def test_5_the_engine_destroys_with_an_event_still_queued(rdma_device, rdma_faults, caplog):
    rdma_faults.set_quirks(Quirk.EVENT_AT_DESTROY)
    queued = domain_of(rdma_device).adapter.channel
    async with rdma_device.create_cq() as cq:
        a, b = await connected_pair(cq=cq, busy_poll=0)
        await a.send(b"x")
        await settle()
        a.abort()
        b.abort()
        assert list(queued.events) == [driver_cq(cq)]
    assert cq.events_fetched == cq.events_acked > 0
    await settle()  # the fd is still readable, and there is nothing to fetch
    assert not caplog.records


@pytest.mark.parametrize("quirks", [(), (Quirk.EVENT_AT_DESTROY,)])
async def test_5_acking_whatever_is_readable_hangs(rdma_device, rdma_faults, quirks):
    rdma_faults.set_quirks(*quirks)
    async with bare_pair(rdma_device) as (a, _):
        a.cq.arm()
        a.destroy_qp()
        if a.channel.events:  # "an event is outstanding, so ack it", without fetching it
            a.cq.ack_event()
        assert a.cq_destroy_would_hang() == bool(quirks)


async def test_5_too_few_acks_hang_too(rdma_device):
    async with bare_pair(rdma_device) as (a, b):
        b.cq.arm()
        await b.arrival_from(a)
        assert b.channel.get_event() is b.cq
        b.destroy_qp()
        assert b.cq_destroy_would_hang()


async def test_a_failing_arm_fails_every_waiter(rdma_faults):
    async with connected_pair(busy_poll=0) as (a, b):
        waiting = asyncio.create_task(b.recv()), asyncio.create_task(b.recv())
        await settle()
        rdma_faults.set_quirks(Quirk.FAILING_ARM)
        with suppress(ConnectionError):
            await a.send(b"last")
        assert await waiting[0] == b"last"
        with pytest.raises(aiordma.ConnectionLostError, match="ibv_req_notify_cq"):
            await waiting[1]
