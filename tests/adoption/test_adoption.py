"""Borrowing from pyverbs, and giving back."""

import asyncio
import ctypes
import gc
import mmap
import os
import subprocess
import sys
import weakref

import anyio
import anyio.to_thread
import pytest
from helpers import ROOT, footprint, turns

import aiordma
from aiordma.pyverbs import _loans, adopt

pytestmark = [pytest.mark.anyio, pytest.mark.pyverbs, pytest.mark.usefixtures("rdma_device")]


async def take(cq, count):
    entries = []
    while len(entries) < count:
        entries += await cq.poll()
    return {wc.wr_id: wc for wc in entries}


def channel_fds():
    fds = [f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd")]
    return {
        int(os.path.basename(fd))
        for fd in fds
        if os.path.lexists(fd) and "infinibandevent" in os.readlink(fd)
    }


async def test_a_sleeping_poll_is_woken_and_the_acks_balance(program):
    theirs = program.cq()
    a, b = program.pair(theirs)
    async with adopt(theirs, busy_poll=0) as cq:
        for number in range(0, 10, 2):
            await turns(3)  # long enough to arm it
            program.post_recv(b, number)
            program.post_send(a, number + 1, b"hello")
            done = await take(cq, 2)
            wc = done[number]
            assert isinstance(wc, program.WC)
            assert (wc.status, wc.byte_len, wc.qp_num) == (0, 5, b.qp_num)
            assert (wc.opcode, done[number + 1].opcode) == (program.IBV_WC_RECV, 0)
        await turns(3)
        assert cq.events_fetched == cq.events_acked > 0
    theirs.close()


@pytest.mark.one_loop
async def test_a_cq_serves_datagram_qps_with_all_their_fields(program):
    theirs = program.cq()
    a, b = (program.qp(theirs, qp_type=program.IBV_QPT_UD) for _ in range(2))
    route = program.GlobalRoute(dgid=program.context.query_gid(1, 1), sgid_index=1)
    handle = program.AH(program.pd, attr=program.AHAttr(is_global=1, gr=route))
    request = program.SendWR(2, num_sge=1, sg=[program.SGE(program.mr.buf, 4, program.mr.lkey)])
    request.set_wr_ud(handle, b.qp_num, 0)
    with pytest.raises(ValueError, match="Adopt this one's CQ"):
        await adopt(a)
    async with adopt(theirs) as cq:
        program.post_recv(b, 1)
        a.post_send(request)
        wc = (await take(cq, 2))[1]
    assert (wc.src_qp, wc.byte_len, wc.wc_flags & 1) == (a.qp_num, 44, program.IBV_WC_GRH)


async def test_no_completion_is_lost_before_during_or_after(program):
    theirs = program.cq()
    a, b = program.connect(program.qp(), program.qp(theirs))
    for number in range(4):
        program.post_recv(b, number)
    async with adopt(a) as sender:
        await sender.send(b"before")
        async with adopt(b) as qp:
            for _ in range(3):
                await sender.send(b"during")
            pending = qp.post_recv(bytearray(8))
            await sender.send(b"ours")
            assert (await pending).nbytes == 4
    assert [wc.wr_id for wc in await qp.cq.poll(max_entries=1)] == [0]
    async with adopt(theirs) as again:
        assert [wc.wr_id for wc in await again.poll()] == [1, 2, 3]
    with pytest.raises(aiordma.ClosedError):
        await again.poll()


async def test_a_cancelled_poll_loses_nothing_and_closing_wakes_the_rest(program):
    theirs = program.cq()
    a, b = program.connect(program.qp(), program.qp(theirs))

    async def poll_in_vain():
        with pytest.raises(aiordma.ClosedError):
            await cq.poll()

    async with anyio.create_task_group() as outer, adopt(theirs) as cq:
        program.post_recv(b, 7)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(cq.poll)
            await anyio.wait_all_tasks_blocked()
            program.post_send(a, 8)
            tasks.cancel_scope.cancel()
        assert list(await take(cq, 1)) == [7]
        outer.start_soon(poll_in_vain)
        await anyio.wait_all_tasks_blocked()


@pytest.mark.one_loop
async def test_an_idle_qp_goes_back_as_it_came(program):
    before = channel_fds()
    channel = program.CompChannel(program.context)
    [fd] = channel_fds() - before
    theirs = program.CQ(program.context, 256, None, channel)
    a, b = program.pair(theirs)
    program.post_recv(b, 1)  # the program's own work does not count
    resources = footprint()
    async with adopt(a) as qp, adopt(b), adopt(program.mr) as region:
        assert qp.device is region.device
        assert not os.get_blocking(fd)
        await qp.write(b"written", region.remote[100:107])
    assert qp.device.closed
    assert qp.cq.closed
    assert os.get_blocking(fd)
    assert footprint() == resources
    program.post_send(a, 2, b"again")
    assert [wc.status for wc in program.spin(theirs, 2)] == [0, 0]
    assert (program.received(5), program.mr.read(7, 100)) == (b"again", b"written")


@pytest.mark.parametrize("ending", ["aclose", "abort", "cancel"])
async def test_work_in_flight_is_flushed_before_its_memory_goes(program, ending):
    theirs = program.cq()
    a, _ = program.connect(program.qp(theirs), program.qp())
    buffer = bytearray(64)
    qp = await adopt(a, cancel_grace=0)
    program.post_recv(a, 9)
    pending = qp.post_recv(buffer)
    if ending == "cancel":  # the peer has no receive, so this never completes
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(qp.send, bytearray(100_000))
            await turns(5)
            tasks.cancel_scope.cancel()
    elif ending == "aclose":
        await qp.aclose()
    qp.abort()
    assert program.state(a) == program.IBV_QPS_ERR
    with pytest.raises(aiordma.RdmaError):
        await pending
    buffer.clear()  # which fails while anything holds it
    assert theirs.poll(8) == (0, [])
    assert [(wc.wr_id, wc.status) for wc in await qp.cq.poll()] == [(9, 5)]


async def test_cqs_and_channels_are_shared_in_any_order(program):
    first, second = program.cq(), program.cq()
    a, b = program.connect(program.qp(first, second), program.qp(second, first))
    async with adopt(first) as cq, adopt(a, busy_poll=0) as one, adopt(b, busy_poll=0) as other:
        assert cq is one.cq is other.recv_cq
        assert one.recv_cq is other.cq is await adopt(second)
        for thing in (a, first, second):
            with pytest.raises(ValueError, match="adopted already"):
                await adopt(thing)
        pending = other.post_recv(bytearray(8))
        await one.send(b"split")
        assert (await pending).nbytes == 5
        await one.aclose()
        assert not cq.closed
        await other.cq.aclose()
        assert other.closed


@pytest.mark.one_loop
async def test_an_unadopted_cq_on_the_channel_can_still_be_closed(program):
    bystander = program.cq()
    a, b = program.connect(program.qp(), program.qp(bystander))
    bystander.req_notify()
    program.post_recv(b, 1)
    async with adopt(a, busy_poll=0) as qp:
        await qp.send(b"raises an event for the bystander")
        await turns(5)
    assert program.spin(bystander, 1)[0].wr_id == 1
    bystander.close()


@pytest.mark.one_loop
async def test_an_extended_cq(program):
    # CQEX calls add_ref, which pyverbs' own channel hides from Python.
    channel = program.subclass(program.CompChannel, add_ref=lambda *_: None)(program.context)
    with program.CQEX(program.context, program.CqInitAttrEx(256, channel)) as theirs:
        a, b = program.pair(theirs)
        async with adopt(theirs) as cq, adopt(a) as qp:
            program.post_recv(b, 1)
            await qp.send(b"abc")
            assert (await take(cq, 1))[1].byte_len == 3


@pytest.mark.one_loop
async def test_receives_from_an_srq_come_through_poll(program):
    srq = program.SRQ(program.pd, program.SrqInitAttr(program.SrqAttr()))
    a, b = program.connect(program.qp(srq=srq), program.qp(srq=srq))
    with pytest.raises(ValueError, match="SRQ"):
        await adopt(a, recv_size=64)
    async with adopt(a) as sender, adopt(b) as receiver:
        with pytest.raises(ValueError, match="SRQ"):
            receiver.post_recv(bytearray(8))
        program.post_recv(srq, 1)
        await sender.send(b"shared")
        assert program.received((await take(receiver.recv_cq, 1))[1].byte_len) == b"shared"


@pytest.mark.parametrize("connector", ["aiordma", "pyverbs"])
@pytest.mark.one_loop
async def test_a_qp_can_be_connected_after_adoption(program, connector):
    a, b = program.qp(), program.qp(sq_sig_all=1)
    async with adopt(a, recv_size=64) as one, adopt(b) as other:
        with pytest.raises(aiordma.RdmaError, match="not connected"):
            await other.send(b"early")
        if connector == "pyverbs":
            program.connect(a, b)
        else:
            await one.connect(other.address)
            await other.connect(one.address)
        await other.send(b"late")
        assert (await one.recv(), other.mtu) == (b"late", 1024)


@pytest.mark.one_loop
async def test_qps_fit_themselves_to_a_small_cq(program):
    theirs = program.cq(15)
    a, b = program.pair(theirs)
    with pytest.raises(ValueError, match="Make the CQ larger"):
        await adopt(a, send_depth=32)
    with pytest.raises(ValueError, match="QP has only"):
        await adopt(a, recv_depth=1000)
    async with adopt(a) as one, adopt(b), adopt(program.mr) as region:
        async with anyio.create_task_group() as tasks:
            for offset in range(100):
                tasks.start_soon(one.write, b"x", region.remote[offset : offset + 1])
        assert region.view[:100] == b"x" * 100


@pytest.mark.one_loop
async def test_aiordma_makes_its_own_on_the_borrowed_device(program):
    async with adopt(program.mr) as region, adopt(program.cq()) as cq:
        device = region.device
        async with device.create_qp(cq=cq) as one, device.create_qp() as other:
            await one.connect(other.address)
            await other.connect(one.address)
            region.view[:3] = b"abc"
            await one.send(region[:3])
            assert await other.recv() == b"abc"
        with pytest.raises(ValueError, match="no protection domain"):
            await cq.device.alloc(1)
        left_open = await device.alloc(1)
    assert left_open.closed


@pytest.mark.one_loop
async def test_an_mr_of_another_pd_is_refused(program):
    mr = program.MR(program.PD(program.context), 64, 1)
    async with adopt(program.pair()[0]) as qp, adopt(mr) as region:
        with pytest.raises(ValueError, match="another Device"):
            await qp.send(region)


@pytest.mark.one_loop
async def test_a_view_keeps_the_mr_and_unreadable_memory_has_none(program):
    mr = program.MR(program.pd, 64, 1)
    alive = weakref.ref(mr)
    async with adopt(mr) as region:
        view = region.view
    del mr, region
    gc.collect()
    assert alive() is not None
    view[:] = bytes(64)

    memory = mmap.mmap(-1, 4096)
    addr = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    with program.MR(program.pd, 4096, 1, address=addr) as mr:
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(addr), 4096, 0) == 0  # as a GPU's is
        async with adopt(mr) as region:
            with pytest.raises(TypeError, match="no view"):
                region.view  # noqa: B018


@pytest.mark.one_loop
async def test_what_cannot_be_adopted_is_refused_and_leaves_nothing(program):
    closed = [program.qp(), program.cq(), program.MR(program.pd, 64, 1)]
    for thing in closed:
        thing.close()
    deaf, well = program.CQ(program.context, 16), program.cq()
    reset = program.QP(program.pd, program.QPInitAttr(program.IBV_QPT_RC, scq=well, rcq=well))
    cases = [
        *((ValueError, "is closed", thing, {}) for thing in closed),
        (ValueError, "no completion channel", deaf, {}),
        (ValueError, "no completion channel", program.qp(well, deaf), {}),
        (ValueError, "to_init", reset, {}),
        (TypeError, "not PD", program.pd, {}),
        (TypeError, "unknown option 'cq'", program.qp(), {"cq": None}),
        (TypeError, "unknown option", program.mr, {"busy_poll": 0}),
        (ValueError, "busy_poll", well, {"busy_poll": -1}),
    ]
    before = footprint()
    for error, text, thing, options in cases:
        with pytest.raises(error, match=text):
            await adopt(thing, **options)
    assert footprint() == before


@pytest.mark.parametrize("index", [0, 6, 100])
@pytest.mark.one_loop
async def test_a_layout_that_has_changed_is_refused(program, monkeypatch, index):
    """At those places an MR has its PD, the address of its memory, and nothing."""
    monkeypatch.setitem(_loans._KINDS, "MR", (index, *_loans._KINDS["MR"][1:]))
    with pytest.raises(aiordma.RdmaError, match="adopted safely"):
        await adopt(program.mr)


@pytest.mark.one_loop
async def test_a_struct_that_disagrees_with_pyverbs_is_refused(program):
    with pytest.raises(aiordma.RdmaError, match="another lkey"):
        await adopt(program.subclass(program.MR, lkey=0)(program.pd, 64, 1))


@pytest.mark.parametrize("victim", ["qp", "cq", "channel", "mr", "pd", "context"])
@pytest.mark.one_loop
async def test_closing_through_pyverbs_gives_errors_not_crashes(program, victim):
    theirs = program.cq()
    a, _ = program.pair(theirs)
    async with adopt(a) as qp, adopt(program.mr) as region:
        remote = region.remote[:8]
        pending = qp.post_recv(region[8:16])
        await qp.write(region[16:24], remote)
        {"qp": a, "cq": theirs, **vars(program)}[victim].close()
        assert pending.done() == (victim != "mr")
        with pytest.raises(aiordma.RdmaError, match="closed"):
            await qp.write(region[16:24], remote)
    with pytest.raises(aiordma.RdmaError):
        await pending


@pytest.mark.one_loop
async def test_a_close_that_gives_no_warning_is_caught_by_the_guards(program):
    theirs = program.cq()
    a, _ = program.pair(theirs)
    async with adopt(theirs, busy_poll=0) as cq, adopt(a, busy_poll=0) as qp:
        await turns(3)
        await anyio.to_thread.run_sync(theirs.close)  # safe only because the loop is asleep
        for call in (lambda: qp.send(b"x"), cq.poll):
            with pytest.raises(aiordma.ConnectionLostError, match="closed"):
                await call()


@pytest.mark.one_loop
async def test_closing_the_context_under_a_cq_and_an_mr(program):
    async with adopt(program.cq()) as cq, adopt(program.mr) as region:
        await region.device.create_cq()
        program.context.close()
        for call in (cq.poll, region.device.create_cq, region.device.create_qp):
            with pytest.raises(aiordma.RdmaError):
                await call()
        with pytest.raises(aiordma.RdmaError):
            await region.device.alloc(1)
        with pytest.raises(aiordma.ClosedError):
            region.view  # noqa: B018


async def test_a_channel_belongs_to_one_loop_at_a_time(program):
    first, second = program.cq(), program.cq()

    async def adopt_second():
        await (await adopt(second)).aclose()

    async with adopt(first):
        with pytest.raises(aiordma.RdmaError, match="another event loop"):
            await anyio.to_thread.run_sync(asyncio.run, adopt_second())
    await anyio.to_thread.run_sync(asyncio.run, adopt_second())


@pytest.mark.one_loop
async def test_the_examples():
    """In one process, since starting one is what takes the time."""
    code = "import glob, runpy; [runpy.run_path(f) for f in sorted(glob.glob('pyverbs_[123]*'))]"
    output = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT / "examples", text=True)
    assert output.splitlines() == [
        *["received b'hello'"] * 2,
        "read back b'world'",
        "received b'hello'",
    ]
