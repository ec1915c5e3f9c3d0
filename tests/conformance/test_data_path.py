"""Every operation, on any device. tests/adoption runs this file again on adopted objects."""

import array
import random
from functools import partial

import anyio
import numpy as np
import pytest
from helpers import ALL_ACCESS, imm_if_any, landed, refusal_of

import aiordma
from aiordma import Access, Status

pytestmark = pytest.mark.anyio


def noise(nbytes):
    return random.Random(nbytes).randbytes(nbytes)


@pytest.fixture
async def target(qp_pair):
    """Memory of the second QP's that the first may do anything to."""
    async with qp_pair[1].device.alloc(256 << 10, access=ALL_ACCESS) as region:
        yield region


@pytest.fixture
async def local(qp_pair):
    async with qp_pair[0].device.alloc(256 << 10) as region:
        region.view[:] = noise(len(region))
        yield region


async def test_messages_arrive_whole_both_ways(qp_pair):
    a, b = qp_pair
    for size in (0, 1, 64, 97, 129, 1025, 4096):
        await a.send(noise(size))
        assert await b.recv() == noise(size)
        await b.send(noise(size)[::-1])
        assert await a.recv() == noise(size)[::-1]


async def test_any_buffer_can_be_sent(qp_pair, local):
    a, b = qp_pair
    matrix = np.arange(12, dtype=">i2").reshape(3, 4)
    for data, expected in [
        (bytearray(b"abc"), b"abc"),
        (memoryview(b"abcdef")[::2], b"ace"),
        (array.array("H", [0x4141]), b"AA"),
        (np.ones(1, [("OK", "u1")]), b"\1"),
        (matrix, matrix.tobytes()),
        (matrix.T, matrix.T.tobytes()),
        (np.empty((0, 3)), b""),
        (local[5:900], local.view[5:900]),
        ([], b""),
        ([b"<", local[:300], bytearray(b">")], b"<" + bytes(local.view[:300]) + b">"),
        ([local[i : i + 2] for i in range(0, 80, 2)], local.view[:80]),
    ]:
        await a.send(data)
        assert await b.recv() == expected


@pytest.mark.needs("send_immediates")
async def test_a_sends_immediate(qp_pair):
    a, b = qp_pair
    for imm in (None, 0, 0x01020304, 2**32 - 1):
        await a.send(b"abc", imm=imm)
        message = await b.recv_message()
        assert (message.data, message.nbytes, message.imm) == (b"abc", 3, imm)


@pytest.mark.needs("write_immediates")
async def test_a_writes_immediate(qp_pair, target):
    a, b = qp_pair
    await a.write(b"written", target.remote[:7], imm=7)
    with pytest.raises(aiordma.RdmaError, match="recv_message"):
        await b.recv()
    message = await b.recv_message()
    assert (message.data, message.nbytes, message.imm, message.is_write) == (b"", 7, 7, True)
    assert target.view[:7] == b"written"


@pytest.mark.needs("rnr_retries")
async def test_a_sender_waits_for_a_slow_receiver(qp_pair):
    a, b = qp_pair

    async def send_all():
        for number in range(200):
            await a.send(number.to_bytes(2) * 700)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(send_all)
        for number in range(200):
            assert await b.recv() == number.to_bytes(2) * 700


async def test_write_and_read(qp_pair, local, target):
    a, _ = qp_pair
    for size in (0, 1, 200, 16 << 10, (16 << 10) + 1, 200_001):
        for source in (local[3 : 3 + size], noise(size), bytearray(noise(size))[::-1]):
            expected = bytes(getattr(source, "view", source))
            await a.write(source, target.remote[9 : 9 + size])
            await landed(a, target)
            assert target.view[9 : 9 + size] == expected
        back = bytearray(size)
        await a.read(back, target.remote[9 : 9 + size])
        await a.read(local[:size], target.remote[9 : 9 + size])
        assert back == local.view[:size] == expected


async def test_a_read_is_not_done_before_its_data_is_there(qp_pair):
    """siw completes a later send first, unless that is fenced."""
    a, b = qp_pair
    data = noise(2 << 20)
    async with (
        b.device.register(bytearray(data), access=ALL_ACCESS) as source,
        a.device.alloc(len(data), access=ALL_ACCESS) as sink,
        anyio.create_task_group() as tasks,
    ):

        async def send_behind():
            while not a.stats().reads:
                await anyio.lowlevel.checkpoint()
            await a.send(b"behind")

        tasks.start_soon(send_behind)
        await a.read(sink, source.remote)
        assert sink.view[-64:] == data[-64:]
        assert sink.view == data
        assert await b.recv() == b"behind"


async def test_empty_reads_among_others(qp_pair, local, target):
    """siw answers an empty read wrongly if it is still answering the one before."""
    a, _ = qp_pair
    target.view[:] = noise(len(target))
    sizes = [0, 1, 70, 0, 0, 60_000, 0] * 2
    for _ in range(10):
        local.view[:] = bytes(len(local))
        await a.read_many((local[:size], target.remote[:size]) for size in sizes)
        await a.read([local[:0], local[60_000:60_070], local[:0]], target.remote[60_000:60_070])
        assert local.view[:60_071] == bytes(target.view[:60_070]) + b"\0"


async def test_scatter_and_gather_of_any_length(qp_pair, local, target):
    a, _ = qp_pair
    parts = [local[i * 100 : i * 100 + 10 + i] for i in range(11)]
    expected = b"".join(part.view for part in parts) + b"!"
    await a.write([*parts, b"", b"!"], target.remote[: len(expected)])
    await landed(a, target)
    assert target.view[: len(expected)] == expected
    local.view[:2000] = bytes(2000)
    tail = bytearray(1)
    await a.read([*parts, tail], target.remote[: len(expected)])
    assert b"".join(part.view for part in parts) + tail == expected


@pytest.mark.parametrize("count", [0, 1, 700])
async def test_many_pairs_are_longer_than_any_queue(qp_pair, local, target, count):
    a, _ = qp_pair
    there = random.Random(1).sample(range(0, len(target), 256), count)
    pairs = [
        (local[i * 200 : i * 200 + 200], target.remote[o : o + 200]) for i, o in enumerate(there)
    ]
    original = bytes(local.view[: count * 200])
    await a.write_many(iter(pairs))
    await landed(a, target)
    assert b"".join(target.view[o : o + 200] for o in there) == original
    local.view[:] = bytes(len(local))
    pages = aiordma.Pages(
        local, target.remote, local_offsets=np.arange(count) * 200, remote_offsets=there, nbytes=200
    )
    await a.read_many(pages)
    assert local.view[: count * 200] == original
    assert a.cq.stats().completions <= 3 + count // 8  # most requests are unsignaled


@pytest.mark.needs("atomics")
async def test_atomics(qp_pair, target):
    a, _ = qp_pair
    word = target.remote[8:16]
    assert await a.compare_swap(word, 1, 99) == 0
    assert await a.compare_swap(word, 0, 2**63 + 5) == 0
    assert await a.fetch_add(word, -6) == 2**63 + 5
    assert target.view.cast("Q")[1] == 2**63 - 1
    olds = []

    async def add():
        olds.append(await a.fetch_add(target.remote[:8], 1))

    async with anyio.create_task_group() as tasks:
        for _ in range(150):
            tasks.start_soon(add)
    assert sorted(olds) == list(range(150))


async def test_a_posted_send_can_be_awaited_again(qp_pair):
    a, b = qp_pair
    pending = a.post_send(b"posted", imm=imm_if_any(3))
    assert await b.recv() == b"posted"
    assert (await pending).nbytes == (await pending).nbytes == 6
    assert pending.done()


async def test_wrong_arguments_post_nothing(qp_pair, local, target):
    a, b = qp_pair
    remote = target.remote
    for error, text, call in [
        (TypeError, "bytes-like", partial(a.send, "text")),
        (TypeError, "pointers", partial(a.send, np.array([None]))),
        (TypeError, "pointers", partial(a.read, np.zeros(1, [("o", "O")]), remote[:8])),
        (ValueError, "imm", partial(a.send, b"", imm=2**32)),
        (ValueError, "imm", partial(a.send, b"", imm=-1)),
        (ValueError, "4 bytes and the remote side 5", partial(a.write, local[:4], remote[:5])),
        (TypeError, "RemoteRegion", partial(a.write, local, target)),
        (ValueError, "read-only", partial(a.read, b"abcd", remote[:4])),
        (ValueError, "contiguous", partial(a.read, np.zeros(4)[::2], remote[:16])),
        (ValueError, "8 bytes", partial(a.fetch_add, remote[4:12], 1)),
        (ValueError, "64 bits", partial(a.fetch_add, remote[:8], 2**64)),
        (ValueError, "1 bytes", partial(a.write_many, [(b"ok", remote[:2]), (b"x", remote[:2])])),
    ]:
        with pytest.raises(error, match=text):
            await call()
    assert a.stats().doorbells == 0
    await a.send(b"still well")
    assert await b.recv() == b"still well"


@pytest.mark.parametrize("mistake", ["rkey", "range", "access", "closed"])
async def test_a_refused_write_names_its_cause_to_all_behind_it(qp_pair, mistake):
    a, b = qp_pair
    access = Access.REMOTE_READ if mistake == "access" else Access.REMOTE_WRITE
    async with b.device.alloc(4096, access=access) as region:
        remote = aiordma.RemoteRegion(
            addr=region.addr + (4090 if mistake == "range" else 0),
            length=8,
            rkey=region.rkey ^ (0x5A if mistake == "rkey" else 0),
        )
        if mistake == "closed":
            await region.aclose()
        for call in (partial(a.write, b"12345678", remote), partial(a.send, b"x"), a.recv):
            error = await refusal_of(a, call(), r"rkey.*access=")
            if a.device.capabilities.transport != "iwarp":
                assert error.status is Status.REM_ACCESS_ERR
        assert region.view == bytes(4096)
    await refusal_of(b, b.recv(), "rkey")


async def test_an_oversized_message_is_explained_at_both_ends(qp_pair):
    a, b = qp_pair
    await a.send(b"fits")
    await refusal_of(a, a.send(bytes(4097)), "recv_size")
    assert await b.recv() == b"fits"
    await refusal_of(b, b.recv(), "recv_size")


async def test_stats_count_what_was_done(qp_pair, target):
    a, b = qp_pair
    await a.send(b"12345")
    await a.write(b"123", target.remote[:3])
    await a.read(bytearray(2), target.remote[:2])
    if has_atomics := a.device.capabilities.atomics:
        await a.fetch_add(target.remote[8:16], 1)
    await b.recv()
    ours, theirs = a.stats(), b.stats()
    assert (ours.sends, ours.writes, ours.reads, ours.atomics) == (1, 1, 1, has_atomics)
    assert (ours.bytes_sent, ours.bytes_written, ours.bytes_read) == (5, 3, 2)
    assert (theirs.receives, theirs.bytes_received) == (1, 5)
    assert 0 < ours.pinned_bytes <= 256 << 10
