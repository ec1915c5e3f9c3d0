"""Today's messages against the version 1 peer, which is the client and then the server."""

import random
from contextlib import asynccontextmanager, suppress
from functools import partial

import anyio
import pytest
from helpers import until
from release import version1
from release.meeting import as_client, as_server, together
from release.version1 import (
    BEGIN,
    CLOSE,
    CREDIT,
    OFFER,
    PART,
    PING,
    RELEASE,
    USUAL,
    WHOLE,
    WITHDRAW,
    Terms,
    place,
)

import aiordma
from aiordma import messages

pytestmark = [pytest.mark.anyio, pytest.mark.one_loop, pytest.mark.usefixtures("rdma_device")]

NOISE = random.Random(1).randbytes(200_000)
TERMS = {
    "least": Terms(window=4, largest_frame=256),
    "usual": USUAL,
    "later": Terms(window=255, largest_frame=8192, largest_message=2**64 - 1, tail=b"\xff" * 40),
}
any_terms = pytest.mark.parametrize("terms", TERMS.values(), ids=TERMS)


@pytest.fixture(params=["client", "server"])
def meet(request):
    """`async with meet(terms, **options) as (peer, connection)`."""

    @asynccontextmanager
    async def meeting(terms=USUAL, **options):
        options["rnr_retries"] = 0
        key = options["secret"].encode("utf-8") if "secret" in options else None
        if request.param == "client":
            async with (
                messages.listen("127.0.0.1", 0, **options) as listener,
                as_client(listener, "messages", terms, key) as peer,
                listener.accept() as connection,
            ):
                yield peer, connection
        else:
            connect = partial(messages.connect, **options)
            async with as_server(connect, "messages", terms, key) as (peer, connection), connection:
                yield peer, connection

    return meeting


@any_terms
@pytest.mark.parametrize("options", [{}, {"secret": "clé"}], ids=["open", "secret"])
async def test_hello_proof_and_whole(meet, terms, options):
    async with meet(terms, max_size=123_456, **options) as (peer, connection):
        assert peer.theirs.largest_message == 123_456
        for message in b"", b"hello", NOISE[: peer.theirs.largest_frame - 2]:
            await peer.send_frame(WHOLE, message)
            assert await connection.recv() == message
        for message in b"", b"hello":
            await connection.send(message)
            assert await peer.recv() == message


async def test_the_peers_largest_message_is_heeded(meet):
    async with meet(Terms(largest_message=300)) as (peer, connection):
        with pytest.raises(ValueError, match="300"):
            await connection.send(bytes(301))
        await connection.send(bytes(300))
        assert await peer.recv() == bytes(300)


@any_terms
async def test_long_messages_to_the_peer(meet, terms):
    async with meet(terms, copy_limit=20_000) as (peer, connection):
        for size in terms.largest_frame - 2, terms.largest_frame - 1, 20_000, 20_001, 200_000:
            _, message = await together(connection.send(NOISE[:size]), peer.recv())
            assert message == NOISE[:size]
        assert {BEGIN, PART, OFFER} <= set(peer.heard)


@pytest.mark.parametrize("first", [0, 3])
async def test_a_long_message_of_parts_and_offers_from_the_peer(meet, first):
    async def send():
        await peer.send_frame(BEGIN, b"\0\0\0\0\0\0\x1b\x58" + NOISE[:first])  # of 7,000 bytes
        await peer.send_frame(PART, NOISE[first:100])
        for start in range(100, 6100, 1000):
            await peer.send_frame(OFFER, place(region[start : start + 1000].remote))
        await peer.send_frame(PART, NOISE[6100:7000])
        await peer.until(lambda: peer.offers == 0)

    async with (
        meet() as (peer, connection),
        peer.qp.device.alloc(7000, access=aiordma.Access.REMOTE_READ) as region,
    ):
        region.view[:] = NOISE[:7000]
        _, message = await together(send(), connection.recv())
        assert message == NOISE[:7000]
        assert peer.heard.count(RELEASE) == 6


async def test_the_peer_withdraws(meet):
    async with (
        meet() as (peer, connection),
        peer.qp.device.alloc(100, access=aiordma.Access.REMOTE_READ) as region,
    ):
        await peer.send_frame(BEGIN, b"\0\0\0\0\0\0\1\0start")
        await peer.send_frame(OFFER, place(region.remote))
        await peer.send_frame(WITHDRAW)
        await peer.until(lambda: peer.offers == 0)
        await peer.send(b"next")
        assert await connection.recv() == b"next"


async def test_a_cancelled_send_is_withdrawn(meet):
    async with meet(cancel_grace=100) as (peer, connection):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(connection.send, bytearray(NOISE))
            await peer.until(lambda: OFFER in peer.heard)
            tasks.cancel_scope.cancel()
            with anyio.CancelScope(shield=True):
                await peer.until(lambda: WITHDRAW in peer.heard)
                assert await peer.recv() is None
        await connection.send(b"next")
        assert await peer.recv() == b"next"


@any_terms
async def test_credits_come_back_both_ways(meet, terms):
    async def send(end, count):
        for index in range(count):
            await end.send(b"%d" % index)

    async def receive(end, count):
        for index in range(count):
            assert await end.recv() == b"%d" % index

    async with meet(terms) as (peer, connection):
        count = 2 * peer.theirs.window + 1
        await together(send(peer, count), receive(connection, count))
        assert CREDIT in peer.heard
        count = 2 * terms.window + 1
        await together(send(connection, count), receive(peer, count))


async def test_a_whole_window_and_a_ping_fit_unread(meet):
    async with meet() as (peer, connection):
        for _ in range(peer.theirs.window):
            await peer.send(b"unread")
        await peer.ping(b"a body where none is listed is ignored")
        assert await connection.recv() == b"unread"


async def test_a_pong_allows_the_next_ping(meet):
    async with meet(keepalive=3) as (peer, connection):
        await peer.until(lambda: peer.heard.count(PING) == 2)
        assert connection.connected


async def test_the_peer_closes(meet):
    async with meet() as (peer, connection):
        await peer.send(b"last")
        await peer.send_frame(BEGIN, b"\0\0\0\0\0\0\1\0unfinished")
        peer.qp.post_send(b"\x0a\x00")  # its acknowledgement may lose the race with the disconnect
        assert await connection.recv() == b"last"
        with pytest.raises(aiordma.PeerClosedError):
            await connection.recv()


async def test_today_closes(meet):
    async with meet() as (peer, connection):
        await connection.send(b"last")
        await together(connection.aclose(), peer.until(lambda: CLOSE in peer.heard))
        assert await peer.recv() == b"last"


async def test_a_disconnect_with_no_close_is_a_loss(meet):
    async with meet() as (peer, connection):
        await peer.send(b"last")
        await peer.ping()
        await peer.qp.aclose()
        assert await connection.recv() == b"last"
        with pytest.raises(aiordma.ConnectionLostError):
            await connection.recv()


async def expect_refuse(qp):
    refusal = await qp.recv()
    assert refusal[:2] == b"\x0d\x00"
    assert "secret" in refusal[2:].decode("ascii")


@pytest.mark.parametrize("has_secret", [False, True])
async def test_todays_server_refuses_a_missing_secret_and_a_wrong_one(has_secret):
    async with (
        messages.listen("127.0.0.1", 0, secret="key") as listener,
        version1.connect(listener.host, listener.port, "messages") as peer,
    ):
        ours = version1.hello(has_secret=has_secret)
        await peer.qp.send(ours)
        if has_secret:
            await peer.qp.send(version1.proof(b"wrong", b"client", ours, await peer.qp.recv()))
        await expect_refuse(peer.qp)


async def test_todays_server_logs_a_refusal(caplog):
    async with (
        messages.listen("127.0.0.1", 0, secret="key") as listener,
        version1.connect(listener.host, listener.port, "messages") as peer,
    ):
        await peer.qp.send(version1.hello(has_secret=True))
        version1.parse_hello(await peer.qp.recv(), has_secret=True)
        await peer.qp.send(b"\x0d\x00not today")
        await peer.qp.aclose()
        await until(lambda: "not today" in caplog.text)


async def test_todays_client_refuses_a_wrong_proof():
    async def connect():
        with pytest.raises(aiordma.ConnectError, match="secret"):
            await messages.connect(listener.host, listener.port, secret="key")

    async with version1.listen("messages") as listener, anyio.create_task_group() as tasks:
        tasks.start_soon(connect)
        async with version1.accept(listener, "messages") as peer:
            theirs, ours = await peer.qp.recv(), version1.hello(has_secret=True)
            await peer.qp.send(ours)
            assert await peer.qp.recv() == version1.proof(b"key", b"client", theirs, ours)
            peer.qp.post_send(version1.proof(b"wrong", b"server", theirs, ours))
            with suppress(aiordma.RdmaError):  # its disconnect may overtake its REFUSE
                await expect_refuse(peer.qp)


async def test_todays_client_reports_a_refusal():
    async def connect():
        with pytest.raises(aiordma.ConnectError, match="not today"):
            await messages.connect(listener.host, listener.port)

    async with version1.listen("messages") as listener, anyio.create_task_group() as tasks:
        tasks.start_soon(connect)
        async with version1.accept(listener, "messages") as peer:
            version1.parse_hello(await peer.qp.recv(), has_secret=False)
            peer.qp.post_send(b"\x0d\x00not today")
            with pytest.raises(aiordma.RdmaError):  # the client disconnects, with no reply
                await peer.qp.recv()


@pytest.mark.parametrize(
    "greeting",
    [b"aiordmsg\x01\x01rpc", b"aiordmsg\xfe\xffmessages", b"aiordmsG\x01\x01messages"],
    ids=["service", "version", "magic"],
)
async def test_a_wrong_greeting_is_rejected(greeting):
    async with messages.listen("127.0.0.1", 0) as listener:
        with pytest.raises(aiordma.ConnectError) as caught:
            await aiordma.connect(listener.host, listener.port, private_data=greeting)
    assert caught.value.private_data.startswith(b"aiordma: ")
    assert caught.value.private_data.isascii()
