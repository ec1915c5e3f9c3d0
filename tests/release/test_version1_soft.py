"""The frames in docs/soft-device.md, byte for byte, on a TCP socket."""

import sys
from contextlib import asynccontextmanager

import anyio
import pytest
from anyio.abc import SocketAttribute
from anyio.streams.buffered import BufferedByteReceiveStream
from helpers import ALL_ACCESS
from release.meeting import together

import aiordma
from aiordma.testing import Faults

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.soft,
    pytest.mark.one_loop,
    pytest.mark.usefixtures("rdma_device"),
]

GREETING = b"aiordma-soft-1"
THEIRS = aiordma.RemoteRegion(addr=0x1122334455667788, length=8, rkey=0x99AABBCC)
AT_THEIRS = {"addr": THEIRS.addr, "rkey": THEIRS.rkey}


def frame(kind, payload=b"", *, status=0, psn=0, total=0, offset=0, imm=None, rkey=0, addr=0):
    fields = [(kind, 1), (imm is not None and kind != 33, 1), (status, 2), (len(payload), 4)]
    fields += [(psn, 8), (total, 4), (offset, 4), (imm or 0, 4), (rkey, 4), (addr, 8)]
    return b"".join(value.to_bytes(size, "big") for value, size in fields) + payload


class Wire:
    def __init__(self, stream):
        self.send = stream.send
        self._buffered = BufferedByteReceiveStream(stream)

    async def receive(self):
        header = await self._buffered.receive_exactly(40)
        return header + await self._buffered.receive_exactly(int.from_bytes(header[4:8], "big"))

    async def expect(self, expected, answer=None):
        assert (await self.receive()).hex(" ", -4) == expected.hex(" ", -4)
        if answer is not None:
            await self.send(answer)


@asynccontextmanager
async def dial(port):
    async with await anyio.connect_tcp("127.0.0.1", port) as stream:
        yield Wire(stream)


@pytest.fixture
async def tcp():
    """A TCP listener, and its port."""
    async with await anyio.create_tcp_listener(local_host="127.0.0.1") as multi:
        yield multi.listeners[0], multi.extra(SocketAttribute.local_port)


@asynccontextmanager
async def accepted(**options):
    """The wire to a QP that today's listener has accepted, and that QP."""
    async with (
        aiordma.listen("127.0.0.1", 0, private_data=b"yes", **options) as listener,
        dial(listener.port) as wire,
    ):
        await wire.send(frame(1, GREETING + b"may I?"))
        await wire.expect(frame(2, GREETING + b"yes"), frame(4))
        async with listener.accept() as qp:
            assert qp.private_data.rstrip(b"\0") == b"may I?"
            yield wire, qp


async def test_connect_accept_ready_and_the_mtu_note(tcp):
    async def accept():
        async with await listener.accept() as stream:
            wire = Wire(stream)
            reply = b"yes".ljust(188, b"\0") + b"\0aiMTU\x04\x00"
            await wire.expect(frame(1, GREETING + b"may I?"), frame(2, GREETING + reply))
            await wire.expect(frame(4))

    listener, port = tcp
    qp, _ = await together(aiordma.connect("127.0.0.1", port, private_data=b"may I?"), accept())
    async with qp:
        assert qp.private_data == b"yes".ljust(196, b"\0")


async def test_reject_both_ways(tcp):
    async def reject():
        async with await listener.accept() as stream:
            await Wire(stream).expect(frame(1, GREETING), frame(3, GREETING + b"no"))

    async def connect():
        with pytest.raises(aiordma.ConnectError) as caught:
            await aiordma.connect("127.0.0.1", port)
        assert caught.value.private_data.rstrip(b"\0") == b"no"

    listener, port = tcp
    await together(connect(), reject())
    async with (
        aiordma.listen("127.0.0.1", 0, on_request=lambda request: request.reject(b"no")) as ours,
        dial(ours.port) as wire,
    ):
        await wire.send(frame(1, GREETING))
        await wire.expect(frame(3, GREETING + b"no"))


@pytest.mark.needs("atomics")
async def test_todays_requests():
    async def check(operation, request, answer):
        return (await together(operation, wire.expect(request, answer)))[0]

    async with accepted() as (wire, qp):
        await check(qp.send(b"hi", imm=7), frame(16, b"hi", total=2, imm=7), frame(32))
        request = frame(17, b"12345678", psn=1, total=8, **AT_THEIRS)
        await check(qp.write(b"12345678", THEIRS), request, frame(32, psn=1))

        buffer = bytearray(8)
        answer = frame(34, b"abc", psn=2) + frame(34, b"defgh", psn=2)
        await check(qp.read(buffer, THEIRS), frame(18, psn=2, total=8, **AT_THEIRS), answer)
        assert buffer == b"abcdefgh"

        old = (9).to_bytes(8, sys.byteorder)
        request = frame(19, b"\0\0\0\0\0\0\0\1" + b"\0\0\0\0\0\0\0\2", psn=3, total=8, **AT_THEIRS)
        assert await check(qp.compare_swap(THEIRS, 1, 2), request, frame(34, old, psn=3)) == 9
        request = frame(20, b"\0\0\0\0\0\0\0\3" + bytes(8), psn=4, total=8, **AT_THEIRS)
        assert await check(qp.fetch_add(THEIRS, 3), request, frame(34, old, psn=4)) == 9

        sending, request = qp.post_send(b"again"), frame(16, b"again", psn=5, total=5)
        await wire.expect(request, frame(33, status=13, psn=5, imm=1))
        await wire.expect(request, frame(33, status=10, psn=5))
        with pytest.raises(aiordma.CompletionError, match="REM_ACCESS_ERR"):
            await sending


@pytest.mark.needs("atomics")
async def test_todays_responses():
    async with accepted() as (wire, qp), qp.device.alloc(8, access=ALL_ACCESS) as region:
        at = {"addr": region.addr, "rkey": region.rkey, "total": 8}
        await wire.send(frame(16, b"h", total=2, imm=7) + frame(16, b"i", total=2, offset=1, imm=7))
        await wire.expect(frame(32))
        message = await qp.recv_message()
        assert (message.data, message.imm) == (b"hi", 7)

        one, two, five = (value.to_bytes(8, sys.byteorder) for value in (1, 2, 5))
        for request, answer in [
            (frame(17, one, psn=1, **at), frame(32, psn=1)),
            (frame(19, bytes(7) + b"\1" + bytes(7) + b"\2", psn=2, **at), frame(34, one, psn=2)),
            (frame(20, bytes(7) + b"\3" + bytes(8), psn=3, **at), frame(34, two, psn=3)),
            (frame(18, psn=4, **at), frame(34, five, psn=4)),
            (frame(18, psn=5, **at | {"total": 1 << 20}), frame(33, status=10, psn=5)),
        ]:
            await wire.send(request)
            await wire.expect(answer)


@pytest.mark.needs("rnr_retries")
async def test_a_send_that_finds_no_receive():
    async with accepted(recv_size=None, rnr_delay=0.00001) as (wire, _):
        await wire.send(frame(16, b"hi", total=2))
        await wire.expect(frame(33, status=13, imm=1))


async def test_silence_both_ways():
    async with accepted() as (wire, qp):
        Faults(qp.device).silence(qp)
        await wire.expect(frame(6))
    async with accepted(ack_timeout=0.001, retries=0) as (wire, qp):
        sending = qp.post_send(b"hi")
        await wire.expect(frame(16, b"hi", total=2), frame(6) + frame(32))
        with pytest.raises(aiordma.ConnectionLostError, match="RETRY_EXC_ERR"):
            await sending


@pytest.mark.needs("connects_by_hand")
async def test_join_both_ways(rdma_device, tcp):
    listener, port = tcp
    gid = bytes(10) + b"\xff\xff\x7f\0\0\1"
    if rdma_device.capabilities.transport == "infiniband":
        gid = b"\xfe\x80" + bytes(6) + b"\2\0\0\0\x7f\0\0\1"
    async with rdma_device.create_qp() as qp:
        ours = qp.address
        await qp.connect(aiordma.QPAddress(qp_num=5, psn=6, lid=port, gid=gid, mtu=4096))
        async with await listener.accept() as stream, dial(ours.lid) as outward:
            inward = Wire(stream)
            await inward.expect(
                frame(5, GREETING, psn=ours.psn, rkey=ours.qp_num, addr=5), frame(4)
            )
            await outward.send(frame(5, GREETING, psn=6, rkey=5, addr=ours.qp_num))
            await outward.expect(frame(4), frame(16, b"hi", total=2))
            assert await qp.recv() == b"hi"
            await together(qp.send(b"ho"), inward.expect(frame(16, b"ho", total=2), frame(32)))
