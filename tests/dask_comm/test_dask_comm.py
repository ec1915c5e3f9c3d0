"""The comm itself, in one process. Dask is slow to import, so that waits until a test runs."""

import asyncio
import contextvars
import errno
import gc
import os
import pickle
import socket
import types
import weakref
from contextlib import asynccontextmanager

import numpy as np
import pytest
from helpers import on_soft, turns, until

import aiordma

pytestmark = [pytest.mark.dask, pytest.mark.anyio, pytest.mark.asyncio_only, pytest.mark.one_loop]

DEADLINE = 60  # seconds, after which a wait counts as a hang


@pytest.fixture
async def comm(rdma_device):
    """`distributed.comm`. Afterwards, every connection must go away."""
    import distributed.comm

    resources = rdma_device._runtime.resources
    before = set(resources)
    yield distributed.comm
    await until(lambda: set(resources) == before)


@asynccontextmanager
async def comm_pair(comm, address="rdma://127.0.0.1"):
    accepted = asyncio.Queue()
    async with comm.listen(address, accepted.put) as listener:
        ends = await comm.connect(listener.contact_address), await accepted.get()
    try:
        yield ends
    finally:
        for end in ends:
            end.abort()


@pytest.fixture(autouse=True)
def low_copy_limit(monkeypatch):
    """So that an array that is read in place need not be slow to send in the lab."""
    monkeypatch.setattr("aiordma._pipe.options.COPY_LIMIT", 48 << 10)


async def test_arrays_are_read_straight_into_place(comm):
    from distributed.protocol import to_serialize

    arrays = [np.arange(count) for count in (0, 3, 2048, 6145, 100_000)]
    async with comm_pair(comm) as (a, b):
        message = {"op": "data", "arrays": [to_serialize(array) for array in arrays]}
        nbytes, got = await asyncio.gather(a.write(message), b.read())
        stats = b._pipe.counters()
    for sent, received in zip(arrays, got["arrays"], strict=True):
        assert np.array_equal(sent, received)
        assert received.flags.writeable
        assert received.flags.aligned
    assert nbytes > sum(array.nbytes for array in arrays)
    assert stats["bytes_read"] >= arrays[-1].nbytes + arrays[-2].nbytes
    assert stats["messages_received"] == 4  # Dask's handshake, the small frames, and two large ones


class Matrix:
    """Gives pickle its array as it lies in memory."""

    def __init__(self, array):
        self.array = array

    def __reduce_ex__(self, protocol):
        order = "F" if self.array.flags.f_contiguous else "C"
        return np.ndarray, (self.array.shape, "f8", pickle.PickleBuffer(self.array), 0, None, order)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("shape", [(3, 4), (300, 400), (20, 30, 40), (0, 5), ()])
async def test_a_pickle_buffer_travels_in_memory_order(comm, shape, order):
    from distributed.protocol import to_serialize

    array = np.array(np.random.default_rng(0).random(shape), order=order)
    async with comm_pair(comm) as (a, b):
        _, got = await asyncio.gather(a.write([to_serialize(Matrix(array))]), b.read())
    assert np.array_equal(got[0], array)


async def test_every_kind_of_frame_has_the_bytes_that_it_has_over_tcp(comm):
    from distributed.protocol import Serialized

    grid = np.arange(120_000.0).reshape(300, 400)
    frames = [grid.data, grid.T.data, grid[::2].data, grid[0, ::-1].data, bytearray(b"abc"), b""]
    arrived = {}
    for scheme in ("tcp", "rdma"):
        async with comm_pair(comm, f"{scheme}://127.0.0.1") as (a, b):
            b.deserialize = False
            _, got = await asyncio.gather(a.write([Serialized({}, frames)]), b.read())
        arrived[scheme] = [bytes(frame) for frame in got[0].frames]
    same = [ours == tcps for ours, tcps in zip(arrived["rdma"], arrived["tcp"], strict=True)]
    assert same == [True] * len(frames)


async def test_both_ends_write_before_they_read_and_may_then_change_their_arrays(comm):
    from distributed.protocol import to_serialize

    array = np.ones(200_000)
    async with comm_pair(comm) as ends, asyncio.timeout(DEADLINE):
        for end in ends:
            await end.write([to_serialize(array)])
            for number in range(100):
                await end.write(number)
        array[:] = 0
        for end in ends:
            assert (await end.read())[0].all()
            assert [await end.read() for _ in range(100)] == list(range(100))
            assert end._pipe.counters()["bytes_read"] == array.nbytes


async def test_reading_ahead_stops_at_its_bound_and_a_read_resumes_it(comm, monkeypatch):
    from distributed.protocol import to_serialize

    monkeypatch.setattr("aiordma.dask._inbox.READ_AHEAD", 150_000)
    message = [to_serialize(np.ones(100_000, "u1"))]
    async with comm_pair(comm) as (a, b):
        await a.write(message)
        await a.write(message)
        third = asyncio.create_task(a.write(message))
        for number in range(20):  # round trips enough for the third to have been read
            await b.write(number)
            await a.read()
        assert not third.done()
        assert b._pipe.counters()["bytes_read"] == 200_000
        await b.read()
        await third


async def test_two_ends_that_close_while_writing_do_not_wait_for_each_other(comm, monkeypatch):
    import dask
    from distributed.protocol import to_serialize

    monkeypatch.setattr("aiordma.dask._inbox.READ_AHEAD", 1)
    message = [to_serialize(np.ones(100_000, "u1"))]
    async with comm_pair(comm) as ends, asyncio.timeout(DEADLINE):
        for end in ends:
            await end.write(message)
        with dask.config.set({"distributed.comm.timeouts.tcp": "1h"}):
            writes = [asyncio.create_task(end.write(message)) for end in ends]
            await asyncio.gather(*(end.close() for end in ends))
        outcomes = await asyncio.gather(*writes, return_exceptions=True)
    assert any(isinstance(outcome, int) for outcome in outcomes)


async def test_a_message_that_was_read_is_not_kept_alive(comm):
    from distributed.protocol import to_serialize
    from distributed.protocol.utils_test import get_host_array

    async with comm_pair(comm) as (a, b):
        await a.write([to_serialize(np.ones(100_000))])
        memory = weakref.ref(get_host_array((await b.read())[0]))
        gc.collect()
        assert memory() is None


async def test_a_message_wakes_one_of_many_readers(comm):
    wakes = 0

    @types.coroutine
    def counted(coroutine):
        nonlocal wakes
        try:
            while True:
                yield coroutine.send(None)
                wakes += 1
        except StopIteration as stop:
            return stop.value

    async def read(end):
        return await counted(end.read())

    async with comm_pair(comm) as (a, b):
        readers = [asyncio.create_task(read(b)) for _ in range(100)]
        for number, reader in enumerate(readers):
            await a.write(number)
            assert await reader == number
    assert wakes <= 3 * len(readers)


@pytest.mark.soft
async def test_a_listener_says_that_its_device_was_removed(comm, rdma_device, rdma_faults, caplog):
    import dask

    with dask.config.set({"distributed.comm.rdma": {"device": rdma_device}}):
        async with comm.listen("rdma://127.0.0.1", print) as listener, asyncio.timeout(DEADLINE):
            rdma_faults.remove_device()
            await until(lambda: listener._listener.closed)
    (record,) = [record for record in caplog.records if listener.listen_address in record.message]
    assert record.levelname == "ERROR"
    assert "removed" in record.message


async def test_concurrent_writes_stay_whole_and_close_lets_them_finish(comm):
    from distributed.protocol import to_serialize

    async with comm_pair(comm) as (a, b):
        messages = [[to_serialize(np.full(9000, n)), to_serialize(np.ones(9000))] for n in range(3)]
        writing = asyncio.gather(*map(a.write, messages), a.close())
        assert [(await b.read())[0][0] for _ in messages] == [0, 1, 2]
        await writing
        with pytest.raises(comm.CommClosedError):
            await b.read()
        with pytest.raises(comm.CommClosedError):
            await a.write("late")
        assert a.closed()
        assert b.closed()


async def test_a_last_reply_survives_an_abort_and_an_idle_comm_notices(comm):
    async with comm_pair(comm) as (a, b):
        for number in range(5):
            await a.write(number)
        a.abort()
        assert a.closed()
        assert [await b.read() for _ in range(5)] == list(range(5))
        await until(b.closed)


async def test_a_cancelled_read_ends_the_comm(comm):
    async with comm_pair(comm) as (a, b):
        reading = asyncio.create_task(a.read())
        await turns(3)
        reading.cancel()
        with pytest.raises(comm.CommClosedError):
            await b.read()
        assert a.closed()


async def test_a_handler_runs_in_the_listeners_context_under_a_plain_task_factory(comm):
    place, accepted = contextvars.ContextVar("place"), asyncio.Queue()
    loop = asyncio.get_running_loop()

    async def handle(end):
        accepted.put_nowait((end, place.get()))

    place.set("at the listener")
    async with comm.listen("rdma://127.0.0.1", handle) as listener:
        place.set("at the client")
        loop.set_task_factory(lambda loop, run, **_: asyncio.Task(run, loop=loop))
        try:
            client = await comm.connect(listener.contact_address)
            server, seen = await accepted.get()
        finally:
            loop.set_task_factory(None)
    client.abort()
    server.abort()
    assert seen == "at the listener"


async def test_a_forgotten_comm_is_closed(comm):
    accepted = asyncio.Queue()
    async with comm.listen("rdma://127.0.0.1", accepted.put) as listener:
        await comm.connect(listener.contact_address)
        gc.collect()
        with pytest.raises(comm.CommClosedError):
            await (await accepted.get()).read()


async def test_a_comm_that_is_collected_on_another_thread_is_closed(comm):
    accepted = asyncio.Queue()
    asyncio.get_running_loop().set_debug(True)  # which refuses calls from other threads
    async with comm.listen("rdma://127.0.0.1", accepted.put) as listener:
        held = [await comm.connect(listener.contact_address)]
        await asyncio.to_thread(lambda: (held.clear(), gc.collect()))
        with pytest.raises(comm.CommClosedError):
            await (await accepted.get()).read()


@pytest.mark.parametrize(
    "messages",
    [
        [b"\0"],
        [b"\xff\xff\xff\xff"],
        [b"\0\0\0\1" + (3).to_bytes(8) + b"ab"],
        [b"\0\0\0\1" + (1 << 60).to_bytes(8), b"short"],
    ],
)
async def test_what_is_not_frames_ends_the_comm(comm, messages):
    async with comm_pair(comm) as (a, b):
        for message in messages:
            await a._pipe.send(message)
        with pytest.raises(comm.CommClosedError, match="frame"):
            await b.read()
        assert b.closed()


async def test_the_wire_format(comm):
    from aiordma._pipe import bind, dial
    from aiordma.dask._config import configured
    from aiordma.dask._frames import send_frames
    from aiordma.messages import Connection, Listener

    _, settings = configured()
    async with (
        Listener(await bind("127.0.0.1", 0, None, 1, 10, settings)) as listener,
        Connection(await dial(listener.host, listener.port, None, None, settings)) as a,
        listener.accept() as b,
    ):
        sending = asyncio.create_task(send_frames(a, [b"ab", bytes(16385), b"", b"c"]))
        sizes = b"".join(size.to_bytes(8) for size in (2, 16385, 0, 1))
        assert await b.recv() == b"\0\0\0\4" + sizes + b"abc"
        assert await b.recv() == bytes(16385)
        await sending


async def test_a_wildcard_listener_finds_its_address_without_a_socket(comm, monkeypatch):
    from distributed.comm.addressing import get_address_host, get_local_address_for

    def refuse(*_):
        raise AssertionError("it asked for a route")

    expected = "127.0.0.1" if on_soft() else os.environ.get("AIORDMA_LAB_ADDRESS")
    monkeypatch.setattr(socket.socket, "connect", refuse)
    async with comm.listen("rdma://", print) as listener:
        host = get_address_host(listener.contact_address)
        assert get_address_host(listener.listen_address) == "0.0.0.0"
    assert host == (expected or host) != "0.0.0.0"
    assert get_local_address_for("rdma://127.0.0.1:1") == f"rdma://{host}"


async def test_a_taken_port_has_the_errno_that_dask_looks_for(comm):
    async with comm.listen("rdma://127.0.0.1", print) as listener:
        with pytest.raises(OSError, match="Another listener") as caught:
            await comm.listen(listener.listen_address, print)
    assert caught.value.errno == errno.EADDRINUSE


async def test_encryption_is_refused(comm):
    with pytest.raises(RuntimeError, match="encryption required"):
        comm.listen("rdma://127.0.0.1", print, require_encryption=True)
    with pytest.raises(RuntimeError, match="encryption required"):
        await comm.connect("rdma://127.0.0.1:1", require_encryption=True)


async def test_options_come_from_dasks_configuration(comm):
    import dask

    connector = comm.registry.get_backend("rdma").get_connector()
    options = {"secret": "key", "send-depth": 16, "keepalive": "2m", "busy-poll": "50us"}
    with dask.config.set({"distributed.comm.rdma": options}):
        listener = await comm.listen("rdma://127.0.0.1", lambda end: end.close())
        ours = await comm.connect(listener.contact_address)
        await ours.close()
    assert ours._pipe._keepalive._seconds == 120
    with pytest.raises(aiordma.ConnectError, match="secret"):
        await connector.connect(listener.contact_address.removeprefix("rdma://"))
    listener.stop()


async def test_probes_leave_a_live_connection_alone(comm):
    import dask

    with dask.config.set({"distributed.comm.timeouts.tcp": "20ms"}):
        async with comm_pair(comm) as (a, b):
            await until(lambda: a._pipe.counters()["writes"] > 2)
            await a.write("still here")
            assert await b.read() == "still here"


@pytest.mark.soft
async def test_a_dead_host_fails_a_read(comm, rdma_faults):
    import dask

    options = {"timeouts.tcp": "20ms", "rdma.ack-timeout": 0.001}
    with dask.config.set({f"distributed.comm.{name}": value for name, value in options.items()}):
        async with comm_pair(comm) as (a, _):
            rdma_faults.silence(a)
            with pytest.raises(comm.CommClosedError, match="did not answer"):
                await a.read()
