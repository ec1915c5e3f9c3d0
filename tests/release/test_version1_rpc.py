"""Today's RPC against the version 1 peer, in both roles."""

from contextlib import asynccontextmanager
from datetime import UTC, datetime

import anyio
import numpy as np
import pytest
from release.meeting import as_client, as_server, together
from release.version1 import CLOSE, WHOLE
from release.version1_rpc import Array, Frame, Region, parse

from aiordma import RemoteRegion, rpc

pytestmark = [pytest.mark.anyio, pytest.mark.one_loop, pytest.mark.usefixtures("rdma_device")]

ID = b"\x81\2\3\4\5\6\7\x08"
OTHER_ID = b"\0\0\0\0\0\0\0\0"
WHERE = b"\1\2\3\4\5\6\7\x08" + b"\0\0\0\0\0\0\1\0" + b"\x0a\x0b\x0c\x0d"
LARGE = bytes(range(256)) * 400
RECORD = np.dtype([("id", "|u1"), ("xy", ">i2", (2,))])
WHEN = datetime(2020, 1, 2, tzinfo=UTC)


class Value:
    """A value; its MessagePack and attachments; and what the peer makes of it, if that differs."""

    def __init__(self, python, packed, attachments=(), parsed=None):
        self.python, self.packed, self.attachments = python, packed, attachments
        self.parsed = python if parsed is None else parsed

    def frame(self, kind, call_id, prefix=b""):
        if not self.attachments:
            return bytes([kind]) + call_id + prefix + self.packed
        sizes = b"".join(len(one).to_bytes(8, "big") for one in self.attachments)
        head = bytes([kind + 0x80]) + call_id + len(self.attachments).to_bytes(2, "big") + sizes
        return head + prefix + self.packed + b"".join(self.attachments)

    def check(self, received):
        assert type(received) is type(self.python)
        if isinstance(received, np.ndarray):
            assert (received.dtype, received.shape) == (self.python.dtype, self.python.shape)
            assert received.tobytes() == self.python.tobytes()
        else:
            assert received == self.python


VALUES = {
    "plain": Value(
        [None, True, -1, 2**64 - 1, 0.5, "é", b"x", {"k": []}],
        b"\x98\xc0\xc3\xff\xcf\xff\xff\xff\xff\xff\xff\xff\xff\xcb\x3f\xe0\0\0\0\0\0\0"
        b"\xa2\xc3\xa9\xc4\x01x\x81\xa1k\x90",
    ),
    "timestamp": Value(WHEN, b"\xd6\xff\x5e\x0d\x32\x80"),
    "region": Value(
        RemoteRegion(addr=0x0102030405060708, length=256, rkey=0x0A0B0C0D),
        b"\xc7\x14\x01" + WHERE,
        parsed=Region(WHERE),
    ),
    "array": Value(
        np.array([[1, 3], [2, 4]], "<i2").T,
        b"\xc7\x12\x02\x93\xa3<i2\x92\x02\x02\xc4\x08\1\0\2\0\3\0\4\0",
        parsed=Array("<i2", [2, 2], b"\1\0\2\0\3\0\4\0"),
    ),
    "records": Value(
        np.array([(7, (1, 2))], RECORD),
        b"\xc7\x1d\x02\x93\x92\x92\xa2id\xa3|u1\x93\xa2xy\xa3>i2\x91\x02\x91\x01\xc4\x05\7\0\1\0\2",
        parsed=Array([["id", "|u1"], ["xy", ">i2", [2]]], [1], b"\7\0\1\0\2"),
    ),
    "attached array": Value(
        np.frombuffer(LARGE, ">u4"),
        b"\xc7\x0a\x02\x93\xa3>u4\x91\xcd\x64\x00\x00",
        [LARGE],
        parsed=Array(">u4", [25600], LARGE),
    ),
    "attached bytes": Value(
        [LARGE, b"small", LARGE[:20_000]],
        b"\x93\xd4\x03\x02\xd4\x03\x00\xd4\x03\x01",
        [b"small", LARGE[:20_000], LARGE],
    ),
}
any_value = pytest.mark.parametrize("value", VALUES.values(), ids=VALUES)


async def hear(peer):
    return parse(await peer.recv())


# The peer is the client.


@asynccontextmanager
async def serving(*handlers):
    server = rpc.Server()
    for handler in handlers:
        server.method(handler)
    async with (
        server.listen("127.0.0.1", 0, max_calls=300, rnr_retries=0) as listener,
        as_client(listener, "rpc") as peer,
    ):
        assert await hear(peer) == Frame("WELCOME", b"\0\0\0\0\0\0\x01\x2c")
        assert peer.theirs.largest_message >= 4096
        yield peer, listener


@any_value
@pytest.mark.parametrize(
    ("kind", "prefix", "reply"),
    [
        (0x01, b"\x04echo\x91", "RESULT"),
        (0x41, b"\x04echo\x92\x90\x81\xa3arg", "RESULT"),
        (0x02, b"\x04once\x91", "ITEM"),
        (0x42, b"\x04once\x92\x90\x81\xa3arg", "ITEM"),
    ],
    ids=["call", "call with keywords", "stream", "stream with keywords"],
)
async def test_a_value_to_todays_server_and_back(value, kind, prefix, reply):
    async def echo(arg):
        value.check(arg)
        return value.python

    async def once(arg):
        yield await echo(arg)

    async with serving(echo, once) as (peer, _):
        await peer.send(value.frame(kind, ID, prefix))
        assert await hear(peer) == Frame(reply, ID, value.parsed)
        if reply == "ITEM":
            assert await hear(peer) == Frame("END", ID)


async def test_todays_server_sends_errors():
    async def fail():
        raise ValueError("é")

    async with serving(fail) as (peer, _):
        await peer.send(b"\x01" + ID + b"\x04fail\x90")
        assert await hear(peer) == Frame("ERROR", ID, ("ValueError", "é"))
        for last_byte, (call, type_name) in enumerate(
            [(b"\x04none\x90", "aiordma.UnknownMethod"), (b"\x04fail\x91\1", "aiordma.InvalidCall")]
        ):
            call_id = bytes(7) + bytes([last_byte])
            await peer.send(b"\x01" + call_id + call)
            error = await hear(peer)
            assert (error.kind, error.id, error.value[0]) == ("ERROR", call_id, type_name)


async def test_todays_server_streams_eight_items_and_then_what_more_allows():
    async def count():
        for item in range(300):
            yield item

    async def nothing():
        pass

    async with serving(count, nothing) as (peer, _):
        await peer.send(b"\x02" + ID + b"\x05count\x90")
        for index, (items, more) in enumerate([(range(8), b"\0\2"), (range(8, 10), b"\1\x23")]):
            for item in items:
                assert await hear(peer) == Frame("ITEM", ID, item)
            # One item too many would come before this call's result.
            call_id = bytes(7) + bytes([index])
            await peer.send(b"\x01" + call_id + b"\x07nothing\x90")
            assert await hear(peer) == Frame("RESULT", call_id, None)
            await peer.send(b"\x04" + ID + more)
        for item in range(10, 300):
            assert await hear(peer) == Frame("ITEM", ID, item)
        assert await hear(peer) == Frame("END", ID)


async def test_todays_server_answers_every_cancel_and_ignores_a_stray_more():
    started, cancelled = anyio.Event(), anyio.Event()

    async def hang():
        started.set()
        try:
            await anyio.sleep_forever()
        finally:
            cancelled.set()

    async with serving(hang) as (peer, _):
        await peer.send(b"\x01" + ID + b"\x04hang\x90")
        await started.wait()
        await peer.send(b"\x03" + ID)
        assert (await hear(peer))[:2] == ("ERROR", ID)
        await cancelled.wait()
        await peer.send(b"\x04" + ID + b"\0\1")
        await peer.send(b"\x03" + OTHER_ID)
        assert (await hear(peer))[:2] == ("ERROR", OTHER_ID)


async def test_todays_server_closes_after_its_last_result():
    started, finish = anyio.Event(), anyio.Event()

    async def slow():
        started.set()
        await finish.wait()
        return 1

    async def hear_the_end():
        await peer.ping()
        finish.set()
        assert await hear(peer) == Frame("RESULT", ID, 1)
        await peer.until(lambda: CLOSE in peer.heard)

    async with serving(slow) as (peer, listener):
        await peer.send(b"\x01" + ID + b"\x04slow\x90")
        await started.wait()
        await together(listener.aclose(grace=100), hear_the_end())


# The peer is the server.


@asynccontextmanager
async def calling(max_calls=b"\0\0\0\0\0\0\0\x80"):
    async def connect(host, port):
        return await rpc.connect(host, port, rnr_retries=0)

    welcome = b"\x05" + max_calls
    async with as_server(connect, "rpc", first_message=welcome) as (peer, client), client:
        assert peer.theirs.largest_message >= 4096
        yield peer, client


@any_value
@pytest.mark.parametrize("kind", ["CALL", "STREAM"])
@pytest.mark.parametrize("has_keywords", [False, True])
async def test_a_value_from_todays_client_and_back(value, kind, has_keywords):
    async def call():
        args, kwargs = ([1], {"key": value.python}) if has_keywords else ([value.python], {})
        if kind == "CALL":
            return await client.call("né", *args, kwargs=kwargs)
        async with client.stream("né", *args, kwargs=kwargs) as items:
            (item,) = [item async for item in items]
        return item

    async def answer():
        args, kwargs = ([1], {"key": value.parsed}) if has_keywords else ([value.parsed], {})
        frame = await hear(peer)
        assert (frame.kind, frame.value) == (kind, ("né", args, kwargs))
        await peer.send(value.frame(0x06 if kind == "CALL" else 0x07, frame.id))
        if kind == "STREAM":
            await peer.send(b"\x08" + frame.id)

    async with calling() as (peer, client):
        result, _ = await together(call(), answer())
        value.check(result)


async def test_todays_client_raises_an_error():
    async def call():
        with pytest.raises(rpc.RemoteError) as caught:
            await client.call("fail")
        assert (caught.value.type_name, caught.value.message) == ("KeyError", "é")

    async def answer():
        await peer.send(b"\x09" + (await hear(peer)).id + b"\x92\xa8KeyError\xa2\xc3\xa9")

    async with calling() as (peer, client):
        await together(call(), answer())


async def test_todays_client_asks_for_more():
    async def call():
        async with client.stream("count") as items:
            assert [item async for item in items] == list(range(30))

    async def answer():
        call_id, allowed = (await hear(peer)).id, 8
        for item in range(30):
            while item == allowed:
                more = await hear(peer)
                assert (more.kind, more.id) == ("MORE", call_id)
                allowed += more.value
            await peer.send(b"\x07" + call_id + bytes([item]))
        await peer.send(b"\x08" + call_id)

    async with calling() as (peer, client):
        await together(call(), answer())


async def test_todays_client_counts_a_cancelled_call_until_its_last_frame():
    async def answer():
        await peer.ping()
        await peer.ping()  # a call that did not wait has arrived by now
        assert peer.heard.count(WHOLE) == 2
        await peer.send(b"\x06" + first.id + b"\x01")
        second = await hear(peer)
        assert second.value[0] == "second"
        assert second.id != first.id
        await peer.send(b"\x09" + first.id + b"\x92\xa0\xa0")  # the answer to the late CANCEL
        await peer.send(b"\x06" + second.id + b"\x02")

    async with calling(max_calls=b"\0\0\0\0\0\0\0\1") as (peer, client):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(client.call, "first")
            first = await hear(peer)
            tasks.cancel_scope.cancel()
        assert await hear(peer) == Frame("CANCEL", first.id)
        assert await together(client.call("second"), answer()) == [2, None]
