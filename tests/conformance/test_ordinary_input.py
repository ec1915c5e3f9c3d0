"""Ports, timeouts and arrays, as people really give them."""

import datetime
import errno
import math
import subprocess
import tracemalloc
from contextlib import contextmanager
from decimal import Decimal

import anyio
import numpy as np
import pytest
from helpers import ALL_ACCESS, has_ipv6

import aiordma
from aiordma import messages, rpc
from aiordma._drivers.soft.nic import SoftPd

pytestmark = [pytest.mark.anyio, pytest.mark.one_loop, pytest.mark.usefixtures("rdma_device")]

DATES = np.arange(40_000).astype("datetime64[s]")
ARRAYS = {
    "datetime64": DATES[:100],
    "timedelta64, strided": np.diff(DATES)[:200:2],
    "0-d": DATES[5:6].reshape(()),
    "records": np.array([(7, "2020-01-02")] * 3, [("id", "u1"), ("when", "datetime64[D]")]),
    "large": DATES,
}


async def echo(value):
    return value


SERVER = rpc.Server()
SERVER.method(echo)
LAYERS = {
    "qp": (aiordma.listen, aiordma.connect),
    "messages": (messages.listen, messages.connect),
    "rpc": (SERVER.listen, rpc.connect),
}


@pytest.mark.parametrize("layer", LAYERS)
async def test_a_port_may_be_text_a_numpy_number_or_none(layer):
    listen, connect = LAYERS[layer]
    for any_port in None, "0":
        async with listen("localhost", any_port) as listener:
            for port in str(listener.port), np.uint16(listener.port):
                async with connect("localhost", port) as client:
                    assert client.peer.port == listener.port
    with pytest.raises(TypeError, match="port must be the listener's"):
        await connect("localhost", None)
    with pytest.raises(ValueError, match=r"port must be a number.*'80a'"):
        await connect("localhost", "80a")


@pytest.mark.parametrize(
    "seconds",
    [math.inf, np.float32(100), np.int64(100), Decimal(100), datetime.timedelta(minutes=2), 2**63],
    ids=repr,
)
@pytest.mark.parametrize("anyio_backend", ["asyncio", ("asyncio", {"use_uvloop": True}), "trio"])
async def test_a_timeout_may_be_any_number(seconds, anyio_backend):
    async def once():
        yield 1

    server = rpc.Server()
    server.method(echo)
    server.method(once)
    options = {"keepalive": seconds, "cancel_grace": seconds}
    async with (
        server.listen("localhost", 0, grace=seconds, handshake_timeout=seconds) as listener,
        rpc.connect("localhost", listener.port, connect_timeout=seconds, **options) as client,
    ):
        assert await client.call("echo", 1, timeout=seconds) == 1
        assert [item async for item in client.stream("once", timeout=seconds)] == [1]


@pytest.mark.parametrize("wrong", ["5", True, np.True_, np.timedelta64(5, "ns"), 1j], ids=repr)
async def test_what_is_no_number_of_seconds_is_refused(wrong):
    with pytest.raises(TypeError, match="connect_timeout must be a number of seconds"):
        await aiordma.connect("localhost", 1, connect_timeout=wrong)


async def test_listening_on_none_serves_both_ip_versions():
    if not has_ipv6():
        pytest.skip("this host has no IPv6")
    async with aiordma.listen(None, 0) as listener:
        for host in "127.0.0.1", "::1", listener.host:
            async with aiordma.connect(host, listener.port), listener.accept() as server:
                assert (":" in server.peer.host) == (":" in host)
    with pytest.raises(aiordma.ConnectError) as caught:
        await aiordma.connect("::1", listener.port)
    assert caught.value.errno == errno.ECONNREFUSED


@pytest.mark.parametrize("name", ARRAYS)
async def test_any_array_of_plain_data_is_a_buffer(rdma_device, name):
    array = ARRAYS[name]
    async with aiordma.testing.connected_pair(device=rdma_device, recv_size=array.nbytes) as (a, b):
        await a.send(array)
        assert await b.recv() == array.tobytes()
        there, back = np.zeros_like(array), np.zeros_like(array)
        async with rdma_device.register(there, access=ALL_ACCESS) as region:
            await a.write(array, region.remote)
            await a.read(back, region.remote)
        assert there.tobytes() == back.tobytes() == array.tobytes()
    async with (
        messages.listen("localhost", 0) as listener,
        messages.connect("localhost", listener.port, copy_limit="1MiB") as a,
        listener.accept() as b,
    ):
        part, back = array.ravel()[:1000], np.zeros_like(array)
        await a.send(part)
        assert await b.recv_into(back) == part.nbytes
        assert back.tobytes().startswith(part.tobytes())


async def test_an_array_of_pointers_is_not(qp_pair):
    for array in np.array(["text"], np.dtypes.StringDType()), np.zeros(1, "O,M8[s]"):
        with pytest.raises(TypeError, match="pointers"):
            await qp_pair[0].send(array)


@contextmanager
def refused_without_a_copy(text):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=text):
            yield
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


async def test_what_is_too_large_is_refused_before_it_is_copied(qp_pair):
    huge = np.broadcast_to(np.float64(1), 1 << 24)
    remote = aiordma.RemoteRegion(addr=8, length=8, rkey=1)
    with refused_without_a_copy("port's limit"):
        await qp_pair[0].send(np.broadcast_to(np.float64(1), 1 << 29))
    with refused_without_a_copy(f"local side has {huge.nbytes + 1}"):
        await qp_pair[0].write([huge, b"x"], remote)
    with refused_without_a_copy("private_data"):
        await aiordma.connect("localhost", 1, private_data=huge)
    for layout in aiordma.RemoteRegion, aiordma.QPAddress:
        with refused_without_a_copy("bytes, not"):
            layout.from_bytes(huge)
    async with (
        messages.listen("localhost", 0, max_size="1MiB") as listener,
        messages.connect("localhost", listener.port) as conn,
    ):
        with refused_without_a_copy("max_size"):
            await conn.send([b"head", huge])
    async with (
        SERVER.listen("localhost", 0, max_size="1MiB") as listener,
        rpc.connect("localhost", listener.port) as client,
    ):
        for value in huge, {"deep": [memoryview(huge)]}, [huge[:70_000]] * 100:
            with refused_without_a_copy("max_size"):
                await client.call("echo", value)


@pytest.fixture
def ext4_file(tmp_path):
    image = tmp_path.with_suffix(".img")
    subprocess.run(["modprobe", "-a", "loop", "crc32c_generic", "ext4"], check=True)
    subprocess.run(["mkfs.ext4", "-q", image, "16M"], check=True)
    subprocess.run(["modprobe", "loop"], check=True)
    subprocess.run(["mount", "-o", "loop", image, tmp_path], check=True)
    yield np.memmap(tmp_path / "array", "u1", "w+", shape=5 << 20)
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


@pytest.fixture
def imitated_file(monkeypatch):
    def register(self, addr, nbytes, access):
        if access & aiordma.Access.LOCAL_WRITE and 0 <= addr - array.ctypes.data < array.nbytes:
            raise OSError(errno.EFAULT, "Bad address")
        return plain_register(self, addr, nbytes, access)

    array, plain_register = np.zeros(5 << 20, "u1"), SoftPd.register
    monkeypatch.setattr(SoftPd, "register", register)
    return array


@pytest.mark.parametrize(
    "file",
    [
        pytest.param("ext4_file", marks=pytest.mark.lab_root),
        pytest.param("imitated_file", marks=pytest.mark.soft),
    ],
)
async def test_memory_that_cannot_be_pinned_is_copied(rdma_device, request, file):
    unpinnable = request.getfixturevalue(file)  # the kernel pins no file's pages for writing
    data = np.random.default_rng(1).integers(1, 256, len(unpinnable), "u1")
    with pytest.raises(aiordma.RdmaError, match="cannot pin"):
        await rdma_device.register(unpinnable)
    async with (
        messages.listen("localhost", 0) as listener,
        messages.connect("localhost", listener.port) as a,
        listener.accept() as b,
        anyio.create_task_group() as tasks,
    ):
        tasks.start_soon(a.send, data[:49_153])
        assert await b.recv_into(unpinnable) == 49_153
        assert unpinnable[:49_154].tobytes() == data[:49_153].tobytes() + b"\0"
    async with (
        aiordma.testing.connected_pair(device=rdma_device, recv_size=None) as (a, b),
        rdma_device.register(data, access=ALL_ACCESS) as region,
    ):
        await a.read(unpinnable, region.remote)
        assert np.array_equal(unpinnable, data)
        receiving = b.post_recv(unpinnable[:100])
        await a.send(b"short")
        await receiving
        assert unpinnable[:100].tobytes() == b"short" + data[5:100].tobytes()
