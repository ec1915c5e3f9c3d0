"""Peers that die, stall, lie or are not who they should be."""

import time
from contextlib import suppress

import anyio
import pytest
from by_hand import begin, frame, knock, raw_client, read_to_the_end
from helpers import PYTHON, child, footprint, until

import aiordma
from aiordma import ConnectError, ConnectionLostError, RdmaError, RemoteRegion, messages
from aiordma._pipe import wire
from aiordma._pipe.handshake import greeting

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("rdma_device")]

DOOMED_PEER = """
import asyncio, os, signal, sys, aiordma

async def main():
    conn = await aiordma.messages.connect(sys.argv[1], int(sys.argv[2]))
    await conn.send(b"still here")
    await conn.recv()
    os.kill(os.getpid(), getattr(signal, sys.argv[3]))

asyncio.run(main())
"""


def listen(**options):
    return messages.listen("127.0.0.1", 0, **options)


async def assert_serves(listener, **options):
    async with (
        messages.connect(listener.host, listener.port, **options) as a,
        listener.accept() as b,
    ):
        await a.send(b"well")
        assert await b.recv() == b"well"


async def expect_loss(call, text):
    with pytest.raises(ConnectionLostError, match=text):
        await call()


@pytest.mark.one_loop
@pytest.mark.parametrize(
    ("signal", "keepalive", "text"), [("SIGKILL", None, "lost"), ("SIGSTOP", 1, "keepalive=1")]
)
async def test_a_killed_or_stopped_peer_is_lost(signal, keepalive, text):
    async with (
        listen(keepalive=keepalive) as listener,
        child(*PYTHON, "-c", DOOMED_PEER, listener.host, listener.port, signal),
        listener.accept() as conn,
    ):
        assert await conn.recv() == b"still here"
        await conn.send(b"go")
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(expect_loss, conn.recv, text)
            tasks.start_soon(expect_loss, lambda: conn.send(bytes(100_000)), text)
        assert conn.stats().pinned_bytes == conn._pipe._link.pinned_bytes


@pytest.mark.soft
async def test_a_silent_link_is_lost_at_both_ends(pair, rdma_faults):
    async with pair(keepalive=0.3) as ends, anyio.create_task_group() as tasks:
        rdma_faults.silence(ends[0])
        for end in ends:
            tasks.start_soon(expect_loss, end.recv, "lost")


@pytest.mark.soft
async def test_closing_on_a_silent_link_is_bounded(pair, rdma_faults, monkeypatch):
    monkeypatch.setattr("aiordma._pipe.pipe.FLUSH_SECONDS", 0.01)
    async with pair(keepalive=None, ack_timeout=1000) as (a, b):
        rdma_faults.silence(a)
        await a.send(b"never acknowledged")
        with anyio.fail_after(5):  # the NIC's retries alone would take far longer
            await a.aclose()
        b.abort()


@pytest.mark.soft
async def test_a_cut_delivers_what_arrived_whole_and_no_more(pair, rdma_faults):
    async with pair() as (a, b), anyio.create_task_group() as tasks:
        await a.send(bytes(5000))
        tasks.start_soon(expect_loss, lambda: a.send(bytes(100_000)), "lost")
        await until(lambda: len(b._pipe._protocol.inbox) == 2)
        rdma_faults.cut(a)
        assert await b.recv() == bytes(5000)
        await expect_loss(b.recv, "lost")


@pytest.mark.soft
async def test_a_removed_device_fails_every_waiter(rdma_device, rdma_faults):
    async with (
        listen(device=rdma_device) as listener,
        messages.connect(listener.host, listener.port) as a,
        listener.accept(),
        anyio.create_task_group() as tasks,
    ):
        tasks.start_soon(expect_loss, a.recv, "lost")
        tasks.start_soon(expect_loss, listener.accept, "removed")
        rdma_faults.remove_device()


@pytest.mark.soft
async def test_keepalive_outlasts_idleness_and_our_own_blocked_loop(pair):
    async with pair(keepalive=0.3, server={"keepalive": None}) as (a, b):
        await until(lambda: a._pipe._protocol._awaits_pong)
        time.sleep(0.35)
        pings = a._pipe._protocol.frames_sent
        await until(lambda: a._pipe._protocol.frames_sent >= pings + 2 or a._pipe.error)
        await a.send(b"alive")
        assert await b.recv() == b"alive"


async def test_secrets(caplog):
    async with listen(secret="sesame") as listener:
        for secret, text in (b"barley", "secrets differ"), (None, "only one end has a secret"):
            with pytest.raises(ConnectError, match=text):
                await messages.connect(listener.host, listener.port, secret=secret)
            await until(lambda: not listener._listener.acceptor._handshakes)
            assert text in caplog.text
        assert not listener._listener.acceptor._ready
        await assert_serves(listener, secret=b"sesame")
    async with listen() as listener:
        with pytest.raises(ConnectError, match="only one end has a secret"):
            await messages.connect(listener.host, listener.port, secret="sesame")


async def test_a_plain_qp_is_refused_at_either_end():
    async with listen() as ours, aiordma.listen("127.0.0.1", 0) as plain:
        with pytest.raises(ConnectError, match=r"speaks aiordma\.messages"):
            await aiordma.connect(ours.host, ours.port)
        with pytest.raises(ConnectError, match=r"speaks aiordma\.messages"):
            await messages.connect(plain.host, plain.port)


async def test_a_server_that_never_says_hello_meets_the_deadline():
    async with aiordma.listen("127.0.0.1", 0, private_data=greeting("messages")) as mute:
        with pytest.raises(ConnectError, match="connect_timeout"):
            await messages.connect(mute.host, mute.port, connect_timeout=0.1)


async def test_handshakes_run_side_by_side_and_are_bounded():
    async with listen(backlog=2, handshake_timeout=100) as listener, knock(listener):
        await assert_serves(listener)
        async with knock(listener):
            with pytest.raises(ConnectError, match="backlog"):
                await messages.connect(listener.host, listener.port)
        await until(lambda: listener._listener.waiting == 1)
        async with knock(listener) as qp:
            await qp.send(b"GET / HTTP/1.1\r\n")
            assert b"not a hello" in await qp.recv()
        await until(lambda: listener._listener.waiting == 1)
        await assert_serves(listener)


async def test_a_client_that_never_says_hello_is_dropped(caplog):
    async with listen(handshake_timeout=0.05) as listener, knock(listener) as qp:
        assert await read_to_the_end(qp) == []
    assert "no handshake in 0.05 seconds" in caplog.text


async def test_a_liar_loses_only_its_own_connection():
    nowhere = RemoteRegion(addr=4096, length=50_000, rkey=0x1234).to_bytes()
    async with listen(max_size="1M") as listener:
        await assert_serves(listener)
        before = footprint()
        for frames, text in [
            ([b"\xff\0garbage"], "unknown kind"),
            ([frame(wire.CREDIT, credits=200)], "more credits"),
            ([begin(1 << 60)], "max_size"),
            ([begin(50_000), frame(wire.OFFER, nowhere)], "rkey"),
            ([bytes(wire.SLOT_BYTES + 1)], "lost"),
        ]:
            async with raw_client(listener) as qp, listener.accept() as conn:
                with suppress(RdmaError):
                    for one in frames:
                        await qp.send(one)
                await expect_loss(conn.recv, text)
        await assert_serves(listener)
        assert footprint() == before


async def test_a_flood_without_credit_is_cut_off():
    async with listen() as listener, raw_client(listener) as qp, listener.accept() as conn:
        with suppress(RdmaError):
            for _ in range(wire.WINDOW + 1):
                await qp.send(frame(wire.WHOLE, b"x"))
        await read_to_the_end(qp)
        assert len(conn._pipe._protocol.inbox) == wire.WINDOW
        await expect_loss(lambda: conn.send(b""), "no credit")


@pytest.mark.one_loop
@pytest.mark.needs("rnr_retries")
async def test_a_peer_that_asks_and_never_reads_is_cut_off():
    async with (
        listen(send_depth=4) as listener,
        raw_client(listener, recv_depth=1, rnr_delay=0.1) as qp,
        listener.accept() as conn,
    ):
        with suppress(RdmaError):
            for _ in range(600):
                await qp.send(frame(wire.PING))
        await expect_loss(conn.recv, "does not receive")


@pytest.mark.soft
async def test_the_listener_survives_each_allocation_failing(rdma_device, rdma_faults):
    resources = rdma_device._runtime.resources
    async with listen() as listener:
        count, errors = len(resources), set()
        for limit in range(0, 1 << 20, 4096):
            rdma_faults.limit_locked_memory(limit)
            try:
                await assert_serves(listener)
                break
            except RdmaError as error:
                errors.add(type(error))
            await until(lambda: len(resources) == count)
        else:
            pytest.fail("no limit was enough")
        assert errors == {RdmaError, ConnectError}  # the client's own lack, then the server's


@pytest.mark.parametrize("how", ["abort", "aclose"])
@pytest.mark.parametrize("state", ["offered", "pinned", "in line"])
async def test_closing_a_region_ends_its_send(pair, state, how):
    async def send(data):
        try:
            await a.send(data)
        except aiordma.RdmaError as error:
            errors.append(error)

    errors = []
    access = aiordma.Access(0) if state == "pinned" else aiordma.Access.REMOTE_READ
    async with pair(cancel_grace=100) as (a, b), anyio.create_task_group() as tasks:
        region = await a.device.alloc("1MiB", access=access)
        for data in [bytes(99_000), region] if state == "in line" else [region]:
            tasks.start_soon(send, data)
            await b.next_size()
            await anyio.wait_all_tasks_blocked()
        region.abort() if how == "abort" else await region.aclose()
        await until(lambda: errors)
        assert "region was closed" in str(errors[0])
        assert a.connected == (state != "offered")  # only then could the peer be reading it
        if state == "in line":
            assert await b.recv() == bytes(99_000)


@pytest.mark.one_loop
@pytest.mark.soft
async def test_a_forked_child_starts_with_the_whole_pinning_budget():
    script = """if True:
        import asyncio, os, threading, aiordma
        from aiordma import messages

        async def offers(then):
            async with aiordma.open_device() as device:
                aiordma.testing.Faults(device).limit_locked_memory("8MiB")
                listener, ends = await messages.listen("localhost", 0), []
                for _ in range(2):  # two pieces of 1 MiB each take up the budget
                    a = await messages.connect("localhost", listener.port)
                    b = await listener.accept()
                    ends.append((a, asyncio.create_task(a.send(bytes(4 << 20)))))
                    await b.next_size()
                print(sum(a.stats().pinned_bytes for a, _ in ends) >> 20, flush=True)
                then()
                os._exit(0)

        def fork():
            if os.fork() == 0:
                thread = threading.Thread(target=asyncio.run, args=[offers(lambda: None)])
                thread.start(); thread.join()
            os.wait()

        asyncio.run(offers(fork))
    """
    result = await anyio.run_process([*PYTHON, "-c", script], stderr=None)
    assert result.stdout.split() == [b"4", b"4"]
