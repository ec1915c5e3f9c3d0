"""Real schedulers and workers. Each is given its address: Dask would look for a public route."""

import os
import signal
import socket
import subprocess
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
from helpers import PYTHON, ROOT

pytestmark = pytest.mark.dask

NO_DASHBOARD = ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
# Under emulation an import can hold a loop for longer than Dask is used to.
PATIENCE = {"distributed.comm.timeouts.connect": "100s"}
ENVIRONMENT = {
    "DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "100s",
    "DASK_DISTRIBUTED__SCHEDULER__WORK_STEALING": "False",  # tasks run where the tests put them
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
    "DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__INTERVAL": "1h",
}


@contextmanager
def process(*command, **options):
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, env=os.environ | ENVIRONMENT, **options
    ) as child:
        try:
            yield child
        finally:
            child.kill()


@contextmanager
def cluster(protocol, port, here, there=None):
    """A client, a scheduler and a worker here, and a second worker `there` or here."""
    dask, address = [*PYTHON, "-m", "dask"], f"{protocol}://{here}:{port}"
    scheduler = [*dask, "scheduler", "--protocol", protocol, "--host", here, "--port", str(port)]
    worker = [*dask, "worker", address, "--no-nanny", "--nthreads", "1", "--memory-limit", "0"]
    with ExitStack() as stack:
        stack.enter_context(process(*scheduler, *NO_DASHBOARD))
        for prefix, host in [([], here), (["lab-peer"], there) if there else ([], here)]:
            stack.enter_context(process(*prefix, *worker, "--host", host, *NO_DASHBOARD))
        from dask import config
        from distributed import Client

        stack.enter_context(config.set(PATIENCE))
        client = stack.enter_context(Client(address, timeout=100))
        client.wait_for_workers(2)
        yield client


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


NUMBERS = np.random.default_rng(0).integers(1000, size=(400, 400))


def transposed(client):
    """Made on one worker and turned on the other, so that every chunk must cross."""
    import dask.array as da

    one, other = sorted(client.nthreads())
    array = client.persist(da.from_array(NUMBERS, chunks=200) + 1, workers=[one])
    return client.compute(array - 2 * array.T, workers=[other]).result()


def shuffled(client):
    """The rows of each partition, which the order of their arrival must not matter to."""
    import dask.dataframe as dd
    import pandas as pd

    frame = pd.DataFrame(NUMBERS.reshape(-1, 4), columns=list("abcd"))
    parts = dd.from_pandas(frame, npartitions=4).shuffle("a").to_delayed()
    return [part.sort_index() for part in client.gather(client.compute(parts))]


def assert_same_parts(ours, theirs):
    assert sum(map(len, ours)) == NUMBERS.size // 4
    for one, other in zip(ours, theirs, strict=True):
        assert one.equals(other)


def assert_workers_swapped_data(client):
    fetched = client.run(
        lambda dask_worker: [x["total"] for x in dask_worker.transfer_incoming_log]
    )
    assert all(address.startswith("rdma://") for address in fetched)
    assert sum(map(sum, fetched.values())) >= NUMBERS.nbytes


def assert_survives_a_killed_worker(client, victim):
    """The victim holds a result and dies while it runs the task that needs it."""
    pid = client.run(os.getpid, workers=[victim])[victim]

    def total(array):
        from distributed import get_worker

        if get_worker().address == victim:
            os.kill(pid, signal.SIGKILL)
        return int(array.sum())

    options = {"workers": [victim], "allow_other_workers": True}
    array = client.submit(np.arange, 100_000, **options)
    assert client.submit(total, array, **options).result() == sum(range(100_000))
    assert victim not in client.nthreads()


@pytest.mark.soft
def test_results_equal_tcps_and_a_killed_worker_is_survived():
    with cluster("tcp", free_port(), "127.0.0.1") as client:
        over_tcp = transposed(client), shuffled(client)
    with cluster("rdma", free_port(), "127.0.0.1") as client:
        assert np.array_equal(transposed(client), over_tcp[0])
        assert_same_parts(shuffled(client), over_tcp[1])
        assert_workers_swapped_data(client)
        assert_survives_a_killed_worker(client, min(client.nthreads()))
        assert_same_parts(shuffled(client), over_tcp[1])


@pytest.mark.soft
def test_the_benchmark_runs_local_clusters():
    script = ROOT / "benchmarks/dask_shuffle.py"
    output = subprocess.check_output([*PYTHON, script, "--size=1MiB", "--chunks=4", "--repeat=1"])
    assert [line.split()[:2] for line in output.splitlines()[1:]] == [
        [protocol, job] for protocol in (b"tcp", b"rdma") for job in (b"transpose", b"shuffle")
    ]


@pytest.fixture(scope="module")
def two_hosts():
    """One cluster for the tests below, as emulated hosts take long to start it."""
    hosts = os.environ["AIORDMA_LAB_ADDRESS"], os.environ["AIORDMA_LAB_PEER_ADDRESS"]
    with cluster("rdma", 8786, *hosts) as client:
        yield client


@pytest.mark.two_hosts
def test_a_transpose_across_two_hosts(two_hosts):
    assert np.array_equal(transposed(two_hosts), NUMBERS + 1 - 2 * (NUMBERS + 1).T)
    assert_workers_swapped_data(two_hosts)


@pytest.mark.two_hosts
@pytest.mark.slow
def test_a_shuffle_across_two_hosts(two_hosts):
    import pandas as pd

    parts = shuffled(two_hosts)
    assert np.array_equal(pd.concat(parts).sort_index(), NUMBERS.reshape(-1, 4))
    assert sum(part.a.nunique() for part in parts) == len(set(NUMBERS.flat[::4]))  # no key is split


@pytest.mark.two_hosts
def test_a_killed_worker_on_the_other_host(two_hosts):
    peer = os.environ["AIORDMA_LAB_PEER_ADDRESS"]
    [victim] = [address for address in two_hosts.nthreads() if f"//{peer}:" in address]
    assert_survives_a_killed_worker(two_hosts, victim)
