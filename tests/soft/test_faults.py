"""What the engine and the core make of each fault that the soft device can cause."""

import errno
import itertools
import logging
import os

import anyio
import pytest
from bare_verbs import SEND, bare_pair
from helpers import ALL_ACCESS, footprint, turns, until
from inside import driver_cq, driver_qp, link_of, nic_of

import aiordma
from aiordma import Status
from aiordma._cm import connection as cm
from aiordma._core import Pin
from aiordma._drivers.interface import CmEvent, CmEventType
from aiordma._drivers.soft import cm as soft_cm
from aiordma._drivers.soft import nic as soft_nic
from aiordma.testing import Faults, Quirk, connected_pair

pytestmark = [pytest.mark.anyio, pytest.mark.soft, pytest.mark.usefixtures("rdma_device")]
IMPATIENT = {"ack_timeout": 0.001, "retries": 1}


async def outcomes(calls, then=lambda: None):
    """Start the calls, cause the fault, and collect how each ended."""
    results = {}

    async def run(index, call):
        try:
            results[index] = await call()
        except aiordma.RdmaError as error:
            results[index] = error

    async with anyio.create_task_group() as tasks:
        for index, call in enumerate(calls):
            tasks.start_soon(run, index, call)
        await turns(3)
        then()
    return [results[index] for index in range(len(calls))]


async def test_held_completions_are_released_one_by_one(qp_pair, rdma_faults):
    a, b = qp_pair
    rdma_faults.hold(a)
    first, second = a.post_send(b"1"), a.post_send(b"2")
    assert [await b.recv(), await b.recv()] == [b"1", b"2"]
    await until(lambda: rdma_faults.held(a) == 2)
    rdma_faults.release(a, 1)
    await first
    assert not second.done()
    rdma_faults.release(a)
    await second


async def test_cancelled_zero_copy_work_waits_for_its_completion(rdma_device, rdma_faults):
    async with (
        connected_pair(device=rdma_device, cancel_grace=100) as (a, _),
        rdma_device.alloc(8, access=ALL_ACCESS) as region,
        anyio.create_task_group() as tasks,
    ):
        scope, left = anyio.CancelScope(), anyio.Event()

        async def read():
            with scope:
                await a.read(region[:4], region.remote[4:])
            left.set()

        with rdma_faults.holding(a):
            tasks.start_soon(read)
            await until(lambda: rdma_faults.held(a))
            scope.cancel()
            await turns(20)
            assert not left.is_set()
        await left.wait()
        assert scope.cancelled_caught
        await a.send(b"and the QP is well")


async def test_a_qp_breaks_with_a_full_queue(rdma_faults, caplog):
    async with connected_pair(send_depth=4) as (a, b):
        rdma_faults.fail(a, Status.REM_OP_ERR, nth=3)
        rdma_faults.hold(a)
        results = await outcomes([lambda: a.send(b"x")] * 20, lambda: rdma_faults.release(a))
        assert results.count(None) == 2
        assert {error.status for error in results if error} == {Status.REM_OP_ERR}
        assert [await b.recv(), await b.recv()] == [b"x", b"x"]
    assert not caplog.records


async def test_an_exception_in_mid_drain_spares_the_rest(
    rdma_device, rdma_faults, monkeypatch, caplog
):
    def destroy_and_raise(self):
        destroy(self)
        raise KeyError("in mid-drain")

    destroy = Pin.destroy
    async with connected_pair(recv_size=20_000) as (a, _):
        with rdma_faults.holding(a):
            posted = [a.post_send(bytes(size)) for size in (1, 20_000, 1)]
            await until(lambda: rdma_faults.held(a) == 3)
        with monkeypatch.context() as patch:
            patch.setattr(Pin, "destroy", destroy_and_raise)
            assert [(await pending).nbytes for pending in posted] == [1, 20_000, 1]
        assert "in mid-drain" in caplog.text
        await a.send(b"well")


async def test_a_cq_overrun_fails_its_qps_and_no_others(rdma_device, rdma_faults):
    async with (
        rdma_device.create_cq() as cq,
        connected_pair(cq=cq) as (a, b),
        connected_pair() as (c, d),
    ):
        for error in await outcomes([a.recv, b.recv], lambda: rdma_faults.overrun(a)):
            assert "CQ overran" in str(error)
        with pytest.raises(aiordma.RdmaError, match="CQ has failed"):
            await rdma_device.create_qp(cq=cq)
        await c.send(b"apart")
        assert await d.recv() == b"apart"
    assert cq.events_fetched == cq.events_acked


async def test_completions_that_never_come_do_not_strand_a_waiter(rdma_faults):
    async with connected_pair() as (a, b):
        rdma_faults.hold(a)
        for error in await outcomes([a.recv, lambda: a.send(b"x")], b.abort):
            assert isinstance(error, aiordma.PeerClosedError)


async def test_a_cut_is_noticed_by_both_and_silence_by_a_sender(rdma_faults):
    async with connected_pair() as (a, b):
        for error in await outcomes([a.recv, b.recv], lambda: rdma_faults.cut(a)):
            assert isinstance(error, aiordma.PeerClosedError)
    async with connected_pair(**IMPATIENT) as (a, b):
        rdma_faults.silence(a)
        with pytest.raises(aiordma.ConnectionLostError):
            await a.send(b"lost")
        a.abort()
        await turns(20)
        assert link_of(b).error is None
        with pytest.raises(aiordma.ConnectionLostError):
            await b.send(b"lost")


async def test_a_removed_device_fails_all_and_is_let_go(rdma_device, rdma_faults):
    nic = nic_of(rdma_device)
    async with (
        connected_pair(device=rdma_device, recv_size=None) as (a, _),
        connected_pair() as (c, d),
        rdma_device.alloc(64) as region,
        aiordma.listen("localhost", 0, device=rdma_device) as listener,
    ):
        await c.send(b"arrived")
        calls = [lambda: a.send(region), c.recv, listener.accept]
        for error in await outcomes(calls, rdma_faults.remove_device):
            assert isinstance(error, aiordma.ConnectionLostError)
            assert "removed" in str(error)
        assert (nic.locked.used, nic.qps, nic.events.fd) == (0, {}, -1)
        assert await d.recv() == b"arrived"
        with pytest.raises(aiordma.ConnectionLostError, match="removed"):
            await rdma_device.alloc(1)
    async with connected_pair() as (a, b):
        await a.send(b"it is back")
        assert await b.recv() == b"it is back"


async def test_transfers_past_the_message_limit_are_split_and_sends_refused(rdma_faults):
    rdma_faults.limit_message_size(1000)
    data = os.urandom(50_001)
    async with (
        connected_pair(send_depth=8) as (a, b),
        b.device.alloc(len(data), access=ALL_ACCESS) as region,
    ):
        await a.write([data[:700], data[700:1500], data[1500:]], region.remote, imm=1)
        assert (await b.recv_message()).imm == 1
        assert region.view == data
        assert b.stats().receives == 1
        back = bytearray(len(data))
        await a.read(back, region.remote)
        assert back == data
        with pytest.raises(ValueError, match="1001 bytes is past the port's limit of 1000"):
            await a.send(data[:1001])


async def test_low_locked_memory_gives_size_limit_and_cure(rdma_device, rdma_faults):
    rdma_faults.limit_locked_memory("64k")
    with pytest.raises(aiordma.RdmaError, match=r"196608 bytes.*65536 bytes.*ulimit -l"):
        await rdma_device.create_qp()
    assert nic_of(rdma_device).locked.used == 0
    async with connected_pair(send_depth=8, recv_depth=4, recv_size=512) as (a, b):
        with pytest.raises(aiordma.RdmaError, match=r"100000 bytes.*65536 bytes"):
            await a.send(bytes(100_000))
        await a.send(b"small ones fit")
        assert await b.recv() == b"small ones fit"


async def test_each_step_of_connect_and_accept_fails_in_turn(rdma_device, monkeypatch):
    countdown = 0

    def failing(function):
        def step(*args):
            nonlocal countdown
            countdown -= 1
            if countdown == 0:
                raise OSError(errno.ENOMEM, function.__name__)
            return function(*args)

        return step

    for owner, names in [
        (soft_nic.SoftContext, "alloc_pd create_cq query_port"),
        (soft_nic.SoftPd, "register create_qp"),
        (soft_cm.SoftCmChannel, "create_id"),
        (soft_cm.SoftCmId, "resolve_address resolve_route connect attach accept establish"),
    ]:
        for name in names.split():
            monkeypatch.setattr(owner, name, failing(getattr(owner, name)))
    failures = set()
    async with aiordma.listen("127.0.0.1", 0) as listener:
        before = footprint(), set(rdma_device._runtime.resources)
        for nth in itertools.count(1):
            countdown = nth
            try:
                async with aiordma.connect("127.0.0.1", listener.port) as a, listener.accept() as b:
                    await a.send(b"through")
                    assert await b.recv() == b"through"
            except aiordma.RdmaError as error:
                failures.add(str(error))
            await until(
                lambda: (
                    not listener._listener.acceptor._handshakes
                    and not listener._listener._ids[0].raw._tcp_listener._strangers
                )
            )
            await until(lambda: (footprint(), set(rdma_device._runtime.resources)) == before)
            assert nic_of(rdma_device).locked.used == 0
            if countdown > 0:
                break
    assert len(failures) >= 10
    assert any("lacks the resources" in failure for failure in failures)


ENDINGS = [CmEventType(kind) for kind in cm.ENDINGS if kind != CmEventType.DEVICE_REMOVAL]


@pytest.mark.one_loop
@pytest.mark.parametrize("state", [state for state in cm.State if state is not cm.State.ENDED])
async def test_each_cm_event_in_each_state(monkeypatch, state, caplog):
    """The event arrives as the state is entered. A bystander shares the channel."""
    stray, injected = None, []

    def enter(self, name, value):
        object.__setattr__(self, name, value)
        if name == "state" and value is state and stray is not None and not injected:
            injected.append(self)
            self.id.raw._channel.events.appendleft(CmEvent(stray, self.id.raw))
            os.eventfd_write(self.id.raw._channel.fd, 1)

    async with connected_pair() as (c, d), aiordma.listen("127.0.0.1", 0) as listener:
        monkeypatch.setattr(cm.CmConnection, "__setattr__", enter, raising=False)
        for kind in [*CmEventType, 99]:
            if kind == CmEventType.DEVICE_REMOVAL or (state, kind) in cm._STEPS:
                continue
            stray = kind
            injected.clear()
            try:
                async with aiordma.connect("127.0.0.1", listener.port) as a:
                    await a.send(b"x")
                    if kind in ENDINGS:
                        await a.recv()
            except ConnectionError:
                assert kind in ENDINGS
            assert injected
            await until(lambda: not listener._listener.acceptor._handshakes)
            while listener._listener.acceptor._ready:
                (await listener.accept()).abort()
            # A late event for the id that has just closed.
            channel = injected[0].id.raw._channel
            channel.put(CmEvent(CmEventType.DISCONNECTED, injected[0].id.raw))
            await c.send(b"untouched")
            assert await d.recv() == b"untouched"
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]


async def test_a_rejection_after_the_handshake_is_the_peers_close(monkeypatch):
    """The kernel sends one if the server closes before it has seen the client's confirmation."""
    ids, establish = [], soft_cm.SoftCmId.establish
    monkeypatch.setattr(soft_cm.SoftCmId, "establish", lambda id: ids.append(id) or establish(id))
    async with (
        aiordma.listen("127.0.0.1", 0) as listener,
        aiordma.connect("127.0.0.1", listener.port) as client,
    ):
        ids[0]._report(CmEventType.REJECTED, cm.REJECTED_BY_PEER)
        with pytest.raises(aiordma.PeerClosedError):
            await client.recv()


async def test_a_stale_completion_matches_no_new_work(rdma_device, rdma_faults):
    async with rdma_device.create_cq() as cq:
        async with connected_pair(cq=cq) as (a, _):
            rdma_faults.hold(a)
            a.post_send(b"old")
            await until(lambda: rdma_faults.held(a))
            ((_, stale),) = driver_qp(a)._withheld
            a.abort()
        async with connected_pair(cq=cq) as (a, _):
            with rdma_faults.holding(a):
                pending = a.post_send(b"new, with the same sequence number")
                driver_cq(cq).add(stale)  # as Soft-RoCE leaves them
                await until(lambda: not driver_cq(cq).entries)
                assert not pending.done()
            await pending


async def test_a_seed_is_printed_and_changes_no_result(qp_pair, rdma_faults, capsys):
    a, b = qp_pair
    assert rdma_faults.vary_timing(7) == 7
    assert "seed 7" in capsys.readouterr().out
    rdma_faults.set_quirks(~Quirk.FAILING_ARM)
    posted = [a.post_send(bytes([number])) for number in range(100)]
    assert [(await b.recv())[0] for _ in posted] == list(range(100))
    await posted[-1]
    with pytest.raises(ValueError, match="SUCCESS"):
        Faults(a.device).fail(a, Status.SUCCESS)


async def test_the_device_enforces_what_hardware_does(rdma_device):
    async with bare_pair(rdma_device) as (a, b):
        b.cq.arm()
        with pytest.raises(OSError, match="already"):
            b.cq.arm()
        await b.arrival_from(a)
        os.eventfd_read(b.channel.fd)  # behind the provider's back, so the next arm is lost
        b.cq.poll(8)
        b.cq.arm()
        await b.arrival_from(a)
        assert b.is_stranded()

        b.take_events()
        b.cq.poll(8)
        b.cq.arm()
        b.qp.post_recv(0, b.sges)
        b.qp.to_error()
        assert b.is_stranded()  # flush entries raise no event
        b.destroy_qp()
        assert not b.cq.entries  # and go with their QP

        with pytest.raises(OSError, match="Invalid"):
            a.qp.post_send(0, SEND, 0, a.sges * 2, 0, (0, 0, 0, 0))
        for _ in range(9):
            a.qp.post_recv(0, a.sges)
        a.qp.to_error()
        assert (0, a.cq.handle) in nic_of(rdma_device).events.events  # an overrun
