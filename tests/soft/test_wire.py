"""The soft device trusts nothing from its socket."""

from contextlib import asynccontextmanager, suppress

import anyio
import pytest
from helpers import ALL_ACCESS, until
from hypothesis import given
from hypothesis import strategies as st
from inside import driver_qp

import aiordma
from aiordma._drivers.soft import frames
from aiordma._drivers.soft.frames import GREETING, Frame, Parser, ProtocolViolation

pytestmark = [pytest.mark.anyio, pytest.mark.soft, pytest.mark.one_loop]
HANDSHAKE = Frame(frames.CONNECT, payload=GREETING).encode()


async def until_dropped(stream):
    with suppress(anyio.EndOfStream, anyio.BrokenResourceError):
        while True:
            await stream.receive()


@asynccontextmanager
async def raw_client(listener):
    async with await anyio.connect_tcp("127.0.0.1", listener.port) as stream:
        await stream.send(HANDSHAKE)
        await stream.receive()
        await stream.send(Frame(frames.READY).encode())
        async with listener.accept() as qp:
            yield stream, qp


@pytest.fixture
async def listener(rdma_device):
    async with aiordma.listen("127.0.0.1", 0) as listener:
        yield listener
        async with aiordma.connect("127.0.0.1", listener.port) as a, listener.accept() as b:
            await a.send(b"others go on")
            assert await b.recv() == b"others go on"


def test_the_frame_layout_is_fixed():
    frame = Frame(frames.WRITE, True, 2, 3, 4, 5, 6, 7, 8, b"hi")
    assert frame.encode().hex(" ", -4) == (
        "11010002 00000002 00000000 00000003 00000004 00000005 00000006 00000007 "
        "00000000 00000008 6869"
    )
    assert HANDSHAKE.endswith(b"aiordma-soft-1")


@given(st.lists(st.binary(max_size=256), max_size=5), st.integers(1, 100))
def test_frames_survive_any_chunking(payloads, chunk):
    data = b"".join(Frame(frames.SEND, payload=payload).encode() for payload in payloads)
    parser = Parser()
    parsed = [f for i in range(0, len(data), chunk) for f in parser.feed(data[i : i + chunk])]
    assert [bytes(frame.payload) for frame in parsed] == payloads


def test_an_oversized_frame_is_refused_at_its_header():
    with pytest.raises(ProtocolViolation):
        list(Parser().feed(Frame(frames.SEND, payload=bytes(257)).encode()[:40]))


@pytest.mark.parametrize(
    "data",
    [
        b"GET / HTTP/1.1\r\nHost: localhost\r\nAccept: */*\r\n\r\n",
        Frame(frames.CONNECT, payload=b"aiordma-soft-9").encode(),
        Frame(frames.CONNECT, payload=GREETING + bytes(57)).encode(),
        Frame(frames.SEND).encode(),
        Frame(frames.SILENCE).encode(),
        HANDSHAKE + Frame(frames.WRITE).encode(),
    ],
)
async def test_a_stranger_is_dropped(listener, data):
    async with await anyio.connect_tcp("127.0.0.1", listener.port) as stream:
        await stream.send(data)
        await until_dropped(stream)


async def test_clients_that_fall_silent_or_vanish_in_mid_handshake(listener, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("aiordma._drivers.soft.tcp.GREETING_SECONDS", 0.05)
        patch.setattr(listener._listener.acceptor, "_handshake_seconds", 0.05)
        for data in (HANDSHAKE[:9], HANDSHAKE):
            async with await anyio.connect_tcp("127.0.0.1", listener.port) as stream:
                await stream.send(data)
                await until_dropped(stream)
    async with await anyio.connect_tcp("127.0.0.1", listener.port) as stream:
        await stream.send(HANDSHAKE)
        await stream.receive()
    await until(lambda: not listener._listener.acceptor._handshakes)


async def test_a_server_that_never_answers(rdma_device):
    async with await anyio.create_tcp_listener(local_host="127.0.0.1") as mute:
        port = mute.extra(anyio.abc.SocketAttribute.local_port)
        with pytest.raises(aiordma.ConnectError, match="connect_timeout"):
            await aiordma.connect("127.0.0.1", port, connect_timeout=0.05)


@pytest.mark.parametrize(
    "frame",
    [
        Frame(frames.SEND, psn=5),
        Frame(frames.SEND, total=1, payload=b"too much"),
        Frame(frames.SEND, total=9, offset=8, payload=b"x"),
        Frame(frames.SEND, total=1 << 20, payload=bytes(frames.MAX_PAYLOAD + 1)),
        Frame(frames.FETCH_ADD, total=8, payload=b"short"),
        Frame(frames.DATA, payload=b"unasked"),
        Frame(frames.NAK, status=10),
        Frame(frames.CONNECT),
        Frame(99),
    ],
    ids=lambda frame: frame.kind,
)
async def test_a_bad_frame_ends_that_connection_only(listener, frame):
    async with raw_client(listener) as (stream, qp):
        with suppress(anyio.BrokenResourceError):
            await stream.send(frame.encode())
        with pytest.raises(aiordma.ConnectionLostError, match="Protocol error"):
            await qp.recv()


async def test_an_answer_cannot_run_past_what_was_read(listener):
    async with raw_client(listener) as (stream, qp), anyio.create_task_group() as tasks:

        async def lie():
            await stream.receive()
            await stream.send(Frame(frames.DATA, payload=b"x" * 9).encode())

        tasks.start_soon(lie)
        buffer = bytearray(16)
        with pytest.raises(aiordma.ConnectionLostError):
            await qp.read(memoryview(buffer)[:8], aiordma.RemoteRegion(addr=0, length=8, rkey=0))
        assert buffer == bytes(16)


async def test_a_peer_that_never_reads_costs_bounded_memory(listener):
    async with (
        raw_client(listener) as (stream, qp),
        qp.device.alloc("1MiB", access=ALL_ACCESS) as region,
    ):
        reads = [
            Frame(frames.READ, psn=psn, total=1 << 20, rkey=region.rkey, addr=region.addr).encode()
            for psn in range(40_000)
        ]
        link = driver_qp(qp).responder.link
        await stream.send(b"".join(reads[:1000]))
        await until(lambda: driver_qp(qp).responder._psn == 1000)
        assert len(link._output) < 3 * frames.MAX_PAYLOAD
        with suppress(anyio.BrokenResourceError):
            await stream.send(b"".join(reads[1000:]))
        with pytest.raises(aiordma.ConnectionLostError):
            await qp.recv()


async def test_a_reset_behind_unread_data_still_ends_the_connection(qp_pair):
    """uvloop calls a reader only once more after a socket's error."""
    a, b = qp_pair
    a.post_send(b"last words")
    b.post_send(b"unread, so that closing resets the socket")
    a.abort()
    assert await b.recv() == b"last words"
    with pytest.raises(aiordma.PeerClosedError):
        await b.recv()
