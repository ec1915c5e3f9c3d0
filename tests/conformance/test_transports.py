"""Where NICs and transports differ, a program gets the same result, or a clear refusal."""

import errno
import random
import subprocess
from contextlib import AsyncExitStack

import anyio
import pytest
from helpers import ALL_ACCESS

import aiordma
from aiordma import Access
from aiordma.testing import connected_pair

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("rdma_device")]


def noise(nbytes):
    return random.Random(nbytes).randbytes(nbytes)


@pytest.fixture
async def source(rdma_device):
    async with rdma_device.alloc(64 << 10, access=ALL_ACCESS) as region:
        region.view[:] = noise(len(region))
        yield region


async def post_send(qp, remote):
    await qp.post_send(b"x", imm=1)


OPTIONAL = {
    "send": ("send_immediates", lambda qp, remote: qp.send(b"x", imm=1)),
    "post_send": ("send_immediates", post_send),
    "write": ("write_immediates", lambda qp, remote: qp.write(bytes(8), remote, imm=1)),
    "fetch_add": ("atomics", lambda qp, remote: qp.fetch_add(remote, 1)),
    "compare_swap": ("atomics", lambda qp, remote: qp.compare_swap(remote, 0, 1)),
}


@pytest.mark.parametrize("name", OPTIONAL)
async def test_an_operation_works_or_is_refused_unposted(qp_pair, rdma_device, source, name):
    a, b = qp_pair
    capability, call = OPTIONAL[name]
    if getattr(rdma_device.capabilities, capability):
        await call(a, source.remote[:8])
        assert a.stats().doorbells == 1
        if capability != "atomics":
            assert (await b.recv_message()).imm == 1
    else:
        with pytest.raises(aiordma.UnsupportedError, match="capabilities"):
            await call(a, source.remote[:8])
        assert a.stats().doorbells == 0
    await a.send(b"still well")
    assert await b.recv() == b"still well"


@pytest.mark.lacks("connects_by_hand")
async def test_connecting_by_hand_is_refused(qp_pair):
    a, b = qp_pair
    address = aiordma.QPAddress(qp_num=b.qp_num, psn=0, lid=0, gid=bytes(16), mtu=1024)
    with pytest.raises(aiordma.UnsupportedError, match="by hand"):
        _ = a.address
    with pytest.raises(aiordma.UnsupportedError, match="by hand"):
        await a.connect(address)
    await a.send(b"still well")
    assert await b.recv() == b"still well"


async def test_an_empty_transfer_does_not_repeat_an_earlier_one(rdma_device, source):
    async with (
        connected_pair(device=rdma_device, send_depth=4) as (a, _),
        rdma_device.alloc(64, access=ALL_ACCESS) as local,
    ):
        for transfer in (a.read, a.write):
            for _ in range(16):  # so that every slot of the NIC's queue has held one
                await transfer(local, source.remote[:64])
            local.view[:] = b"u" * 64
            before = bytes(source.view[:64])
            await transfer(local[:0], source.remote[:0])
            await transfer(bytearray(), source.remote[:0])
            await a.read(bytearray(1), source.remote[:1])  # after which all of it has landed
            assert (local.view, source.view[:64]) == (b"u" * 64, before)
            source.view[:64] = noise(64)


async def test_a_ring_of_empty_receives():
    async with connected_pair(recv_size=0, recv_depth=2) as (a, b):
        for _ in range(5):
            await a.send(b"")
            assert await b.recv() == b""


async def test_an_empty_posted_receive(rdma_device, source):
    async with connected_pair(device=rdma_device, recv_size=None) as (a, b):
        for empty in (bytearray(), [], source[:0]):
            pending = b.post_recv(empty)
            await a.send(b"")
            assert (await pending).nbytes == 0


async def test_a_posted_receive_has_as_many_parts_as_the_nic(rdma_device):
    parts = [bytearray(2) for _ in range(min(rdma_device.capabilities.sges, 4))]
    async with connected_pair(recv_size=None) as (a, b):
        pending = b.post_recv(parts)
        await a.send(noise(2 * len(parts)))
        await pending
        assert b"".join(parts) == noise(2 * len(parts))


async def test_a_read_has_more_parts_than_the_nic(qp_pair, rdma_device, source):
    count = rdma_device.capabilities.read_sges + 1
    async with rdma_device.alloc(100 * count, access=Access.REMOTE_WRITE) as local:
        parts = [local[100 * i : 100 * i + 30] for i in range(count)]
        await qp_pair[0].read(parts, source.remote[: 30 * count])
        assert b"".join(part.view for part in parts) == source.view[: 30 * count]


@pytest.mark.parametrize("sink", ["region", "slice", "list", "pairs", "pages"])
async def test_a_read_fills_memory_without_remote_write(qp_pair, rdma_device, source, sink):
    a, b = qp_pair
    remote, data = source.remote, bytes(source.view)
    async with rdma_device.alloc(20_000) as local, rdma_device.alloc(10) as other:
        expected = bytearray(len(local))
        if sink == "region":
            await a.read(local, remote[:20_000])
            expected[:] = data[:20_000]
        elif sink == "slice":
            await a.read(local[5000:5100], remote[:100])
            expected[5000:5100] = data[:100]
        elif sink == "list":
            plain = bytearray(10)
            await a.read([local[9000:9010], other, plain, local[7:17]], remote[:40])
            assert (other.view, plain) == (data[10:20], data[20:30])
            expected[9000:9010], expected[7:17] = data[:10], data[30:40]
        else:
            here, there = [12_000, 100, 6000], [0, 3000, 500]
            pairs = [(local[h:][:50], remote[t:][:50]) for h, t in zip(here, there, strict=True)]
            pages = aiordma.Pages(
                local[100:], remote, local_offsets=[h - 100 for h in here], remote_offsets=there,
                nbytes=50,
            )  # fmt: skip
            await a.read_many(pairs if sink == "pairs" else pages)
            for h, t in zip(here, there, strict=True):
                expected[h : h + 50] = data[t : t + 50]
        assert local.view == expected

        # The region itself is no more open than it was.
        with pytest.raises(aiordma.RdmaError):  # noqa: PT012
            await b.write(
                b"intruder", aiordma.RemoteRegion(addr=local.addr, length=8, rkey=local.rkey)
            )
            await b.recv()
        assert local.view == expected


@pytest.mark.parametrize("ending", ["aclose", "abort"])
@pytest.mark.parametrize("recv_size", [64, None])
async def test_a_peers_close_is_reported_as_that(recv_size, ending):
    async def expect_peer_closed(call):
        with pytest.raises(aiordma.PeerClosedError):
            await call()

    async with connected_pair(recv_size=recv_size) as (a, b):
        pending = None if recv_size else b.post_recv(bytearray(8))
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(expect_peer_closed, b.recv if recv_size else lambda: pending)
            await anyio.wait_all_tasks_blocked()
            await a.aclose() if ending == "aclose" else a.abort()
        await expect_peer_closed(lambda: b.send(b"too late"))


async def test_a_sender_learns_of_a_peers_close_as_that():
    async with connected_pair() as (a, b):
        await b.aclose()
        with pytest.raises(aiordma.PeerClosedError):  # noqa: PT012
            while True:
                await a.send(b"anyone?")


@pytest.fixture
def slow_link():
    """siw completes a send once TCP has it. With a delay, TCP still has it at the close."""
    subprocess.run(
        ["tc", "qdisc", "add", "dev", "lo", "root", "netem", "delay", "200ms"], check=True
    )
    yield
    subprocess.run(["tc", "qdisc", "del", "dev", "lo", "root"], check=True)


@pytest.mark.parametrize("link", [None, pytest.param("slow_link", marks=pytest.mark.lab_root)])
async def test_the_last_messages_survive_an_orderly_close(request, link):
    if link:
        request.getfixturevalue(link)
    last = [noise(64 << 10)[number:] for number in range(24)]
    async with connected_pair(recv_size="64k", recv_depth=32, cancel_grace=60) as (a, b):
        for message in last:
            await a.send(message)
        b.post_send(b"never read")  # which a closed TCP socket answers with a reset
        await a.aclose()
        assert [await b.recv() for _ in last] == last
        with pytest.raises(aiordma.PeerClosedError):
            await b.recv()


@pytest.mark.parametrize(("request_size", "reply_size"), [(0, 0), (5, 3), (56, 189), (56, 196)])
async def test_private_data_of_every_size_is_padded(request_size, reply_size):
    seen = []
    async with (
        aiordma.listen(
            "localhost", 0, private_data=b"S" * reply_size,
            on_request=lambda request: seen.append(request.private_data),
        ) as listener,
        aiordma.connect("localhost", listener.port, private_data=b"C" * request_size) as client,
        listener.accept() as server,
    ):  # fmt: skip
        assert server.private_data == seen[0] == (b"C" * request_size).ljust(56, b"\0")
        assert client.private_data == (b"S" * reply_size).ljust(196, b"\0")


@pytest.mark.parametrize("reason", [b"", b"no", b"R" * 148], ids=len)
async def test_a_rejection_is_told_from_a_closed_port(reason):
    async with aiordma.listen("localhost", 0, on_request=lambda r: r.reject(reason)) as listener:
        with pytest.raises(aiordma.ConnectError, match="the server rejected it") as caught:
            await aiordma.connect("localhost", listener.port)
        assert caught.value.errno == errno.ECONNREFUSED
        assert caught.value.private_data == reason.ljust(148, b"\0")
    with pytest.raises(aiordma.ConnectError, match="nothing listens there") as caught:
        await aiordma.connect("127.0.0.1", listener.port)
    assert caught.value.errno == errno.ECONNREFUSED


@pytest.mark.lacks("rnr_retries")
async def test_a_send_that_finds_no_receive_is_explained_at_both_ends():
    async with connected_pair(recv_depth=2) as (a, b):
        for message in (b"1", b"2"):
            await a.send(message)
        with pytest.raises(aiordma.RdmaError, match="no receive"):  # noqa: PT012
            await a.send(b"3")  # siw completes it before the peer has it
            await a.recv()
        assert [await b.recv(), await b.recv()] == [b"1", b"2"]
        with pytest.raises(aiordma.RdmaError, match=r"no receive.*recv_depth"):
            await b.recv()


@pytest.mark.one_loop
async def test_a_device_has_room_for_many_queues(rdma_device):
    async with AsyncExitStack() as stack:  # left alone, libsiw fails the 49th of this size
        cqs = [await stack.enter_async_context(rdma_device.create_cq(size=256)) for _ in range(60)]
        assert not any(cq.closed for cq in cqs)
