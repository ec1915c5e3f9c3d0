"""asyncio's readers, writers and protocols, which must behave as over TCP."""

import asyncio
import contextvars
import random
from contextlib import asynccontextmanager

import pytest
from helpers import turns, until

import aiordma
from aiordma import streams
from aiordma._pipe import MessageSettings, dial

pytestmark = [pytest.mark.anyio, pytest.mark.asyncio_only, pytest.mark.usefixtures("rdma_device")]

MIB = 1 << 20


class Recorder(asyncio.Protocol):
    def __init__(self):
        self.data, self.events = bytearray(), []
        self.lost = asyncio.get_running_loop().create_future()

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        assert type(data) is bytes
        self.data += data

    def eof_received(self):
        self.events.append("eof")

    def pause_writing(self):
        self.events.append("pause")

    def resume_writing(self):
        self.events.append("resume")

    def connection_lost(self, error):
        self.lost.set_result(error)


@asynccontextmanager
async def protocols(server_kind=Recorder):
    theirs = server_kind()
    async with streams.create_server(lambda: theirs, "localhost", 0) as server:
        transport, ours = await streams.create_connection(Recorder, "localhost", server.port)
        try:
            await until(lambda: hasattr(theirs, "transport"))
            yield ours, theirs
        finally:
            transport.abort()
            theirs.transport.abort()


@asynccontextmanager
async def readers_and_writers():
    accepted = asyncio.Queue()
    async with streams.start_server(lambda *pair: accepted.put_nowait(pair), "localhost", 0) as srv:
        ours = await streams.open_connection(*srv.sockets[0].getsockname())
        theirs = await accepted.get()
        try:
            yield ours, theirs
        finally:
            ours[1].transport.abort()
            theirs[1].transport.abort()


async def test_writes_of_every_size_arrive_in_order_and_half_close_works():
    sizes = (1, 0, 2046, 2047, 20_000, 60_000, MIB + 1, *[3] * 200)
    pieces = [random.Random(size).randbytes(size) for size in sizes]
    async with readers_and_writers() as ((reader, writer), (their_reader, their_writer)):
        assert writer.get_extra_info("peername") == their_writer.get_extra_info("sockname")
        for piece in pieces:
            writer.write(piece)
        reused = bytearray(b"mutable")
        writer.writelines([reused, memoryview(b"a-b-")[::2]])
        reused[:] = b"changed at once"
        writer.write_eof()
        with pytest.raises(RuntimeError, match="write_eof"):
            writer.write(b"late")
        assert await their_reader.read() == b"".join(pieces) + b"mutableab"
        their_writer.write(b"the other way\n")
        their_writer.close()
        await their_writer.wait_closed()
        assert await reader.readline() == b"the other way\n"
        assert await reader.read() == b""


async def test_both_ends_can_write_before_either_reads():
    async with readers_and_writers() as ends:
        for _, writer in ends:
            for _ in range(3):
                writer.write(bytes(200_000))
                await writer.drain()
        for reader, _ in ends:
            assert await reader.readexactly(600_000) == bytes(600_000)


@pytest.mark.one_loop
async def test_a_paused_reader_holds_the_writer_back_and_close_flushes():
    async with protocols() as (ours, theirs):
        theirs.transport.pause_reading()
        ours.transport.write(bytes(2 * MIB + 5))
        ours.transport.close()
        await until(lambda: ours.transport.get_write_buffer_size() <= MIB + 5)
        await turns(200)
        assert ours.transport.get_write_buffer_size() == MIB + 5
        assert (ours.events, theirs.data, ours.lost.done()) == (["pause"], b"", False)
        theirs.transport.resume_reading()
        assert (await ours.lost, await theirs.lost) == (None, None)
        assert (ours.events, theirs.events) == (["pause", "resume"], ["eof"])
        assert theirs.data == bytes(2 * MIB + 5)


async def test_two_ends_that_close_with_unread_data_do_not_wait_for_each_other():
    async with protocols() as ends:
        for end in ends:
            end.transport.pause_reading()
            end.transport.write(bytes(MIB + 100_000))
        for end in ends:
            end.transport.close()
        for end in ends:
            assert isinstance(await end.lost, BrokenPipeError | None)


async def test_abort_is_a_reset_and_not_an_end_of_stream():
    async with protocols() as (ours, theirs):
        ours.transport.write(b"before")
        await until(lambda: theirs.data)
        ours.transport.abort()
        assert await ours.lost is None
        error = await theirs.lost
        assert isinstance(error, ConnectionResetError)
        assert isinstance(error, aiordma.ConnectionLostError)
        assert theirs.events == []


async def test_writing_to_a_closed_peer_is_a_broken_pipe():
    async with readers_and_writers() as ((reader, writer), (_, their_writer)):
        their_writer.write(b"last words")
        their_writer.close()
        assert await reader.read() == b"last words"
        writer.write(bytes(100_000))
        with pytest.raises(BrokenPipeError):
            await writer.drain()
        with pytest.raises(BrokenPipeError):
            await writer.wait_closed()


async def test_a_writer_that_never_yields_learns_of_a_failure_that_its_reader_has_yet_to_see():
    async def flood(writer):
        for _ in range(100):
            writer.write(bytes(10_000))
            await writer.drain()

    async with readers_and_writers() as ((_, writer), _):
        await turns(2)
        asyncio.get_running_loop().call_soon(
            writer.transport._pipe._ending.fail_as_lost, "it was cut"
        )
        writer.write(bytes(10_000))
        await asyncio.sleep(0)
        with pytest.raises(ConnectionResetError):
            await flood(writer)


@pytest.mark.one_loop
@pytest.mark.parametrize("is_read", [True, False])
async def test_a_closed_transport_has_its_grace_to_flush_when_the_program_ends(is_read):
    data = bytes(60_000 if is_read else 2 * MIB)  # the peer has to fetch either

    async def program(port):
        grace = 60 if is_read else 0.01
        _, writer = await streams.open_connection("localhost", port, cancel_grace=grace)
        writer.write(data)
        writer.close()

    class Peer(Recorder):
        def connection_made(self, transport):
            self.transport = transport
            if not is_read:
                transport.pause_reading()

    theirs = Peer()
    async with streams.create_server(lambda: theirs, "localhost", 0) as server:
        await asyncio.to_thread(asyncio.run, program(server.port))
        await until(lambda: hasattr(theirs, "transport"))
        theirs.transport.resume_reading()
        if is_read:
            assert (await theirs.lost, theirs.data) == (None, data)
        else:
            assert isinstance(await theirs.lost, ConnectionResetError)


async def test_a_half_closed_transport_ends_when_its_sending_is_cancelled_before_it_began():
    async with readers_and_writers() as ((reader, writer), (_, their_writer)):
        their_writer.write_eof()
        await reader.read()
        before = asyncio.all_tasks()
        writer.write(bytes(MIB))
        (sending,) = asyncio.all_tasks() - before
        sending.cancel()
        await asyncio.wait([sending])
        assert writer.is_closing()


async def test_a_buffered_protocol_gets_what_fits_and_can_pause_between():
    class Nibbler(Recorder, asyncio.BufferedProtocol):
        def get_buffer(self, hint):
            self.buffer = bytearray(7)
            return self.buffer

        def buffer_updated(self, nbytes):
            del self.buffer[nbytes:]  # which fails if the transport still holds it
            self.data += self.buffer
            self.transport.pause_reading()

    async with protocols(Nibbler) as (ours, theirs):
        ours.transport.write(b"0123456789")
        await until(lambda: theirs.data)
        assert theirs.data == b"0123456"
        theirs.transport.resume_reading()
        await until(lambda: len(theirs.data) > 7)
        assert theirs.data == b"0123456789"


@pytest.fixture
async def reported():
    """What reaches the loop's exception handler."""
    loop, errors = asyncio.get_running_loop(), []
    previous = loop.get_exception_handler()
    loop.set_exception_handler(lambda _, context: errors.append(context["exception"]))
    yield errors
    loop.set_exception_handler(previous)


async def test_a_protocol_that_raises_loses_its_connection(reported):
    class Faulty(Recorder):
        def data_received(self, data):
            raise KeyError(data)

    async with protocols(Faulty) as (ours, theirs):
        ours.transport.write(b"x")
        error = await theirs.lost
        assert isinstance(error, KeyError)
        assert reported == [error]
        assert isinstance(await ours.lost, ConnectionResetError)


async def test_a_server_outlives_a_factory_that_raises(reported):
    made = [Recorder(), None]
    async with streams.create_server(lambda: made.pop() or 1 / 0, "localhost", 0) as server:
        _, first = await streams.create_connection(Recorder, "localhost", server.port)
        assert isinstance(await first.lost, ConnectionResetError)
        _, second = await streams.create_connection(Recorder, "localhost", server.port)
        await until(lambda: not made)
    assert await second.lost is None
    assert [type(error) for error in reported] == [ZeroDivisionError]


async def test_the_life_of_a_server():
    name = contextvars.ContextVar("name")

    async def greet(reader, writer):
        writer.write(name.get())
        await reader.read()
        writer.close()

    name.set(b"context")
    server = await streams.start_server(greet, "localhost", 0, start_serving=False)
    reader, writer = await streams.open_connection("localhost", server.port)
    assert not server.is_serving()
    serving = asyncio.create_task(server.serve_forever())
    assert await reader.read(7) == b"context"
    server.close()
    await serving
    assert server.sockets == ()
    with pytest.raises(aiordma.ConnectError):
        await streams.open_connection("localhost", server.port)
    closed = asyncio.create_task(server.wait_closed())
    await turns(5)
    assert not closed.done()
    writer.close()
    await asyncio.gather(closed, writer.wait_closed())
    assert server.closed


@pytest.mark.one_loop
async def test_a_server_needs_no_host_or_no_port():
    async with (
        streams.start_server(print, port=0) as a,
        streams.create_server(Recorder, "localhost") as b,
    ):
        assert a.host == "0.0.0.0"
        assert b.port


async def test_cancelling_serve_forever_frees_everything():
    theirs = Recorder()
    server = await streams.create_server(lambda: theirs, "localhost", 0)
    serving = asyncio.create_task(server.serve_forever())
    _, ours = await streams.create_connection(Recorder, "localhost", server.port)
    await until(lambda: hasattr(theirs, "transport"))
    serving.cancel()
    assert isinstance(await ours.lost, ConnectionResetError)
    assert server.closed


@pytest.mark.one_loop
async def test_the_wire_is_plain_chunks_and_an_empty_message():
    async def shout(reader, writer):
        writer.write((await reader.read()).upper())
        writer.write_eof()
        await writer.wait_closed()

    async with streams.start_server(shout, "localhost", 0) as server:
        with pytest.raises(aiordma.ConnectError, match="streams"):
            await aiordma.messages.connect("localhost", server.port)
        pipe = await dial("localhost", server.port, None, 10, MessageSettings({}, "streams"))
        async with aiordma.messages.Connection(pipe) as raw:
            with pytest.raises(ValueError, match=str(MIB)):
                await raw.send(bytes(MIB + 1))
            for message in (b"ab", b"c", b""):
                await raw.send(message)
            assert [await raw.recv(), await raw.recv()] == [b"ABC", b""]
