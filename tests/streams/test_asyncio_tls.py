"""`ssl=` on asyncio's streams and protocols."""

import asyncio
import os
import ssl

import pytest
import trustme

from aiordma import streams

pytestmark = [pytest.mark.anyio, pytest.mark.asyncio_only, pytest.mark.usefixtures("rdma_device")]


@pytest.fixture(scope="module")
def authority():
    return trustme.CA()


@pytest.fixture(scope="module")
def client_context(authority):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.configure_trust(context)
    return context


@pytest.fixture(scope="module")
def server_context(authority):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("localhost", "node.example").configure_cert(context)
    return context


async def echo(reader, writer):
    while data := await reader.read(1 << 16):
        writer.write(data)
        await writer.drain()
    writer.close()


@pytest.mark.parametrize("name", [None, "node.example"])
async def test_data_crosses_both_ways(client_context, server_context, name):
    data = os.urandom(1_500_000)
    timeouts = {"ssl_handshake_timeout": float("inf"), "ssl_shutdown_timeout": 60}
    async with streams.start_server(echo, "localhost", ssl=server_context, **timeouts) as server:
        reader, writer = await streams.open_connection(
            "localhost", server.port, ssl=client_context, server_hostname=name, **timeouts
        )
        assert writer.get_extra_info("ssl_object").server_hostname == (name or "localhost")
        assert writer.get_extra_info("peername")[1] == server.port
        writer.write(data)
        assert await reader.readexactly(len(data)) == data
        writer.close()
        await writer.wait_closed()


async def test_true_means_the_systems_authorities(authority, server_context, monkeypatch):
    async with streams.start_server(echo, "localhost", ssl=server_context) as server:
        with pytest.raises(ssl.SSLCertVerificationError):
            await streams.open_connection("localhost", server.port, ssl=True)
        with authority.cert_pem.tempfile() as path:
            monkeypatch.setenv("SSL_CERT_FILE", path)
            _, writer = await streams.open_connection("localhost", server.port, ssl=True)
        assert ("DNS", "localhost") in writer.get_extra_info("peercert")["subjectAltName"]
        writer.close()
        await writer.wait_closed()


async def test_a_wrong_name_or_a_plain_client_never_reaches_the_handler(
    client_context, server_context
):
    served = []
    async with streams.start_server(
        lambda *pair: served.append(pair), "localhost", ssl=server_context
    ) as server:
        with pytest.raises(ssl.SSLCertVerificationError, match="other"):
            await streams.open_connection(
                "localhost", server.port, ssl=client_context, server_hostname="other.example"
            )
        reader, writer = await streams.open_connection("localhost", server.port)
        writer.write(b"GET / HTTP/1.1\r\n\r\n")
        with pytest.raises(ConnectionResetError):
            await reader.read()
    assert not served


async def test_a_silent_server_meets_the_handshake_timeout(client_context):
    async with streams.create_server(asyncio.Protocol, "localhost") as server:
        with pytest.raises(ConnectionAbortedError, match="handshake"):
            await streams.open_connection(
                "localhost", server.port, ssl=client_context, ssl_handshake_timeout=0.01
            )


async def test_a_silent_client_meets_the_handshake_timeout(server_context):
    options = {"ssl": server_context, "ssl_handshake_timeout": 0.01}
    async with streams.start_server(echo, "localhost", **options) as server:
        reader, _ = await streams.open_connection("localhost", server.port)
        with pytest.raises(ConnectionResetError):
            await reader.read()


async def test_a_peer_that_does_not_read_meets_the_shutdown_timeout(client_context, server_context):
    accepted = asyncio.Queue()

    class Deaf(asyncio.Protocol):
        def connection_made(self, transport):
            transport.pause_reading()
            accepted.put_nowait(transport)

    async with streams.create_server(Deaf, "localhost", ssl=server_context) as server:
        _, writer = await streams.open_connection(
            "localhost", server.port, ssl=client_context, ssl_shutdown_timeout=0.01
        )
        await accepted.get()
        writer.close()
        with pytest.raises(TimeoutError):
            await writer.wait_closed()


async def test_cancelling_the_handshake_leaves_nothing(client_context):
    accepted = asyncio.Queue()
    async with streams.start_server(lambda *pair: accepted.put_nowait(pair), "localhost") as server:
        opening = asyncio.create_task(
            streams.open_connection("localhost", server.port, ssl=client_context)
        )
        reader, _writer = await accepted.get()
        assert await reader.readexactly(1) == b"\x16"  # a TLS handshake record
        opening.cancel()
        with pytest.raises(ConnectionResetError):
            await reader.read()


async def test_a_closing_server_sends_what_tls_still_holds(client_context, server_context):
    written = asyncio.Event()

    class Talker(asyncio.Protocol):
        def connection_made(self, transport):
            transport.write(bytes(200_000))  # which pauses the layer below TLS
            transport.write(b"end")
            server.close_clients()
            written.set()

    async with streams.create_server(Talker, "localhost", ssl=server_context) as server:
        reader, writer = await streams.open_connection("localhost", server.port, ssl=client_context)
        await written.wait()
        assert await reader.read() == bytes(200_000) + b"end"
        writer.close()
        await writer.wait_closed()


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"server_hostname": "a"}, ValueError, "only meaningful with ssl"),
        ({"ssl_handshake_timeout": 1}, ValueError, "only meaningful with ssl"),
        ({"ssl": True, "ssl_shutdown_timeout": 0}, ValueError, "positive"),
        ({"ssl": "yes"}, TypeError, "SSLContext"),
    ],
)
async def test_a_clients_mistakes(options, error, words):
    async with streams.start_server(echo, "localhost") as server:
        with pytest.raises(error, match=words):
            await streams.open_connection("localhost", server.port, **options)


async def test_a_server_needs_a_certificate():
    with pytest.raises(TypeError, match="certificate"):
        await streams.start_server(echo, "localhost", ssl=True)
