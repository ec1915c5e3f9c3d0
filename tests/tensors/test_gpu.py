"""CUDA tensors on every path, against the fake `libcuda`. On verbs, only staging can run."""

import asyncio
import contextlib
import sys
import types

import anyio
import numpy as np
import pytest
from fake_cuda import ILLEGAL_ADDRESS, INVALID_VALUE, OUT_OF_MEMORY, Stream, Tensor
from helpers import ALL_ACCESS, capabilities, imm_if_any, landed, until
from sysfs_trees import make_tree

import aiordma
import aiordma.sync
from aiordma import (
    Access,
    ClosedError,
    LeaseEndedError,
    Pages,
    RdmaError,
    UnsupportedError,
    rpc,
    tensors,
)
from aiordma._core import topology
from aiordma._drivers.cuda import gpu as gpu_module
from aiordma._drivers.cuda import library
from aiordma.testing import connected_pair

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("cuda")]

DIRECT = [pytest.param(path, marks=pytest.mark.soft) for path in ("dmabuf", "peermem")]
every_path = pytest.mark.parametrize("path", [*DIRECT, "staged"])
direct = pytest.mark.parametrize("path", DIRECT[:1])
both_ways = pytest.mark.parametrize("path", [DIRECT[0], "staged"])


def noise(*shape):
    return np.random.default_rng().integers(1, 256, shape, np.uint8)


def zeros(*shape):
    return np.zeros(shape, np.uint8)


def same(one, other):
    return one.shape == other.shape and one.tobytes() == other.tobytes()


@contextlib.asynccontextmanager
async def behind_a_kernel(cuda, call, *args):
    """Run a call while the current stream is busy. The block runs once the call waits for it."""
    cuda.hold()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(call, *args)
        try:
            await until(lambda: cuda.blocked)
            yield tasks
        finally:
            cuda.release()


async def raising(kind, match, call, *args):
    with pytest.raises(kind, match=match):
        await call(*args)


# Regions, and tensors that are not registered.


@every_path
@pytest.mark.parametrize("size", [8, 30_001])  # one would go inline, and one takes four chunks
async def test_a_region_is_written_from_and_read_into(cuda, path, qp_pair, size):
    a, b = qp_pair
    tensor = cuda.tensor(zeros(size))
    async with (
        a.device.register(tensor) as region,
        b.device.alloc(size, access=ALL_ACCESS) as theirs,
    ):
        assert (region.path, theirs.path) == (path, "host")
        tensor.fill(data := noise(size))
        await a.write(region, theirs.remote)
        await landed(a, theirs)
        assert theirs.view == data.tobytes()
        assert (cuda.calls["cuMemcpyDtoHAsync_v2"] > 0) == (path == "staged")

        theirs.view[:] = (data := noise(size)).tobytes()
        tensor.fill(0)  # as the last owner of a reused block may have left queued
        await a.read(region[1:], theirs.remote[1:])
        assert tensor.get().tobytes() == b"\0" + data[1:].tobytes()
        await a.send(region[1:8])
        assert await b.recv() == data[1:8].tobytes()
        with pytest.raises(TypeError, match="on a GPU"):
            region.view  # noqa: B018
    assert not cuda.pageable_bytes


@both_ways
async def test_one_operation_mixes_every_kind_of_memory(cuda, path, qp_pair):
    a, b = qp_pair
    data = [noise(size) for size in (9000, 20_000, 5, 0, 17_000, 300, 12_000)]
    async with (
        a.device.register(first := cuda.tensor(data[0])) as on_gpu,
        a.device.register(data[5]) as on_host,
        b.device.alloc(sum(map(len, data)), access=ALL_ACCESS) as theirs,
    ):
        empty, raw = cuda.tensor(data[3]), cuda.tensor(data[4])
        other = cuda.tensor(zeros(12_000), gpu=1).fill(data[6].copy())
        parts = [on_gpu, data[1], data[2], empty, raw, on_host, other]
        imm = 7 if capabilities().write_immediates else None
        await a.write(parts, theirs.remote, imm=imm)
        if imm:
            assert (await b.recv_message()).imm == 7
        await landed(a, theirs)
        assert theirs.view == b"".join(data)
        assert b.stats().receives == bool(imm)

        theirs.view[:] = noise(len(theirs)).tobytes()
        await a.read(parts, theirs.remote)
        found = [first.get(), data[1], data[2], raw.get(), data[5], other.get()]
        assert theirs.view == b"".join(found)


@both_ways
async def test_pages_and_pairs(cuda, path, qp_pair):
    a, b = qp_pair
    tensor = cuda.tensor(data := noise(40, 500))
    async with (
        a.device.register(tensor) as region,
        b.device.alloc(data.nbytes, access=ALL_ACCESS) as theirs,
    ):
        here, there = np.arange(40) * 500, np.arange(40)[::-1] * 500
        await a.write_many(
            Pages(region, theirs.remote, local_offsets=here, remote_offsets=there, nbytes=500)
        )
        await landed(a, theirs)
        assert theirs.view == data[::-1].tobytes()
        await a.read_many([(tensor[i], theirs.remote[500 * i :][:500]) for i in range(40)])
        assert same(tensor.get(), data[::-1])
    assert cuda.calls["cuStreamCreate"] <= 4


async def test_a_send_is_one_message_of_any_layout(cuda, rdma_device):
    data = noise(100, 200)
    tensor = cuda.tensor(data)
    async with connected_pair(device=rdma_device, recv_size=32 << 10, recv_depth=4) as (a, b):
        for view in lambda x: x, np.transpose, lambda x: x[:0], lambda x: x[3, 4, ...]:
            await a.send([b"head", tensor.view(view)], imm=imm_if_any(3))
            message = await b.recv_message()
            assert (message.data, message.imm) == (b"head" + view(data).tobytes(), imm_if_any(3))


@both_ways
async def test_posted_work(cuda, path, rdma_device):
    source, target = cuda.tensor(zeros(9000)), cuda.tensor(zeros(10_000))
    async with (
        connected_pair(device=rdma_device, recv_size=None) as (a, b),
        rdma_device.register(target) as region,
    ):
        target.fill(9)
        received = b.post_recv(region)
        await a.post_send(source.fill(data := noise(9000)))
        assert (await received).nbytes == 9000
        assert same(target.get()[:9000], data)
        assert path != "staged" or set(target.get()[9000:]) == {9}
        target.fill(1).get()
        await received  # which must not copy again
        assert set(target.get()) == {1}


async def test_a_destination_must_be_the_tensors_own_memory(cuda, pair):
    frozen = cuda.tensor(zeros(4))
    frozen.flags = 1
    async with pair() as (a, b), b.device.alloc(4, access=ALL_ACCESS) as theirs:
        for tensor, why in (frozen, "read-only"), (cuda.tensor(zeros(8))[::2], "contiguous"):
            await raising(ValueError, why, a.recv_into, tensor)
            await raising(ValueError, why, a.read, tensor, theirs.remote)
            with pytest.raises(ValueError, match=why):
                await a.device.register(tensor, access=Access.REMOTE_WRITE)
        await raising(ValueError, "has 5 bytes", a.write, cuda.tensor(zeros(5)), theirs.remote)
        await raising(ValueError, "empty", a.device.register, cuda.tensor(zeros(0)))
        async with a.device.register(frozen) as region:
            await raising(ValueError, "read-only", a.recv_into, region)
    assert not cuda.calls["cuMemHostAlloc"]


# Choosing the path.


@direct
@pytest.mark.one_loop
@pytest.mark.parametrize(
    ("settings", "taken", "why"),
    [
        ({"attributes": {116: 1, 117: 1, 118: 0}}, "peermem", None),
        ({"missing": {"cuMemGetHandleForAddressRange"}}, "peermem", None),
        ({"failing": {"cuMemGetHandleForAddressRange": INVALID_VALUE}}, "peermem", None),
        ({"nic_has_dmabuf": "refuses"}, "peermem", None),
        (
            {"nic_has_dmabuf": "refuses", "peermem": False},
            "staged",
            "Invalid argument.; the module",
        ),
        ({"attributes": {}, "peermem": "refuses"}, "staged", "export a dma-buf; .*no GPUDirect"),
    ],
)
async def test_each_path_falls_back_to_the_next(cuda, path, rdma_device, settings, taken, why):
    vars(cuda).update(settings)
    tensor = cuda.tensor(zeros(5000))
    async with rdma_device.register(tensor) as region:
        assert region.path == taken
    if why:
        with pytest.raises(UnsupportedError, match=why):
            await rdma_device.register(tensor, staging=False)


async def test_staged_memory_is_never_given_to_a_peer(cuda, pair):
    cuda.peermem = "refuses"  # as Soft-RoCE and siw really do
    tensor = cuda.tensor(zeros(64))
    async with (
        pair() as (a, _),
        a.device.register(tensor, access=ALL_ACCESS) as region,
        tensors.register(a.device, [tensor], access=ALL_ACCESS) as mine,
    ):
        for memory in region, region[1:], mine, mine.narrow(0, 1, 2):
            with pytest.raises(UnsupportedError, match="through nvidia_peermem failed"):
                memory.remote  # noqa: B018
            await raising(UnsupportedError, "peer cannot reach", a.lend, memory)
        with pytest.raises(UnsupportedError, match="staging=False"):
            await tensors.register(a.device, [zeros(4), tensor], staging=False)


@direct
async def test_managed_memory_is_staged(cuda, path, rdma_device):
    async with rdma_device.register(cuda.tensor(zeros(8), managed=True)) as region:
        assert region.path == "staged"


@direct
@pytest.mark.parametrize("attributes", [{118: 100}, {117: 2, 118: 0}])
async def test_a_gpu_that_needs_no_flush_or_has_none(cuda, path, qp_pair, attributes):
    a, b = qp_pair
    cuda.attributes.update(attributes)
    async with (
        a.device.register(cuda.tensor(zeros(8)), access=ALL_ACCESS) as region,
        b.device.alloc(8, access=ALL_ACCESS) as theirs,
    ):
        await a.read(region, theirs.remote)
    assert not cuda.calls["cuFlushGPUDirectRDMAWrites"]


@pytest.mark.soft
async def test_a_host_without_the_driver(cuda, rdma_device, monkeypatch):
    tensor = cuda.tensor(zeros(8))
    cuda.gpus = 0
    await raising(RdmaError, r"cuInit failed \(CUDA_ERROR_NO_DEVICE", rdma_device.register, tensor)
    cuda.missing = {"cuEventQuery"}
    cuda._callbacks.clear()
    await raising(UnsupportedError, "has no cuEventQuery", rdma_device.register, tensor)
    monkeypatch.undo()
    monkeypatch.setattr(library, "NAME", "libcuda-that-is-missing.so.1")
    await raising(UnsupportedError, "needs NVIDIA's driver", rdma_device.register, tensor)


@pytest.mark.parametrize(
    ("function", "error"),
    [
        ("cuMemHostAlloc", OUT_OF_MEMORY),
        ("cuMemcpyHtoDAsync_v2", ILLEGAL_ADDRESS),
        ("cuEventCreate", OUT_OF_MEMORY),
    ],
)
async def test_a_cuda_error_fails_only_its_call(cuda, qp_pair, function, error):
    a, b = qp_pair
    tensor = cuda.tensor(zeros(30_000))
    async with b.device.register(data := noise(30_000), access=ALL_ACCESS) as theirs:
        cuda.failing[function] = error
        await raising(RdmaError, f"{function} failed .CUDA_ERROR", a.read, tensor, theirs.remote)
        cuda.failing.clear()
        await a.read(tensor, theirs.remote)
        assert same(tensor.get(), data)


@pytest.mark.soft
async def test_a_long_list_that_fails_gives_up_its_place(cuda, qp_pair):
    a, b = qp_pair
    async with b.device.alloc(1, access=ALL_ACCESS) as theirs:
        await a.write(tensor := cuda.tensor(zeros(1)), theirs.remote)
        cuda.failing["cuEventRecord"] = ILLEGAL_ADDRESS
        pairs = [(b"x", theirs.remote)] * 600 + [(tensor, theirs.remote)]
        await raising(RdmaError, "cuEventRecord", a.write_many, pairs)
        await a.send(b"it lives")
        assert await b.recv() == b"it lives"


@pytest.mark.soft
@pytest.mark.one_loop
async def test_spare_host_buffers_are_reused_and_bounded(cuda, qp_pair, monkeypatch):
    a, b = qp_pair
    tensor = cuda.tensor(noise(100))
    for _ in range(3):
        await a.send(tensor)
    assert cuda.calls["cuMemHostAlloc"] == len(cuda.host) == 1
    monkeypatch.setattr(gpu_module, "SPARE_HOST_BYTES", 0)
    await a.send(tensor)
    await until(lambda: cuda.calls["cuMemFreeHost"])
    assert await b.recv() == tensor.get().tobytes()


# Waiting for kernels.


@both_ways
async def test_a_busy_stream_holds_up_only_its_own_transfers(cuda, path, pair):
    slow, quick = cuda.tensor(zeros(100)), cuda.tensor(noise(100))
    async with (
        pair() as (a, b),
        a.device.register(slow) as region,
        b.device.alloc(200, access=ALL_ACCESS) as theirs,
    ):
        slow.fill(5)
        async with behind_a_kernel(cuda, a.write, region, theirs.remote[:100]):
            cuda.current_streams[0] = Stream(0)
            await a.write(quick, theirs.remote[100:])
            await a.send(b"overtakes")
            assert await b.recv() == b"overtakes"
            assert theirs.view == bytes(100) + quick.get().tobytes()
        await landed(a, theirs)
        assert theirs.view[:100] == b"\5" * 100


@both_ways
async def test_what_can_happen_while_a_transfer_waits_for_kernels(cuda, path, pair):
    async with (
        pair() as (a, b),
        a.device.register(cuda.tensor(noise(100))) as region,
        a.device.register(cuda.tensor(noise(100))) as other,
        b.device.alloc(100, access=ALL_ACCESS) as theirs,
    ):
        cuda.hold()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(a.write, region, theirs.remote)
            await until(lambda: cuda.blocked)
            tasks.cancel_scope.cancel()
        cuda.release()
        await until(lambda: not cuda.blocked)

        lease = await b.lend(theirs)
        ended = raising, LeaseEndedError, "ended", a.write, region, lease.remote
        async with behind_a_kernel(cuda, *ended):
            await lease.aclose()

        closed = raising, ClosedError, "region was closed", a.write, region, theirs.remote
        async with behind_a_kernel(cuda, *closed):
            region.abort()
        await a.send(b"it lives")
        assert await b.recv() == b"it lives"

        async with behind_a_kernel(cuda, raising, ClosedError, "QP", a.write, other, theirs.remote):
            a.abort()
        assert theirs.view == bytes(100)


@pytest.mark.soft
@pytest.mark.parametrize("ending", ["cancel", "lease", "region"])
async def test_a_staged_read_that_is_cut_short_stops_touching_the_tensor(cuda, pair, ending):
    async def read():
        with contextlib.suppress(LeaseEndedError, ClosedError, aiordma.ConnectionLostError):
            await a.read(region, lease.remote)
            raise AssertionError("it was not cut short")

    tensor = cuda.tensor(zeros(1 << 20))
    async with (
        pair() as (a, b),
        a.device.register(tensor) as region,
        b.device.register(noise(1 << 20), access=ALL_ACCESS) as theirs,
        b.lend(theirs) as lease,
    ):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(read)
            await until(lambda: cuda.calls["cuMemcpyHtoDAsync_v2"])
            if ending == "cancel":
                tasks.cancel_scope.cancel()
            elif ending == "lease":
                await lease.aclose()
            else:
                region.abort()
        assert not tensor.owner.allocation.uses
        assert not tensor.get()[-1]
        if ending != "region":
            await a.send(b"it lives")
            assert await b.recv() == b"it lives"


@pytest.mark.soft
async def test_staging_copies_one_chunk_while_the_nic_has_another(cuda, qp_pair):
    a, b = qp_pair
    copy, reads = cuda.cuMemcpyHtoDAsync_v2, []
    link = a._link

    def note(*arguments):
        reads.append(link.counters()["reads"])
        copy(*arguments)

    cuda.cuMemcpyHtoDAsync_v2 = note
    async with b.device.alloc(32 << 10, access=ALL_ACCESS) as theirs:
        await a.read(cuda.tensor(zeros(32 << 10)), theirs.remote)
    assert reads == [2, 3, 4, 4]


@direct
async def test_a_lease_begins_after_the_kernels_and_ends_with_a_flush(cuda, path, pair):
    tensor = cuda.tensor(zeros(100))
    async with pair() as (a, b), a.device.register(tensor, access=ALL_ACCESS) as region:
        tensor.fill(7)
        async with a.lend(region) as lease:
            await b.read(back := bytearray(100), lease.remote)
            await b.write(data := noise(100), lease.remote)
        assert back == b"\7" * 100
        assert same(tensor.get(), data)


@direct
async def test_a_broadcast_begins_after_the_kernels(cuda, path):
    tensor, back = cuda.tensor(zeros(100)), zeros(100)
    async with (
        tensors.listen_broadcast("127.0.0.1", 0) as sender,
        tensors.connect_broadcast(sender.host, sender.port) as receiver,
        tensors.register(sender.device, {"w": tensor}, access=ALL_ACCESS) as weights,
        tensors.register(receiver.device, {"w": back}, access=ALL_ACCESS) as mine,
        anyio.create_task_group() as tasks,
    ):
        tensor.fill(7)
        tasks.start_soon(sender.send, weights)
        await receiver.recv(mine)
    assert set(back) == {7}


@direct
async def test_memory_that_a_peer_has_for_good(cuda, path, pair):
    tensor, back = cuda.tensor(zeros(100)).fill(3), bytearray(100)
    async with pair() as (a, b), a.device.register(tensor, access=ALL_ACCESS) as region:
        await b.read(back, region.remote)
        assert back == b"\3" * 100
        await b.write(data := noise(100), region.remote)
        await landed(b, region)
        assert set(tensor.get()) == {3}
        await region.synchronize()
        assert same(tensor.get(), data)
        tensor.fill(4)
        await region.synchronize()
        await b.read(back, region.remote)
        assert back == b"\4" * 100


# Messages and RPC.


@both_ways
async def test_messages(cuda, path, pair):
    async with pair() as (a, b), anyio.create_task_group() as tasks:
        for size in 0, 10, 70_000, 700_000:
            source, target = cuda.tensor(zeros(size + 1)), cuda.tensor(zeros(size + 9))
            async with (
                a.device.register(source, access=Access.REMOTE_READ) as ours,
                b.device.register(target) as theirs,
            ):
                for sent, into in (source[:size], theirs[1:]), (ours[:size], target[1:]):
                    source.fill(data := noise(size + 1))
                    target.fill(0)
                    tasks.start_soon(a.send, [b"head", sent])
                    assert await b.recv_into(into) == size + 4
                    assert target.get().tobytes() == b"\0head" + data[:size].tobytes() + bytes(4)


@pytest.mark.soft
async def test_a_message_is_not_lost_by_a_cancelled_or_refused_receive(cuda, pair):
    data, target = noise(700_000), cuda.tensor(zeros(700_000))
    async with pair(max_size=1 << 20) as (a, b), anyio.create_task_group() as sending:
        await raising(ValueError, "max_size", a.send, cuda.tensor(zeros(2 << 20)))
        assert not cuda.calls["cuMemcpyDtoHAsync_v2"]
        sending.start_soon(a.send, data)
        await raising(ValueError, "has 700000 bytes", b.recv_into, target[1:])
        async with anyio.create_task_group() as tasks:
            copy, cancelled = cuda.cuMemcpyHtoDAsync_v2, False

            def copy_when_cancelled(*arguments):
                cuda._changed.wait_for(lambda: cancelled)
                copy(*arguments)

            cuda.cuMemcpyHtoDAsync_v2 = copy_when_cancelled
            tasks.start_soon(b.recv_into, target)
            await until(lambda: cuda.calls["cuMemcpyHtoDAsync_v2"])
            tasks.cancel_scope.cancel()
            cancelled = True
            cuda.release()
        assert await b.recv() == data.tobytes()


@both_ways
async def test_rpc_values_arrive_in_host_memory(cuda, path, serve):
    grid = np.arange(200_000, dtype=np.float32).reshape(400, 500)
    views = [lambda x: x, lambda x: x[:3, :9].T, lambda x: x[:0], lambda x: x[1, 2, ...]]

    async def echo(values):
        return [cuda.tensor(np.zeros_like(one)).fill(one) for one in values]

    async def size_of(data: bytes):
        return len(data), data[-4:]

    tensor = cuda.tensor(np.zeros_like(grid))
    async with (
        serve(echo, size_of) as client,
        client.device.register(tensor, access=Access.REMOTE_READ) as region,
    ):
        tensor.fill(grid)
        found = await client.call("echo", [tensor.view(view) for view in views], timeout=100)
        for array, view in zip(found, views, strict=True):
            assert type(array) is np.ndarray
            assert same(array, view(grid))
        tensor.fill(grid + 1)
        last = (grid[-1, -1] + 1).tobytes()
        assert await client.call("size_of", region) == [grid.nbytes, last]


# Tensor sets.


@every_path
async def test_a_state_dict_is_pulled_and_pushed(cuda, path, pair):
    """Its tensors are on two GPUs and in the host. Some are tied, and some allocations touch."""
    theirs = {name: noise(2, 4096) for name in ("left", "right", "far", "host", "a", "b")}
    theirs |= {"tied": theirs["left"], "turned": noise(30, 20).T, "empty": zeros(0, 3)}
    flat = cuda.tensor(zeros(4, 4096))
    ours = {name: cuda.tensor(zeros(2, 4096), offset=0) for name in ("left", "right")}
    ours |= {"far": cuda.tensor(zeros(2, 4096), gpu=1), "host": zeros(2, 4096)}
    ours |= {"a": flat[:2], "b": flat[2:], "tied": ours["left"], "empty": cuda.tensor(zeros(0, 3))}
    ours["turned"] = cuda.tensor(zeros(30, 20)).view(np.transpose)
    assert ours["left"].addr + 8192 == ours["right"].addr
    async with (
        pair() as (a, b),
        tensors.register(a.device, ours) as mine,
        tensors.register(b.device, theirs, access=ALL_ACCESS) as peers,
    ):
        assert (mine.path, peers.path) == (path, "host")
        assert cuda.calls["cuMemGetHandleForAddressRange"] == (5 if path == "dmabuf" else 0)
        ours["far"].fill(0)
        await mine.pull(a, peers.remote)
        for name, tensor in ours.items():
            assert same(tensor if name == "host" else tensor.get(), theirs[name]), name
        ours["far"].fill(1), flat.fill(2)
        await mine.push(a, peers.remote)
        await a.send(b"")
        await b.recv()
        assert [set(theirs[name].flat) for name in ("far", "a", "b")] == [{1}, {2}, {2}]


@both_ways
@pytest.mark.one_loop
async def test_scattered_pages_of_a_kv_cache(cuda, path, serve):
    """Prefill's pages are small enough to go inline, which the CPU would have to read."""
    layers = [noise(2, 64, 32) for _ in range(3)]
    prefill = [cuda.tensor(zeros(2, 64, 32)) for _ in layers]
    decode = [
        cuda.tensor(zeros(2, 64, 32)) if path != "staged" else zeros(2, 64, 32) for _ in layers
    ]
    here, there = np.random.default_rng().permutation(64).reshape(2, 32)

    async def fill(theirs: tensors.RemoteTensorSet):
        conn = rpc.current_connection()
        async with tensors.register(conn.device, prefill) as cache:
            for tensor, values in zip(prefill, layers, strict=True):
                tensor.fill(values)
            await cache.pages(here, dim=1).push(conn, theirs)

    async with (
        serve(fill) as client,
        tensors.register(client.device, decode, access=Access.REMOTE_WRITE) as mine,
    ):
        async with client.lend(mine.pages(there, dim=1)) as lease:
            await client.call("fill", lease.remote)
        for tensor, values in zip(decode, layers, strict=True):
            assert same((tensor if path == "staged" else tensor.get())[:, there], values[:, here])


@pytest.mark.soft
@pytest.mark.one_loop
@pytest.mark.parametrize("path", ["dmabuf", "staged"])
async def test_rails_take_each_gpus_nearest_nic_and_never_stage(cuda, path, tmp_path, monkeypatch):
    tree = """
        soft      0 pci0000:15/0000:15:01.0/0000:16:00.0/0000:17:00.0/0000:18:00.0
        soft:bnxt 0 pci0000:37/0000:37:01.0/0000:38:00.0/0000:39:00.0/0000:3a:00.0
        nvidia    0 pci0000:37/0000:37:01.0/0000:38:00.0/0000:39:01.0/0000:3b:00.0
    """
    monkeypatch.setattr(topology, "SYSFS", make_tree(tmp_path, tree))
    tensor, data = cuda.tensor(zeros(8, 16)), noise(8, 16)
    async with (
        tensors.listen_rails(["127.0.0.1", "127.0.0.2"], 0, devices=["soft"] * 2) as server,
        tensors.connect_rails(server.hosts, server.port, devices=["soft", "soft:bnxt"]) as a,
        server.accept() as b,
    ):
        await until(lambda: [rail.up for rail in (*a.stats(), *b.stats())] == [True] * 4)
        async with (
            tensors.register(a.devices, [tensor], access=ALL_ACCESS) as mine,
            tensors.register(b.devices, [data], access=ALL_ACCESS) as theirs,
        ):
            if path == "staged":
                await raising(UnsupportedError, "rails cannot reach", mine.pull, a, theirs.remote)
                await raising(UnsupportedError, "peer cannot reach", a.lend, mine)
                return
            tensor.fill(0)
            await mine.pull(a, theirs.remote)
            assert same(tensor.get(), data)
            assert [rail.bytes_pulled for rail in a.stats()] == [0, 128]
            tensor.fill(1)
            await mine.pages([1]).push(a, theirs.remote.pages([5]))  # small enough to go inline
            assert set(data[5]) == {1}
            tensor.fill(2)
            async with a.lend(mine) as lease:
                await theirs.pages([5]).push(b, lease.remote.pages([0]))
            assert list(tensor.get()[:2, 0]) == [1, 2]


# torch, of which this stands for what concerns CUDA.


class TorchTensor(Tensor):
    is_cpu = is_meta = requires_grad = False
    is_conj = is_neg = staticmethod(lambda: False)
    contiguous = Tensor.copy

    @property
    def device(self):
        return self.gpu

    def detach(self):
        return self[...]

    def untyped_storage(self):
        return types.SimpleNamespace(nbytes=lambda: 1)

    def __dlpack__(self, *, stream=-1, max_version):
        if sys.modules["torch"].cuda.index != self.gpu:
            raise BufferError("Can't export tensors on a different CUDA device index")
        return super().__dlpack__(stream=stream, max_version=max_version)


class TorchCuda:
    index = 0

    def __init__(self, cuda):
        self.cuda, self.callers = cuda, None

    def is_initialized(self):
        return True

    def current_stream(self):
        return self.callers

    @contextlib.contextmanager
    def device(self, index):
        before, self.index = self.index, index
        yield
        self.index = before

    @contextlib.contextmanager
    def stream(self, stream):
        streams = self.cuda.current_streams
        before, streams[0] = streams[0], stream
        yield
        streams[0] = before


@pytest.mark.soft
@pytest.mark.one_loop
@pytest.mark.asyncio_only
async def test_torchs_current_device_and_a_blocking_callers_stream(cuda, rdma_device, monkeypatch):
    def blocking():
        torch.cuda.callers = Stream(0)
        with torch.cuda.stream(torch.cuda.callers):
            near.fill(1)
        with (
            aiordma.sync.messages.listen("127.0.0.1", 0) as listener,
            aiordma.sync.messages.connect(listener.host, listener.port) as a,
            listener.accept() as b,
        ):
            a.send([near, far.fill(2)[::2]])
            return b.recv()

    torch = types.SimpleNamespace(Tensor=TorchTensor, cuda=TorchCuda(cuda))
    monkeypatch.setitem(sys.modules, "torch", torch)
    near, far = (cuda.tensor(zeros(4), gpu=gpu, kind=TorchTensor) for gpu in (0, 1))
    assert await asyncio.to_thread(blocking) == b"\1\1\1\1\2\2"
