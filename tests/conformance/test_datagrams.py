"""Datagram QPs, on every device that has them."""

import array
import os
import random

import anyio
import pytest
from helpers import PYTHON, child, footprint, read_line, until

import aiordma
from aiordma import ClosedError, DatagramAddress

pytestmark = pytest.mark.anyio
datagrams = pytest.mark.needs("datagrams")

ECHO = """
import aiordma.sync
with aiordma.sync.open_device() as device, device.create_datagram_qp(recv_depth=4) as ud:
    print(ud.address.to_bytes().hex(), flush=True)
    for datagram in ud:
        if not datagram.data:
            break
        ud.send(datagram.data[::-1], datagram.source, imm=datagram.imm)
"""


@pytest.fixture
async def pair(rdma_device):
    create = rdma_device.create_datagram_qp
    async with create(recv_depth=64, send_depth=8) as a, create(recv_depth=64) as b:
        yield a, b


def a_group():
    """One that no other run of the tests on this host is in."""
    return "239.{}.{}.{}".format(*random.SystemRandom().randbytes(3))


@pytest.mark.lacks("datagrams")
async def test_a_device_without_them_says_so(rdma_device):
    with pytest.raises(aiordma.UnsupportedError, match=r"no datagram QPs.*capabilities"):
        await rdma_device.create_datagram_qp()


@datagrams
async def test_an_answer_goes_to_the_source(pair):
    a, b = pair
    for size, imm in (0, None), (1, 0), (200, 0xFFFF_FFFF), (a.max_size, None):
        data = os.urandom(size)
        await a.send(data, b.address, imm=imm)
        datagram = await b.recv()
        assert (datagram.data, datagram.imm, datagram.source) == (data, imm, a.address)
        await b.send(data[::-1], datagram.source)
        answer = await a.recv()
        assert (answer.data, answer.imm, answer.source) == (data[::-1], None, b.address)
    stats, nbytes = a.stats(), 201 + a.max_size
    assert (stats.sends, stats.bytes_sent) == (stats.receives, stats.bytes_received) == (4, nbytes)
    assert (stats.address_handles, stats.address_handles_created, stats.dropped) == (1, 1, 0)


@datagrams
async def test_iterating_ends_when_it_is_closed(pair):
    async def collect():
        async for datagram in b:
            received.append(datagram.data)

    (a, b), received = pair, []
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(collect)
        await a.send(b"one", b.address)
        await a.send(b"", b.address)
        await until(lambda: len(received) == 2)
        await b.aclose()
    assert received == [b"one", b""]


@datagrams
async def test_data_in_any_form_is_copied(pair):
    a, b = pair
    numbers = array.array("H", range(8))
    async with a.device.alloc(8) as region:
        region.view[:] = b"a region"
        await a.send([b"head", region[2:], memoryview(numbers)[::2]], b.address)
    await a.send(changing := bytearray(b"before"), b.address)
    changing[:] = b"after"
    assert (await b.recv()).data == b"headregion" + numbers[::2].tobytes()
    assert (await b.recv()).data == b"before"


@datagrams
async def test_wrong_arguments_are_refused_and_the_qp_goes_on(pair):
    a, b = pair
    for data in bytes(a.max_size + 1), [bytearray(a.max_size), b"x"]:
        with pytest.raises(ValueError, match=f"{a.max_size + 1} bytes is past max_size"):
            await a.send(data, b.address)
    with pytest.raises(TypeError, match="must be a DatagramAddress, not tuple"):
        await a.send(b"x", ("localhost", 1))
    with pytest.raises(TypeError, match="bytes-like"):
        await a.send("text", b.address)
    with pytest.raises(ValueError, match="imm"):
        await a.send(b"x", b.address, imm=1 << 32)
    with pytest.raises(ValueError, match="not a multicast address"):
        await a.join("10.0.0.1")
    with pytest.raises(TypeError, match="unknown option 'recv_size'"):
        await a.device.create_datagram_qp(recv_size=64)
    for name, value in ("qkey", 1 << 31), ("address_handles", 0), ("recv_depth", 0):
        with pytest.raises(ValueError, match=name):
            await a.device.create_datagram_qp(**{name: value})
    await a.send(b"still", b.address)
    assert (await b.recv()).data == b"still"
    assert a.stats().sends == 1


@datagrams
async def test_what_nobody_takes_is_lost_without_an_error(pair):
    a, b = pair
    async with a.device.create_datagram_qp(recv_depth=1) as closed:
        pass
    await a.send(b"to a closed QP", closed.address)
    fields = {name: getattr(b.address, name) for name in ("qp_num", "gid", "lid")}
    await a.send(b"with a wrong qkey", DatagramAddress(**fields, qkey=5))
    await a.send(b"right", b.address)
    assert (await b.recv()).data == b"right"


@datagrams
async def test_more_senders_than_slots_and_a_shared_cq(rdma_device):
    async with (
        rdma_device.create_cq(size=100) as cq,
        rdma_device.create_datagram_qp(cq=cq, send_depth=2, recv_depth=1, qkey=7) as a,
        rdma_device.create_datagram_qp(cq=cq, send_depth=1, recv_depth=40, qkey=7) as b,
    ):
        for _ in range(2):  # with no address handle, and with one
            async with anyio.create_task_group() as tasks:
                for number in range(40):
                    tasks.start_soon(a.send, bytes([number]) * a.max_size, b.address)
            got = [await b.recv() for _ in range(40)]
            assert sorted(one.data for one in got) == [bytes([n]) * a.max_size for n in range(40)]
            assert {one.source for one in got} == {a.address}


@datagrams
async def test_a_cancelled_recv_loses_nothing(pair):
    a, b = pair
    got = []

    async def receive():
        while True:
            got.append((await b.recv()).imm)

    for number in range(20):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(receive)
            await a.send(b"", b.address, imm=number)
            for _ in range(number % 4):
                await anyio.lowlevel.checkpoint()
            tasks.cancel_scope.cancel()
    while len(got) < 20:
        got.append((await b.recv()).imm)
    assert got == list(range(20))


@datagrams
@pytest.mark.parametrize("closes", ["qp", "device"])
async def test_closing_lets_a_first_datagram_go_and_ends_waiting_calls(pair, closes):
    _, b = pair

    async def receive():
        with pytest.raises(ClosedError):
            await a.recv()

    async with aiordma.open_device() as device, anyio.create_task_group() as tasks:
        a = await device.create_datagram_qp(recv_depth=1, cancel_grace=60)
        tasks.start_soon(receive)
        await a.send(b"last", b.address)
        await (a if closes == "qp" else device).aclose()
    assert (await b.recv()).data == b"last"
    for call in lambda: a.send(b"", b.address), lambda: a.resolve(b.address), a.recv:
        with pytest.raises(ClosedError):
            await call()


@datagrams
@pytest.mark.soft  # in the lab, tests/verbs/test_interop.py has other processes
@pytest.mark.one_loop
async def test_another_process_answers(pair):
    a, _ = pair
    async with child(*PYTHON, "-c", ECHO) as process:
        theirs = DatagramAddress.from_bytes(bytes.fromhex(await read_line(process)))
        for number in range(10):
            await a.send(data := os.urandom(a.max_size - number), theirs, imm=number)
            answer = await a.recv()
            assert (answer.data, answer.imm, answer.source) == (data[::-1], number, theirs)
        await a.send(b"", theirs)
        assert await process.wait() == 0


@datagrams
async def test_a_group_reaches_its_members_until_they_leave(pair):
    (a, b), ip = pair, a_group()
    async with a.device.create_datagram_qp(recv_depth=4) as sender, a.join(ip) as group:
        async with b.join(ip) as same:
            assert (same.address, str(same.ip)) == (group.address, ip)
            with pytest.raises(aiordma.RdmaError, match="already"):
                await b.join(ip)
            await sender.send(b"to both", group.address, imm=1)
            for member in a, b:
                datagram = await member.recv()
                assert (datagram.data, datagram.imm) == (b"to both", 1)
                assert datagram.source == sender.address
        await sender.send(b"to one", group.address)
        assert (await a.recv()).data == b"to one"
        (await b.join(ip)).abort()
        async with b.join(ip):
            await sender.send(b"to both again", group.address)
            assert (await b.recv()).data == b"to both again"


@datagrams
@pytest.mark.one_loop
async def test_nothing_is_left_after_an_abort(rdma_device):
    async def use_and_abort():
        device = await aiordma.open_device()
        ud = await device.create_datagram_qp(recv_depth=1)
        group = await ud.join(a_group())
        await ud.resolve(ud.address)
        await ud.send(b"perhaps still parked", group.address)
        device.abort()
        assert ud.closed
        assert group.closed
        return footprint()

    assert await use_and_abort() == await use_and_abort()
