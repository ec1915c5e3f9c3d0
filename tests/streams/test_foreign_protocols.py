"""Code that is not ours, on our transport."""

import asyncio
import random
import runpy

import pytest
from helpers import ROOT, until

from aiordma import streams

pytestmark = [pytest.mark.anyio, pytest.mark.asyncio_only]


@pytest.fixture
async def example(rdma_device):
    """The example's names. Transports close in the background, so this waits for them."""
    resources = rdma_device._runtime.resources
    before = set(resources)
    yield runpy.run_path(str(ROOT / "examples/aiohttp_over_rdma.py"))
    await until(lambda: set(resources) == before)


async def test_the_example(example, capsys):
    await example["main"]()
    assert capsys.readouterr().out == "200 {'hello': 'rdma'}\n"


async def test_aiohttp_uploads_files_and_websockets_on_one_connection(example, tmp_path):
    import aiohttp
    from aiohttp import web

    noise = random.Random(1).randbytes(300_000)
    (tmp_path / "file").write_bytes(noise)
    peers = set()

    async def echo(request):
        peers.add(request.transport.get_extra_info("peername"))
        return web.Response(body=await request.read())

    async def chat(request):
        peers.add(request.transport.get_extra_info("peername"))
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        async for message in socket:
            await socket.send_str(message.data[::-1])
        return socket

    app = web.Application()
    app.add_routes([web.post("/echo", echo), web.get("/chat", chat), web.static("/", tmp_path)])
    runner = web.AppRunner(app)
    await runner.setup()
    site = example["RdmaSite"](runner, "localhost", 0)
    await site.start()
    async with aiohttp.ClientSession(site.name, connector=example["RdmaConnector"]()) as session:
        async with session.post("/echo", data=noise) as response:
            assert await response.read() == noise
        async with session.get("/file") as response:
            assert await response.read() == noise
        async with session.ws_connect("/chat") as socket:
            await socket.send_str("hello")
            assert await socket.receive_str() == "olleh"
    await runner.cleanup()
    assert len(peers) == 1


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_start_tls_on_asyncios_own_loop(rdma_device, anyio_backend):
    import ssl

    import trustme

    authority = trustme.CA()
    ours, theirs = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.configure_trust(ours)
    authority.issue_cert("localhost").configure_cert(theirs)
    closed = asyncio.Event()

    async def shout(reader, writer):
        writer.write(b"go ahead\n")
        await writer.start_tls(theirs)
        writer.write((await reader.readline()).upper())
        writer.close()
        await writer.wait_closed()
        closed.set()

    async with streams.start_server(shout, "localhost", 0) as server:
        reader, writer = await streams.open_connection("localhost", server.port)
        await reader.readline()
        await writer.start_tls(ours, server_hostname="localhost")
        writer.write(b"secret\n")
        assert await reader.read() == b"SECRET\n"
        writer.close()
        await asyncio.gather(writer.wait_closed(), closed.wait())
