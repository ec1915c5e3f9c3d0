"""The formats in docs/streams.md and docs/dask.md, against the version 1 peer."""

import random

import anyio
import pytest
from release.meeting import as_client, as_server, together
from release.version1 import CLOSE, Terms, number

from aiordma import streams

pytestmark = [pytest.mark.anyio, pytest.mark.one_loop, pytest.mark.usefixtures("rdma_device")]

NOISE = random.Random(1).randbytes((1 << 20) + 1)


@pytest.fixture(params=["client", "server"])
async def ends(request, rdma_device):
    """The peer, and today's stream."""
    terms = Terms(largest_message=1 << 20)
    if request.param == "client":
        async with (
            streams.listen("127.0.0.1", 0) as listener,
            as_client(listener, "streams", terms) as peer,
            await listener.accept() as stream,
        ):
            yield peer, stream
    else:
        async with as_server(streams.connect, "streams", terms) as (peer, stream), stream:
            yield peer, stream


async def test_a_stream_is_chunks_and_an_empty_message_each_way(ends):
    async def send():
        await stream.send(NOISE)
        await stream.send_eof()

    async def receive():
        chunks = []
        while chunk := await peer.recv():
            chunks.append(chunk)
        return b"".join(chunks)

    peer, stream = ends
    assert peer.theirs.largest_message == 1 << 20
    for chunk in b"ab", b"c", b"":
        await peer.send(chunk)
    assert b"".join([chunk async for chunk in stream]) == b"abc"
    assert await together(send(), receive()) == [None, NOISE]
    await together(stream.aclose(), peer.until(lambda: CLOSE in peer.heard))


async def test_an_orderly_close_ends_a_stream(ends):
    peer, stream = ends
    await peer.send(b"last")
    peer.qp.post_send(b"\x0a\x00")
    assert await stream.receive() == b"last"
    with pytest.raises(anyio.EndOfStream):
        await stream.receive()


@pytest.mark.dask
@pytest.mark.asyncio_only
async def test_dasks_frames_of_up_to_16384_bytes_ride_in_the_first_message():
    from distributed.protocol import to_serialize

    from aiordma.dask import RdmaBackend

    def connect(host, port):
        return RdmaBackend().get_connector().connect(f"{host}:{port}")

    async def send_it_back():
        first, large = await peer.recv(), await peer.recv()
        count = number(first[:4])
        sizes = [number(first[4 + 8 * index : 12 + 8 * index]) for index in range(count)]
        assert [size for size in sizes if size >= 16384] == [16384, 16385]
        assert len(first) == 4 + 8 * count + sum(sizes) - 16385
        assert values[0] in first
        assert large == values[1]
        await peer.send(first)
        await peer.send(large)

    values = [NOISE[:16384], NOISE[-16385:]]
    async with as_server(connect, "dask") as (peer, comm):
        try:
            message = [to_serialize(value) for value in values]
            _, _, back = await together(comm.write(message), send_it_back(), comm.read())
            assert list(back) == values
        finally:
            await comm.close()
