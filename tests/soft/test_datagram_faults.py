"""Datagrams where the soft device lets a test choose the hosts, the losses and the races."""

import asyncio
import logging
import pickle
import socket
import struct
from contextlib import AsyncExitStack

import anyio
import pytest
from helpers import has_ipv6, until
from inside import nic_of

import aiordma
from aiordma import DatagramAddress, Status
from aiordma.testing import Quirk

pytestmark = [pytest.mark.anyio, pytest.mark.soft, pytest.mark.needs("datagrams")]


@pytest.fixture
async def make(rdma_device, monkeypatch):
    """Makes a QP on one of this host's loopback addresses."""
    async with AsyncExitStack() as stack:

        async def make(host="127.0.0.1", device=rdma_device, **options):
            monkeypatch.setenv("AIORDMA_SOFT_ADDRESS", host)
            return await stack.enter_async_context(device.create_datagram_qp(**options))

        yield make


async def carried(a, b, count):
    """Which of the numbers from 1 arrive, and in what order."""
    for number in range(1, count + 1):
        await a.send(b"", b.address, imm=number)
    async with b.device.create_datagram_qp() as other:
        await other.send(b"end", b.address)
    numbers = []
    while not (datagram := await b.recv()).data:
        numbers.append(datagram.imm)
    return numbers


def test_the_bytes_and_the_pickle_of_an_address():
    address = DatagramAddress(qp_num=0x010203, qkey=0x11121314, gid="10.47.0.2", lid=0x2122)
    stored = bytes.fromhex("01 00010203 11121314 00000000000000000000ffff0a2f0002 2122")
    assert address.to_bytes() == stored
    assert {DatagramAddress.from_bytes(memoryview(stored))} == {address}
    pickled = (
        b"\x80\x03caiordma\n_unpickle_datagram_address\nq\0C\x1b" + stored + b"q\1\x85q\2Rq\3."
    )
    assert pickle.dumps(address, 3) == pickled
    assert pickle.loads(pickled) == eval(repr(address)) == address
    for wrong, cause in [
        (stored[:-1], "27 bytes, not 26"),
        (stored + b"\0", "27 bytes, not 28"),
        (b"\2" + stored[1:], "version 2"),
        (b"\1\1" + stored[2:], "qp_num"),
        (stored[:5] + b"\x80" + stored[6:], "qkey"),
    ]:
        with pytest.raises(ValueError, match=cause):
            DatagramAddress.from_bytes(wrong)
    with pytest.raises(ValueError, match="16 bytes"):
        DatagramAddress(qp_num=2, gid=b"short")
    with pytest.raises(TypeError, match="frozen"):
        address.__init__(qp_num=2, gid=bytes(16))


async def test_planned_faults(make, rdma_faults):
    a, b = await make(), await make()
    rdma_faults.drop(a, nth=2)
    rdma_faults.repeat(a, nth=3)
    rdma_faults.reorder(a, nth=4, by=2)
    assert await carried(a, b, 7) == [1, 3, 3, 5, 6, 4, 7]
    rdma_faults.silence(a)
    assert await carried(a, b, 2) == []


async def test_random_faults_follow_their_seed(make, rdma_faults):
    b, runs = await make(), []
    for seed in 1, 1, 2:
        rdma_faults.impair(a := await make(), drop=0.2, repeat=0.2, reorder=0.2, seed=seed)
        runs.append(await carried(a, b, 50))
    first = runs[0]
    assert runs[1] == first != runs[2]
    assert first != sorted(first)
    assert 25 < len(set(first)) < min(46, len(first))


async def test_wrong_uses_of_the_faults(make, rdma_faults, qp_pair):
    with pytest.raises(TypeError, match="only a DatagramQP"):
        rdma_faults.drop(qp_pair[0])
    with pytest.raises(TypeError, match="no connection to cut"):
        rdma_faults.cut(await make())
    with pytest.raises(ValueError, match="drop must be from 0 to 1"):
        rdma_faults.impair(await make(), drop=10)


async def test_beyond_recv_depth_they_are_dropped_whatever_the_quirks(make, rdma_faults):
    rdma_faults.set_quirks(Quirk.LATE_EVENT, Quirk.INSTANT_REUSE, Quirk.DEFERRED_ARM)
    rdma_faults.vary_timing(1)
    a, b = await make(busy_poll=0), await make(recv_depth=3, busy_poll=0)
    for _ in range(3):
        for number in range(5):
            await a.send(bytes([number]), b.address)
        assert [(await b.recv()).data for _ in range(3)] == [b"\0", b"\1", b"\2"]


async def test_the_least_recently_used_handle_goes(make):
    server = await make(address_handles=2)
    peers = [await make(f"127.0.0.{number}") for number in (2, 3, 4)]
    for index in 0, 1, 0, 2, 0, 1:
        await server.send(b"x", peers[index].address)
        assert (await peers[index].recv()).source == server.address
        await until(server._link.has_sent_all)
    assert (server.stats().address_handles, server.stats().address_handles_created) == (2, 4)
    assert len(nic_of(server.device).address_handles) == 2


async def test_a_handle_outlives_the_sends_that_name_it(make, rdma_faults):
    server = await make(address_handles=1, send_depth=1)
    peers = [await make(f"127.0.0.{number}") for number in (2, 3, 4, 5)]
    with rdma_faults.holding(server):
        for peer in peers[:3]:
            await server.send(b"x", peer.address)
    for peer in peers[:3]:
        assert (await peer.recv()).data == b"x"
    await until(server._link.has_sent_all)
    await server.resolve(peers[3].address)
    assert len(nic_of(server.device).address_handles) == 1


async def test_a_cancelled_send_returns_at_once_and_goes_whole_or_not_at_all(make, rdma_faults):
    a, b = await make(send_depth=1, cancel_grace=0), await make()
    await a.resolve(b.address)
    with rdma_faults.holding(a):
        async with a.device.alloc(6) as region, anyio.create_task_group() as tasks:
            region.view[:] = b"posted"
            await a.send(region, b.address)  # though it has not completed
            tasks.start_soon(a.send, b"in line", b.address)
            await until(lambda: a._link.counters()["slot_waits"])
            tasks.cancel_scope.cancel()
    await a.send(b"later", b.address)
    assert [(await b.recv()).data for _ in range(2)] == [b"posted", b"later"]


async def test_an_unreachable_peer_is_counted_and_logged_once(make, caplog):
    a = await make()
    nowhere = DatagramAddress(qp_num=2, gid="2001:db8::1")  # an IPv4 port has no way there
    for _ in range(2):
        await a.send(b"x", nowhere)
    with pytest.raises(aiordma.ConnectError, match=r"2001:db8::1.* is unreachable"):
        await a.resolve(nowhere)
    assert (a.stats().dropped, a.stats().sends) == (2, 0)
    assert [record.levelno for record in caplog.records] == [logging.WARNING]


async def test_a_failure_delivers_what_came_and_then_its_cause(make, rdma_faults):
    a, b = await make(), await make()
    await b.send(b"came", a.address)
    await a.resolve(b.address)
    rdma_faults.fail(a, Status.LOC_PROT_ERR)
    await a.send(b"x", b.address)
    assert (await a.recv()).data == b"came"
    later = (
        lambda: a.send(b"", b.address),
        lambda: a.resolve(b.address),
        lambda: a.join("239.4.7.2"),
    )
    for call in a.recv, *later:
        with pytest.raises(aiordma.CompletionError, match="LOC_PROT_ERR"):
            await call()
    rdma_faults.remove_device()
    with pytest.raises(aiordma.ConnectionLostError, match="removed"):
        await b.recv()


@pytest.mark.skipif(not has_ipv6(), reason="needs ::1")
async def test_ipv6_sources(make):
    a, b = await make("::1"), await make("::1")
    await a.send(b"x", b.address)
    assert (await b.recv()).source == a.address


@pytest.mark.parametrize("rdma_device", ["soft:mlx5-ib"], indirect=True)
async def test_on_infiniband_a_peer_may_send_no_grh(make):
    a, b = await make(), await make()
    await a.send(b"x", DatagramAddress(qp_num=b.address.qp_num, lid=1, gid=bytes(16)))
    source = (await b.recv()).source
    assert (source.qp_num, source.lid, source.gid) == (a.address.qp_num, 1, bytes(16))
    await b.send(b"answer", source)
    assert (await a.recv()).data == b"answer"


@pytest.mark.asyncio_only
async def test_the_wire_format_and_what_is_not_in_it(make):
    ud, loop = await make(), asyncio.get_running_loop()
    with socket.socket(type=socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as peer:
        peer.bind(("127.0.0.1", 0))
        peer.connect(("127.0.0.1", ud.address.qp_num & 0xFFFF))
        ours, theirs = ud.address.qp_num, 0x050000 | peer.getsockname()[1]

        def header(to_qp, from_qp):
            return b"soft-ud1\1\1" + struct.pack("!IIII", to_qp, from_qp, 0x01234567, 9)

        good = header(ours, theirs)
        for junk in b"", good[:-1], good + bytes(4097), b"soft-ud2" + good[8:]:
            peer.send(junk)
        for junk in header(ours ^ 1 << 16, theirs), header(ours, theirs ^ 1):
            peer.send(junk)
        peer.send(good + b"question")
        datagram = await ud.recv()
        assert (datagram.data, datagram.imm, datagram.source.qp_num) == (b"question", 9, theirs)
        await ud.send(b"answer", datagram.source, imm=9)
        assert await loop.sock_recv(peer, 100) == header(theirs, ours) + b"answer"
