"""anyio's stream and listener, on every loop."""

import random
import subprocess

import anyio
import pytest
from anyio.abc import SocketAttribute
from helpers import PYTHON, turns

from aiordma import streams

pytestmark = pytest.mark.anyio

MIB = 1 << 20


@pytest.fixture
async def ends(rdma_device):
    async with (
        streams.listen("localhost", 0) as listener,
        streams.connect("localhost", listener.extra(SocketAttribute.local_port)) as client,
        listener.accept() as server,
    ):
        yield client, server


async def read_all(stream):
    return b"".join([chunk async for chunk in stream])


async def test_bytes_max_bytes_and_half_close(ends):
    client, server = ends
    assert client.extra(SocketAttribute.remote_address) == server.extra(
        SocketAttribute.local_address
    )
    noise = random.Random(1).randbytes(100_000)
    for item in (b"abc", b"", bytearray(b"de"), noise):  # with nobody receiving yet
        await client.send(item)
    await client.send_eof()
    await client.send_eof()
    with pytest.raises(anyio.ClosedResourceError):
        await client.send(b"late")
    assert await server.receive(2) == b"ab"
    assert await read_all(server) == b"cde" + noise
    await server.send(b"the other way")
    await server.aclose()
    assert await read_all(client) == b"the other way"


@pytest.mark.one_loop
async def test_a_sender_waits_for_its_receiver(ends):
    client, server = ends
    sent = []

    async def send():
        await client.send(bytes(MIB))
        sent.append("what the receiver buffers")
        await client.send(bytes(MIB + 1))
        sent.append("more")
        await client.aclose()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(send)
        while not sent:
            await turns(1)
        await turns(200)
        assert len(sent) == 1
        with pytest.raises(anyio.BusyResourceError):
            await client.send(b"x")
        assert await read_all(server) == bytes(2 * MIB + 1)


async def test_cancelling_loses_nothing_and_abort_breaks_the_stream(ends):
    client, server = ends
    await client.send(b"kept")
    assert await server.receive(1) == b"k"
    with anyio.CancelScope() as scope:
        scope.cancel()
        await server.receive()
    assert scope.cancelled_caught
    client.abort()
    assert await server.receive() == b"ept"
    for call in (server.receive, lambda: server.send(b"x")):
        with pytest.raises(anyio.BrokenResourceError) as caught:
            await call()
        assert isinstance(caught.value.__cause__, ConnectionResetError)


async def test_closing_wakes_a_receiver_and_breaks_the_peers_sends(ends):
    client, server = ends

    async def receive():
        with pytest.raises(anyio.ClosedResourceError):
            await client.receive()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(receive)
        await turns(5)
        with pytest.raises(anyio.BusyResourceError):
            await client.receive()
        await client.aclose()
    assert await read_all(server) == b""
    await server.send_eof()
    with pytest.raises(anyio.ClosedResourceError):
        await client.send(b"x")


async def test_anyios_tls_runs_on_top(rdma_device):
    import ssl

    import trustme
    from anyio.streams.tls import TLSAttribute, TLSListener, TLSStream

    authority = trustme.CA()
    ours, theirs = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.configure_trust(ours)
    authority.issue_cert("localhost").configure_cert(theirs)
    served = anyio.Event()

    async def shout(stream):
        async with stream:
            await stream.send((await stream.receive()).upper() * 10_000)
        served.set()

    async with streams.listen("localhost", 0) as listener, anyio.create_task_group() as tasks:
        tasks.start_soon(TLSListener(listener, theirs).serve, shout)
        plain = await streams.connect("localhost", listener.port)
        async with await TLSStream.wrap(plain, hostname="localhost", ssl_context=ours) as stream:
            assert stream.extra(TLSAttribute.tls_version) == "TLSv1.3"
            await stream.send(b"secret")
            assert await read_all(stream) == b"SECRET" * 10_000
        await served.wait()
        tasks.cancel_scope.cancel()
    with pytest.raises(anyio.ClosedResourceError):
        await listener.accept()


@pytest.mark.soft
def test_the_asyncio_half_needs_no_anyio():
    code = "import sys, aiordma.streams; print('anyio' in sys.modules)"
    assert subprocess.check_output([*PYTHON, "-c", code], text=True) == "False\n"
