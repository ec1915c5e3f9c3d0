"""Metadata, deadlines, coded errors and interceptors."""

import enum
import pickle

import anyio
import numpy as np
import pytest
from helpers import until
from msgspec.msgpack import encode

from aiordma import RdmaError, UnsupportedError, rpc
from aiordma._pipe import Feature, dial
from aiordma.rpc import _frames as frames
from aiordma.rpc._options import settings_of

pytestmark = pytest.mark.anyio


class Code(enum.StrEnum):
    GONE = "gone"


async def describe(*_):
    call = rpc.current_call()
    return [call.method, call.metadata, call.time_left(), call.is_stream]


async def describing():
    yield await describe()


async def missing(key):
    raise rpc.Error("not_found", "no such\nkey", details={"key": key})


async def test_a_handler_sees_its_call(serve):
    async with serve(describe, describing) as (client, _):
        assert await client.call("describe") == ["describe", {}, None, False]
        for argument in 0, np.zeros(10_000):
            _, metadata, left, _ = await client.call(
                "describe", argument, timeout=500, metadata={"é": Code.GONE}
            )
            assert metadata == {"é": "gone"}
            assert 200 < left < 500
        items = client.stream("describing", timeout=500, metadata={"a": "b"})
        assert [item async for item in items] == [["describing", {"a": "b"}, None, True]]
    with pytest.raises(RdmaError, match="inside an RPC handler"):
        rpc.current_call()


@pytest.mark.one_loop
@pytest.mark.soft
async def test_metadata_has_a_limit(serve):
    async with serve(describe) as (client, _):
        most = {f"{number:03}": "x" * 61 for number in range(128)}
        assert (await client.call("describe", metadata=most))[1] == most
        for metadata, error, words in [
            (most | {"000": "x" * 62}, ValueError, "8192 bytes"),
            (dict.fromkeys(map(str, range(129)), ""), ValueError, "128 entries"),
            ({"a": 1}, TypeError, "str and int"),
            ([("a", "b")], TypeError, "mapping"),
        ]:
            with pytest.raises(error, match=words):
                await client.call("describe", metadata=metadata)
        assert client.stats().messages_sent == 1


@pytest.mark.one_loop
@pytest.mark.soft
async def test_a_timeout_does_not_make_a_call_too_large(serve):
    async with serve(describe, max_size=4096) as (client, _):
        await client.call("describe", bytes(4096 - 22), timeout=500)
        with pytest.raises(ValueError, match="max_size"):
            await client.call("describe", bytes(4096 - 21), timeout=500)


@pytest.mark.soft
async def test_nested_calls_inherit_the_deadline(serve):
    async def outer(timeout):
        streamed = [item async for item in client.stream("describing")]
        return (await client.call("describe", timeout=timeout))[2], streamed[0][2]

    async with serve(outer, describe, describing) as (client, _):
        assert await client.call("outer", None) == [None, None]
        for own in None, 9000:
            assert all(200 < left < 500 for left in await client.call("outer", own, timeout=500))
        assert (await client.call("outer", 400, timeout=9000))[0] < 400


@pytest.mark.soft
@pytest.mark.one_loop
async def test_work_that_outlives_its_call_is_not_cut_off_at_the_deadline(serve):
    async def in_background():
        results.append(await client.call("outlast"))
        results.append(await client.call("describe"))

    async def outlast():
        started.set()
        await anyio.sleep(rpc.current_call().time_left() + 0.15)
        return "done"

    async def launch():  # as `asyncio.create_task` would, in the handler's context
        rpc.current_connection()._pipe.runtime.loop.spawn(in_background, ended.set)
        await started.wait()

    results, started, ended = [], anyio.Event(), anyio.Event()
    async with serve(launch, outlast, describe) as (client, _):
        await client.call("launch", timeout=0.5)
        await ended.wait()
    assert results == ["done", ["describe", {}, None, False]]


@pytest.mark.soft
async def test_the_server_cancels_at_the_deadline_if_its_client_cannot(serve, rdma_faults):
    async def hang():
        rdma_faults.silence(client)
        try:
            await anyio.sleep_forever()
        finally:
            call = rpc.current_call()
            seen.append((call.time_left(), call.cancelled))

    async def add(a, b):
        return a + b

    seen = []
    async with serve(hang, add, keepalive=None) as (client, listener):
        await client.call("add", 1, 2, timeout=5000)  # which sets the timer for later
        with pytest.raises(TimeoutError, match=r"no result in 0\.3 seconds"):
            await client.call("hang", timeout=0.3)
        await until(lambda: seen)
        assert seen == [(0, True)]
        assert listener.connections
        listener.abort()
        client.abort()


@pytest.mark.one_loop
@pytest.mark.soft
async def test_the_frames_are_as_specified(serve):
    def request(call_id, name, options):
        field = frames.COUNT.pack(len(options)) + options
        return b"\x21" + call_id.to_bytes(8) + field + bytes([len(name)]) + name + b"\x91\x07"

    async def hang(_):
        await anyio.sleep_forever()

    async with serve(describe, missing, hang) as (_, listener):
        pipe = await dial(listener.host, listener.port, None, None, settings_of({}))
        assert pipe.features & 16 == Feature.RPC_SERVICES
        await pipe.recv()
        await pipe.send(request(1, b"describe", encode([None, None, {"a": "b"}, None, "more"])))
        assert (await pipe.recv())[9:] == encode(["describe", {"a": "b"}, None, False])
        await pipe.send(request(2, b"missing", encode([None, None, {}, None])))
        error = ["Error", "no such\nkey", "not_found", {"key": 7}]
        assert await pipe.recv() == b"\x0a" + (2).to_bytes(8) + encode(error)
        await pipe.send(request(3, b"hang", encode([0, 0, {}, None])))
        assert b"aiordma.DeadlineExceeded" in await pipe.recv()
        await pipe.send(request(4, b"hang", encode([None, None, {"a": "x" * 9000}, None])))
        with pytest.raises(RdmaError, match="lost"):
            await pipe.recv()
        await pipe.aclose()


@pytest.mark.soft
async def test_an_expected_error_has_a_code_and_details_and_is_not_logged(serve, caplog):
    class Gone(rpc.Error):
        pass

    async def gone():
        yield 1
        async with anyio.create_task_group():
            raise Gone(Code.GONE, details=np.arange(1000))

    async with serve(missing, gone) as (client, _):
        with pytest.raises(rpc.RemoteError) as caught:
            await client.call("missing", "k")
        error = pickle.loads(pickle.dumps(caught.value))
        assert (error.code, error.message) == ("not_found", "no such\nkey")
        assert error.details == {"key": "k"}
        assert str(error) == r"the server raised not_found: 'no such\nkey'"
        items = client.stream("gone")
        assert await anext(items) == 1
        with pytest.raises(rpc.RemoteError) as caught:
            await anext(items)
        assert (caught.value.type_name, caught.value.code) == ("Gone", "gone")
        assert caught.value.details.sum() == 499500
    assert not caplog.records


@pytest.mark.one_loop
@pytest.mark.soft
async def test_other_errors_have_no_code(serve, caplog):
    async def unsendable():
        raise rpc.Error("a", details=object())

    async def too_large():
        raise rpc.Error("a", details=bytes(5000))

    async def relay():
        await client.call("missing", "k")

    handlers = unsendable, too_large, relay, missing
    async with serve(*handlers, client={"max_size": 4096}) as (client, _):
        for name, type_name in [
            ("unsendable", "TypeError"),
            ("too_large", "ValueError"),
            ("relay", "RemoteError"),
        ]:
            with pytest.raises(rpc.RemoteError) as caught:
                await client.call(name)
            assert (caught.value.type_name, caught.value.code) == (type_name, None)
    assert len(caplog.records) == 3
    with pytest.raises(TypeError, match="strings"):
        rpc.Error(404)
    with pytest.raises(ValueError, match="1 to 255"):
        rpc.Error("")


@pytest.mark.soft
async def test_interceptors_wrap_calls_and_whole_streams(serve):
    def noting(name):
        async def interceptor(call, proceed):
            call.metadata["path"] = call.metadata.get("path", "") + name
            try:
                return await proceed()
            finally:
                ends.append(name)

        return interceptor

    async def twice():
        yield rpc.current_call().metadata["path"]
        await may_end.wait()
        yield len(ends)

    ends, may_end, metadata = [], anyio.Event(), {"path": "/"}
    options = {"client": {"interceptors": map(noting, "ab")}, "interceptors": map(noting, "cd")}
    async with serve(describe, twice, **options) as (client, _):
        assert (await client.call("describe", metadata=metadata))[1] == {"path": "/abcd"}
        assert (ends, metadata) == (list("dcba"), {"path": "/"})
        ends.clear()
        async with client.stream("twice") as items:
            assert await anext(items) == "abcd"
            may_end.set()
            assert [item async for item in items] == [0]
            assert ends == list("dcba")
        ends.clear()
        may_end = anyio.Event()
        async with client.stream("twice") as items:
            await anext(items)
        assert ends[:2] == list("ba")
        await until(lambda: len(ends) == 4)


@pytest.mark.soft
async def test_an_interceptor_can_refuse_retry_and_replace(serve):
    async def authorize(call, proceed):
        if call.metadata.get("token") != "good":
            raise rpc.Error("denied")
        return await proceed()

    async def log_in(call, proceed):
        if call.method == "cached":
            return "here"
        if call.method == "late":
            raise TimeoutError("its own")
        try:
            return await proceed()
        except rpc.RemoteError as error:
            call.metadata["token"] = "good" if error.code == "denied" else "bad"
        try:
            return await proceed()
        except rpc.RemoteError as error:
            raise LookupError(error.code or error.type_name) from None

    async def size(data: bytes):
        return len(data)

    async def failing():
        yield 1
        raise rpc.Error("broken")

    options = {"client": {"interceptors": [log_in]}, "interceptors": [authorize]}
    async with serve(size, failing, **options) as (client, _):
        assert await client.call("size", bytearray(60_000)) == 60_000
        assert await client.call("cached") == "here"
        with pytest.raises(TimeoutError, match="its own"):
            await client.call("late", timeout=500)
        with pytest.raises(LookupError, match="InvalidCall"):  # only once it is authorized
            await client.call("size", 1)
        items = client.stream("failing")
        assert await anext(items) == 1
        with pytest.raises(LookupError, match="broken"):
            await anext(items)
    with pytest.raises(TypeError, match="list of functions"):
        rpc.Server(interceptors=authorize)


@pytest.mark.one_loop
@pytest.mark.soft
async def test_with_a_released_peer(serve, as_released, caplog):
    async with serve(describe, missing) as (client, _):
        assert await client.call("describe", timeout=500, metadata={}) == await client.call(
            "describe"
        )
        with pytest.raises(UnsupportedError, match="metadata"):
            await client.call("describe", metadata={"a": "b"})
        with pytest.raises(UnsupportedError, match="iterator"):
            await client.call("describe", iter([1]))
        with pytest.raises(rpc.RemoteError) as caught:
            await client.call("missing", 1)
    assert (caught.value.type_name, caught.value.message) == ("Error", "not_found: no such\nkey")
    assert not caplog.records
