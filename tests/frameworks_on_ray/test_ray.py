"""The tensor transport, on one small Ray. Run these under tests/with_ray.py.

Each test imports what it needs, so that collecting the suite does not.
"""

import contextlib
import os
import re
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import ROOT
from with_ray import ISOLATED

import aiordma
from aiordma import sync

pytestmark = [
    pytest.mark.frameworks,
    pytest.mark.skipif(ISOLATED not in os.environ, reason="Ray runs only under tests/with_ray.py"),
    # Ray leaves its log files and its processes to the collector.
    pytest.mark.filterwarnings("ignore::ResourceWarning"),
    pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning"),
]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    import ray
    import torch

    import aiordma.ray

    aiordma.ray.register(connect_timeout=120)

    @ray.remote(num_cpus=0, enable_tensor_transport=True)
    class Actor:
        @ray.method(tensor_transport="aiordma")
        def make(self, function):
            return function()

        def run(self, function, *arguments):
            return function(*arguments)

    # Ray puts the working directory on its workers' path, where a checkout would hide the package.
    with contextlib.chdir(tmp_path_factory.mktemp("ray")), warnings.catch_warnings(action="ignore"):
        ray.init(num_cpus=0, include_dashboard=False, object_store_memory=80 << 20)
    try:
        source, reader = Actor.remote(), Actor.remote()
        # Ray registers the transport in the background, and only a method that uses it waits.
        ray.wait([actor.make.remote(lambda: None) for actor in (source, reader)], num_returns=2)
        yield SimpleNamespace(ray=ray, torch=torch, source=source, reader=reader, kind=Actor)
    finally:
        ray.shutdown()


@pytest.fixture
def ray(cluster):
    return cluster.ray


@pytest.fixture
def torch(cluster):
    return cluster.torch


@pytest.fixture
def transports(cluster):
    """Two managers in this process, as Ray makes them, for what Ray gives a test no hold on."""
    from aiordma.ray._transport import Transport

    return Transport(), Transport()


def stats_of(ray, actor):
    return ray.get(actor.run.remote(lambda: aiordma.ray.stats()))


def test_tensors_of_every_kind_go_between_actors_on_one_connection(cluster, ray, torch):
    def make():
        torch.manual_seed(1)
        base = torch.rand(300, 400)
        return {
            "large": base,
            "tied": base.detach(),
            "transposed": base.T,
            "gaps": base[::2, :7],
            "expanded": base[0].expand(3, 400),
            "conjugate": torch.rand(4, dtype=torch.complex64).conj(),
            "parameter": torch.nn.Parameter(torch.rand(5).bfloat16()),
            "scalar": torch.tensor(True),
            "empty": torch.rand(0, 3),
        }

    def check(got):
        for name, tensor in make().items():
            assert got[name].dtype == tensor.dtype, name
            assert torch.equal(got[name], tensor), name
        return got["transposed"].stride()

    before = stats_of(ray, cluster.reader)
    for _ in range(3):
        ref = cluster.source.make.remote(make)
        assert ray.get(cluster.reader.run.remote(check, ref)) == (1, 400)
    nothing = cluster.source.make.remote(lambda: "no tensor")
    assert ray.get(cluster.reader.run.remote(lambda text: text, nothing)) == "no tensor"
    after = stats_of(ray, cluster.reader)
    nbytes = sum(tensor.numel() * tensor.itemsize for tensor in make().values())
    assert after.bytes_received - before.bytes_received == 3 * nbytes
    assert after.connections_made == 1


def test_put_and_get_with_and_without_target_buffers(cluster, ray, torch):
    from ray.experimental import set_target_for_ref

    def make():
        return [torch.arange(12.0).view(3, 4), torch.arange(12).view(3, 4).T]

    def put():
        return [ray.put(make(), _tensor_transport="aiordma")]

    [from_put] = ray.get(cluster.source.run.remote(put))
    returned = cluster.source.make.remote(make)
    for got in ray.get([from_put, returned]):
        assert all(map(torch.equal, got, make()))
    targets = [torch.zeros(3, 4, requires_grad=True), torch.zeros(4, 3, dtype=torch.int64)]
    set_target_for_ref(returned, targets)
    assert list(map(id, ray.get(returned))) == list(map(id, targets))
    assert all(map(torch.equal, targets, make()))

    [ours] = put()
    assert ray.get(cluster.reader.run.remote(lambda got: got[1].sum().item(), ours)) == 66


def test_the_source_is_read_in_place_and_unpinned_when_ray_collects_it(cluster, ray, torch):
    def scenario(reader):
        from ray.experimental import wait_tensor_freed

        tensor = torch.zeros(100, 100).T
        ref = ray.put(tensor, _tensor_transport="aiordma")
        key = ref.hex()
        exchange = ray.experimental.rdt.util.get_tensor_transport_manager("AIORDMA").exchange
        registered = exchange._objects[key].tensors
        tensor += 1
        total = ray.get(reader.run.remote(lambda got: got.sum().item(), ref))
        assert not registered.closed
        del ref
        wait_tensor_freed(tensor)
        assert key not in exchange._objects
        return total

    assert ray.get(cluster.source.run.remote(scenario, cluster.reader)) == 10_000


def test_what_cannot_be_sent_fails_only_its_task(cluster, ray, torch):
    with pytest.raises(TypeError, match="sparse"):
        ray.put(torch.eye(2).to_sparse(), _tensor_transport="aiordma")
    ref = cluster.source.make.remote(lambda: torch.empty(2, device="meta"))
    with pytest.raises(ray.exceptions.RayTaskError, match="meta"):
        ray.get(ref)
    assert ray.get(cluster.source.make.remote(lambda: torch.ones(2))).sum() == 2


def test_a_dead_source_fails_the_transfer_and_the_reader_lives(cluster, ray, torch):
    def total(ref):
        return ray.get(cluster.reader.run.remote(lambda got: got.sum().item(), ref))

    victim = cluster.kind.remote()
    ref = victim.make.remote(lambda: torch.ones(5))
    assert total(ref) == 5
    with pytest.raises(ray.exceptions.RayActorError):
        ray.get(victim.run.remote(os._exit, 1))
    with pytest.raises(ray.exceptions.RayTaskError, match="The source actor may have died"):
        total(ref)
    assert total(cluster.source.make.remote(lambda: torch.ones(3))) == 3


@pytest.fixture
def held_pull(monkeypatch):
    """Each pull waits, with its lease in hand, until the test lets it go on."""
    import asyncio
    import threading

    pull = aiordma.tensors.TensorSet.pull
    held = SimpleNamespace(reached=threading.Event(), released=asyncio.Event())

    async def waiting(*arguments):
        held.reached.set()
        await held.released.wait()
        await pull(*arguments)

    async def release():
        held.released.set()

    held.release = lambda: sync._thread.block_on(release)
    monkeypatch.setattr(aiordma.tensors.TensorSet, "pull", waiting)
    return held


def wait_until_closed(registered):
    from helpers import until

    sync._thread.block_on(lambda: until(lambda: registered.closed))


def test_a_collected_object_stays_pinned_for_its_reader(transports, torch, held_pull, ray):
    source, reader = transports
    tensors = [torch.arange(1000)]
    metadata = source.extract_tensor_transport_metadata("key", tensors)
    registered = source.exchange._objects["key"].tensors
    transfer = reader.get_communicator_metadata(None, None)
    fetch = reader.fetch_multiple_tensors("key", metadata, transfer)
    held_pull.reached.wait()
    source.garbage_collect("key", metadata, tensors)
    assert not registered.closed
    held_pull.release()
    assert torch.equal(reader.wait_fetch_complete(fetch)[0], tensors[0])
    wait_until_closed(registered)
    with pytest.raises(ray.exceptions.RayDirectTransportError, match="freed"):
        reader.recv_multiple_tensors("key", metadata, transfer)
    assert reader.exchange.stats().connections_made == 1


def test_an_abort_or_a_timeout_ends_one_transfer(transports, torch, held_pull, ray):
    source, reader = transports
    tensors = [torch.arange(1000)]
    metadata = source.extract_tensor_transport_metadata("key", tensors)
    registered = source.exchange._objects["key"].tensors
    during, before, other, late = (reader.get_communicator_metadata(None, None) for _ in range(4))
    reader.abort_transport("key", before)
    fetches = [reader.fetch_multiple_tensors("key", metadata, one) for one in (during, before)]
    held_pull.reached.wait()
    spared = reader.fetch_multiple_tensors("key", metadata, other)
    reader.abort_transport("key", during)
    for fetch in fetches:
        with pytest.raises(ray.exceptions.RayDirectTransportError, match="Ray aborted"):
            reader.wait_fetch_complete(fetch)
    for targets in None, [torch.zeros(1000, dtype=torch.int64)]:
        fetch = reader.fetch_multiple_tensors("key", metadata, late, targets)
        with pytest.raises(TimeoutError):
            reader.wait_fetch_complete(fetch, timeout=0.01)
    held_pull.release()
    assert torch.equal(reader.wait_fetch_complete(spared)[0], tensors[0])
    source.garbage_collect("key", metadata, tensors)
    wait_until_closed(registered)
    assert not targets[0].any()


def test_memory_that_the_nic_cannot_reach_travels_through_the_host(transports, torch, monkeypatch):
    class OnGpu(torch.Tensor):
        """As aiordma sees a GPU's tensor that it cannot register."""

        is_cuda = True

        def cpu(self):
            return self.as_subclass(torch.Tensor).clone()

    def register(device, values, **options):
        if any(isinstance(value, OnGpu) for value in values):
            raise aiordma.UnsupportedError("it is in a GPU's memory")
        return real_register(device, values, **options)

    real_register, waits = aiordma.tensors.register, []
    monkeypatch.setattr(aiordma.tensors, "register", register)
    monkeypatch.setattr(torch.cuda, "synchronize", waits.append)
    source, reader = transports
    tensors = [torch.rand(3, 4).T.as_subclass(OnGpu), torch.rand(2)]
    metadata = source.extract_tensor_transport_metadata("key", tensors)
    assert len(waits) == 1
    targets = [torch.zeros(3, 4).T.as_subclass(OnGpu), torch.zeros(2)]
    reader.recv_multiple_tensors("key", metadata, reader.get_communicator_metadata(0, 0), targets)
    assert all(map(torch.equal, targets, tensors))
    source.garbage_collect("key", metadata, tensors)


def test_only_the_holder_of_a_reference_can_connect(transports, torch):
    tensors = [torch.ones(1)]
    metadata = transports[0].extract_tensor_transport_metadata("key", tensors)
    assert repr(metadata.source.secret) not in repr(metadata)
    for secret in None, "guess":
        with pytest.raises(aiordma.ConnectError, match="secret"):
            sync.rpc.connect(metadata.source.host, metadata.source.port, secret=secret)
    transports[0].garbage_collect("key", metadata, tensors)


def test_registering_again_and_wrongly(cluster, ray):
    aiordma.ray.register()
    aiordma.ray.register(connect_timeout=120)
    for options, kind, fault in (
        ({"keepalive": 5}, ValueError, "registered already"),
        ({"keep_alive": 5}, TypeError, "unknown option"),
        ({"secret": "mine"}, TypeError, "makes its own"),
    ):
        with pytest.raises(kind, match=fault):
            aiordma.ray.register(**options)

    def options():
        return ray.experimental.rdt.util.get_tensor_transport_manager("AIORDMA").options

    assert ray.get(cluster.source.run.remote(options)) == {"connect_timeout": 120}


@pytest.mark.soft
def test_the_manuals_page(cluster, capsys):
    text = (ROOT / "docs/ray.md").read_text()
    code, output = re.search(r"```python\n(.*?)```\s+```text\n(.*?)```", text, re.DOTALL).groups()
    exec(code.replace("@ray.remote", "@ray.remote(num_cpus=0)"), {"__name__": "__main__"})
    assert output in capsys.readouterr().out


@pytest.mark.verbs
def test_the_bytes_pass_through_the_rdma_port(cluster, ray, torch):
    def packets():
        counters = Path("/sys/class/infiniband/rxe0/ports/1/hw_counters")
        return int((counters / "rcvd_pkts").read_text())

    ref = cluster.source.make.remote(lambda: torch.ones(1 << 20))
    ray.wait([ref])
    before = packets()
    assert ray.get(cluster.reader.run.remote(lambda got: got.sum().item(), ref)) == 1 << 20
    print(f"{packets() - before} packets for 4 MiB")
    assert packets() - before >= (4 << 20) // 1024  # the lab's MTU
