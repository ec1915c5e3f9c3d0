"""Connecting through rdma_cm and by hand, and closing."""

import asyncio
import logging
import pickle
from contextlib import AsyncExitStack, suppress

import anyio
import pytest
from helpers import ALL_ACCESS, capabilities, footprint, has_ipv6, landed, on_soft, refusal_of

import aiordma
from aiordma import QPAddress, RemoteRegion
from aiordma.testing import connected_pair

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("rdma_device")]


def room_for(messages):
    """A `recv_depth` that is too small for them, if a sender on this device waits."""
    return messages // 4 if capabilities().rnr_retries else messages


async def exchange(a, b):
    await a.send(b"ping")
    assert await b.recv() == b"ping"
    await b.send(b"pong")
    assert await a.recv() == b"pong"


@pytest.mark.parametrize(
    ("bind", "dial"),
    [
        ("localhost", "localhost"),
        ("0.0.0.0", "127.0.0.1"),
        (None, "localhost"),
        ("::", "::1"),
        ("::1", "[::1]"),
    ],
)
async def test_hosts_as_people_type_them(bind, dial):
    if ":" in dial and not has_ipv6():
        pytest.skip("this host has no IPv6")
    async with (
        aiordma.listen(bind, 0) as listener,
        aiordma.connect(dial, listener.port) as client,
        listener.accept() as server,
    ):
        assert client.peer.port == server.local.port == listener.port != 0
        assert server.peer.port == client.local.port
        assert (":" in client.peer.host) == (":" in dial)
        await exchange(client, server)


async def test_private_data_goes_both_ways_zero_padded():
    async with (
        aiordma.listen("localhost", 0, private_data=b"S" * 196) as listener,
        aiordma.connect("localhost", listener.port, private_data=b"hello") as client,
        listener.accept() as server,
    ):
        assert server.private_data == b"hello".ljust(56, b"\0")
        assert client.private_data == b"S" * 196
    with pytest.raises(ValueError, match="at most 56"):
        await aiordma.connect("localhost", 1, private_data=bytes(57))


async def test_on_request_accepts_rejects_and_may_fail(caplog):
    def screen(request):
        word = request.private_data.rstrip(b"\0")
        if word == b"friend":
            request.accept(b"welcome")
        elif word == b"foe":
            request.reject(b"go away")
        else:
            raise {b"": KeyError, b"value": ValueError, b"rdma": aiordma.RdmaError}[word]

    async with aiordma.listen("localhost", 0, on_request=screen) as listener:
        with pytest.raises(aiordma.ConnectError, match="rejected") as caught:
            await aiordma.connect("localhost", listener.port, private_data=b"foe")
        assert caught.value.private_data.rstrip(b"\0") == b"go away"
        for word in b"", b"value", b"rdma":
            with pytest.raises(aiordma.ConnectError, match="met an error"):
                await aiordma.connect("localhost", listener.port, private_data=word)
        assert "KeyError" in caplog.text
        async with aiordma.connect("localhost", listener.port, private_data=b"friend") as client:
            assert client.private_data.startswith(b"welcome\0")


async def test_a_refused_connection_names_cause_and_cure():
    async with aiordma.listen("localhost", 0) as listener:
        with pytest.raises(aiordma.RdmaError, match="Another listener has that port"):
            await aiordma.listen("localhost", listener.port)
    with pytest.raises(aiordma.ConnectError, match=r"nothing listens there.*Start the server"):
        await aiordma.connect("127.0.0.1", listener.port)
    with pytest.raises(aiordma.ConnectError, match="cannot resolve"):
        await aiordma.connect("x" * 300, 1)  # too long to be looked up


async def test_the_backlog_holds_early_clients_and_what_they_sent():
    async with aiordma.listen("localhost", 0, backlog=2) as listener:
        for word in (b"first", b"second"):
            async with aiordma.connect("localhost", listener.port) as client:
                await client.send(word)
        with pytest.raises(aiordma.ConnectError, match="backlog is full"):
            await aiordma.connect("localhost", listener.port)
        for word in (b"first", b"second"):
            async with await anext(listener) as server:
                assert await server.recv() == word
                with pytest.raises(aiordma.PeerClosedError):
                    await server.recv()
                with pytest.raises(aiordma.PeerClosedError):
                    await server.send(b"too late")


async def test_accepted_connections_outlive_the_listener_and_others_do_not():
    async with AsyncExitStack() as stack, anyio.create_task_group() as tasks:
        listener = await aiordma.listen("localhost", 0)
        client = await stack.enter_async_context(aiordma.connect("localhost", listener.port))
        server = await stack.enter_async_context(listener.accept())
        ignored = await stack.enter_async_context(aiordma.connect("localhost", listener.port))
        await ignored.send(b"")
        listener.abort()
        assert [qp async for qp in listener] == []
        with pytest.raises(aiordma.ClosedError):
            await listener.accept()
        with pytest.raises(aiordma.PeerClosedError):
            await ignored.recv()
        tasks.start_soon(exchange, client, server)


async def test_closing_wakes_waiters_and_sends_what_was_posted():
    async def expect_closed(qp):
        with pytest.raises(aiordma.ClosedError):
            await qp.recv()

    async with connected_pair() as (a, b), anyio.create_task_group() as tasks:
        tasks.start_soon(expect_closed, a)
        for number in range(20):
            a.post_send(bytes([number]))
        await a.aclose()
        await a.aclose()
        assert a.closed
        assert a.device.closed
        assert [await b.recv() for _ in range(20)] == [bytes([n]) for n in range(20)]
        with pytest.raises(aiordma.ClosedError):
            await a.send(b"")


async def test_a_device_of_its_own_keeps_other_peers_out():
    async with (
        connected_pair() as (a, b),
        connected_pair() as (stranger, _),
        b.device.alloc(64, access=ALL_ACCESS) as region,
    ):
        with pytest.raises(ValueError, match="another Device"):
            await a.send(region)
        await refusal_of(stranger, stranger.write(b"x" * 64, region.remote), "rkey")
        await a.write(b"y" * 64, region.remote)
        await landed(a, region)
        assert region.view == b"y" * 64


@pytest.mark.needs("connects_by_hand")
async def test_by_hand_with_posted_receives(rdma_device):
    async with (
        rdma_device.create_cq() as cq,
        rdma_device.create_qp(cq=cq, recv_size=None, recv_depth=3) as a,
        rdma_device.create_qp(cq=cq) as b,
        rdma_device.alloc("4k") as region,
    ):
        plain = bytearray(5)
        first = a.post_recv(region[:100])
        second = a.post_recv([region[100:102], plain])
        last = a.post_recv([])
        with pytest.raises(aiordma.QueueFullError):
            a.post_recv(region)
        with pytest.raises(aiordma.RdmaError, match="not connected"):
            await b.send(b"early")
        await a.connect(QPAddress.from_bytes(b.address.to_bytes()))
        await b.connect(pickle.loads(pickle.dumps(a.address)))
        await b.send(b"one", imm=1)
        await b.send(b"scatter")
        done = await first
        assert (done.nbytes, done.imm, region.view[:3]) == (3, 1, b"one")
        assert ((await second).imm, region.view[100:102], plain) == (None, b"sc", b"atter")
        assert not done.is_write
        await a.send(b"back")
        assert await b.recv() == b"back"
        with pytest.raises(ValueError, match="post_recv"):
            await a.recv()
        with pytest.raises(ValueError, match="recv_size=None"):
            b.post_recv(region)
        await a.aclose()
        with pytest.raises(aiordma.ClosedError):
            await last
    assert cq.events_fetched == cq.events_acked


@pytest.mark.needs("connects_by_hand")
async def test_a_peer_that_is_gone_is_not_a_timeout(rdma_device):
    async with rdma_device.create_qp(ack_timeout=0.01) as a:
        async with rdma_device.create_qp() as b:
            await a.connect(b.address)
        with pytest.raises(aiordma.ConnectionLostError, match="did not answer"):
            await a.send(b"anyone?")


@pytest.mark.needs("rnr_retries")
async def test_receiver_not_ready_can_be_an_error():
    async with connected_pair(recv_size=None, rnr_retries=1) as (a, _):
        with pytest.raises(aiordma.CompletionError, match="no receive posted") as caught:
            await a.send(b"x")
        assert caught.value.status is aiordma.Status.RNR_RETRY_EXC_ERR


@pytest.mark.asyncio_only
async def test_a_full_send_queue_keeps_callers_in_order():
    sizes = [8, 100_000, 8, 4000, 5 << 20, 8] * 2
    async with connected_pair(send_depth=2, recv_size=None) as (a, b):
        buffers = [bytearray(size) for size in sizes]
        posted = [b.post_recv(buffer) for buffer in buffers]
        await asyncio.gather(*(a.send(bytes([i]) * size) for i, size in enumerate(sizes)))
        assert [(await pending).nbytes for pending in posted] == sizes
        assert [buffer[0] for buffer in buffers] == list(range(len(sizes)))
        assert a.stats().slot_waits


@pytest.mark.needs("rnr_retries")
async def test_post_send_refuses_when_the_queue_is_full():
    async with connected_pair(send_depth=2, recv_size=None) as (a, _):
        a.post_send(b"no receive is posted")
        a.post_send(b"so these stay")
        with pytest.raises(aiordma.QueueFullError):
            a.post_send(b"")
        a.abort()


async def test_post_send_fills_every_slot_whatever_the_size():
    async with connected_pair(recv_depth=room_for(128)) as (a, b):
        posted = [a.post_send(bytes([n]) * 4096) for n in range(128)]
        assert [await b.recv() for _ in posted] == [bytes([n]) * 4096 for n in range(128)]
        await posted[-1]


@pytest.mark.one_loop
async def test_both_ends_close_at_once_again_and_again(caplog):
    async def work(call, *args):
        with suppress(aiordma.ClosedError, ConnectionError):
            await call(*args)

    async def once(listener, number):
        a = await aiordma.connect(listener.host, listener.port, **small)
        b = await listener.accept()
        async with anyio.create_task_group() as tasks:
            for qp in (a, b):
                for _ in range(6):
                    qp.post_send(b"in flight")
                tasks.start_soon(work, qp.send, b"waiting")
                tasks.start_soon(work, qp.recv)
            await anyio.lowlevel.checkpoint()
            for qp in (a, b):
                if number % 2:
                    qp.abort()
                else:
                    tasks.start_soon(qp.aclose)
        assert a.cq.events_fetched == a.cq.events_acked

    small = {"send_depth": 8, "recv_depth": room_for(8), "recv_size": 64}
    async with aiordma.listen("localhost", 0, **small) as listener:
        await once(listener, 0)
        before = footprint()
        for number in range(1000 if on_soft() else 100):
            await once(listener, number)
        assert footprint() == before
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.one_loop
async def test_hundreds_of_clients_at_once():
    count = 500 if on_soft() else 100
    small = {"send_depth": 4, "recv_depth": 2, "recv_size": 64, "connect_timeout": None}
    greeted = set()

    async def client(number):
        async with aiordma.connect(listener.host, listener.port, **small) as qp:
            await qp.send(number.to_bytes(2))

    async with (
        aiordma.listen("localhost", 0, send_depth=4, recv_depth=2) as listener,
        anyio.create_task_group() as tasks,
    ):
        for number in range(count):
            tasks.start_soon(client, number)
        for _ in range(count):
            async with listener.accept() as qp:
                greeted.add(int.from_bytes(await qp.recv()))
    assert greeted == set(range(count))


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"send_depth": 0}, ValueError),
        ({"recv_size": "lots"}, ValueError),
        ({"busy_poll": float("nan")}, ValueError),
        ({"retries": 1.5}, TypeError),
        ({"depth": 1}, TypeError),
        ({"cq": 5}, TypeError),
    ],
)
@pytest.mark.one_loop
async def test_a_wrong_option_is_named(options, error):
    with pytest.raises(error, match=next(iter(options))):
        await aiordma.connect("localhost", 1, **options)


@pytest.mark.one_loop
async def test_the_layouts_are_fixed():
    remote = RemoteRegion(addr=0x0102030405060708, length=0x1112, rkey=0x21222324)
    assert remote.to_bytes().hex() == "0102030405060708" + "0000000000001112" + "21222324"
    address = QPAddress(qp_num=0x010203, psn=0x111213, lid=0x2122, gid=bytes(range(16)), mtu=1024)
    assert address.to_bytes().hex() == "00010203001112132122" + "0400" + bytes(range(16)).hex()
    for value in (remote, address):
        assert (
            pickle.loads(pickle.dumps(value)) == type(value).from_bytes(value.to_bytes()) == value
        )
        assert b"aiordma._" not in pickle.dumps(value)
        assert len({value, type(value).from_bytes(bytearray(value.to_bytes()))}) == 1
        with pytest.raises(ValueError, match="bytes, not 3"):
            type(value).from_bytes(b"abc")
    with pytest.raises(AttributeError):
        remote.addr = 0
    assert remote[2:-2] == RemoteRegion(addr=remote.addr + 2, length=0x110E, rkey=remote.rkey)
