"""Dask over tcp:// and rdma://, side by side: an array transpose and a dataframe shuffle.

By default each protocol gets a LocalCluster. To measure a real fabric, start a cluster for each and
give their addresses: `dask_shuffle.py --scheduler tcp://node1:8786 --scheduler rdma://node1:8787`.
"""

import argparse
import statistics
import time
from contextlib import ExitStack

import dask.array as da
import dask.dataframe as dd
from dask.utils import format_bytes, parse_bytes
from distributed import Client, LocalCluster, wait


def transpose(chance, nbytes, chunks):
    side = int((nbytes / 8) ** 0.5)
    array = chance.random((side, side), chunks=-(-side // int(chunks**0.5)))
    return array, lambda array: array + array.T


def shuffle(chance, nbytes, chunks):
    rows = nbytes // 32
    numbers = chance.integers(1 << 30, size=(rows, 4), chunks=(rows // chunks, 4))
    return dd.from_dask_array(numbers, columns=list("abcd")), lambda frame: frame.shuffle("a")


def measure(client, workload, options):
    seconds = []
    for seed in range(options.repeat + 1):  # new data, or Dask would find its last result
        data, job = workload(da.random.default_rng(seed), options.size, options.chunks)
        data = client.persist(data)
        wait(data)
        start = time.perf_counter()
        wait(client.persist(job(data)))
        seconds.append(time.perf_counter() - start)
    return seconds[1:]  # the first run makes the connections


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scheduler", action="append", help="a running cluster; may be repeated")
    parser.add_argument("--workers", type=int, default=2, help="of each LocalCluster (2)")
    parser.add_argument("--size", type=parse_bytes, default="256MiB", help="of the data (256MiB)")
    parser.add_argument("--chunks", type=int, default=16, help="that it is cut into (16)")
    parser.add_argument("--repeat", type=int, default=5, help="timed runs of each job (5)")
    options = parser.parse_args()
    print(f"{format_bytes(options.size)} in {options.chunks} chunks, {options.repeat} runs")
    for target in options.scheduler or ["tcp", "rdma"]:
        with ExitStack() as stack:
            cluster = target
            if not options.scheduler:
                cluster = LocalCluster(
                    protocol=target,
                    host="127.0.0.1",
                    n_workers=options.workers,
                    threads_per_worker=1,
                    memory_limit=0,
                    dashboard_address=None,
                    scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
                )
                stack.enter_context(cluster)
            client = stack.enter_context(Client(cluster))
            for workload in (transpose, shuffle):
                seconds = measure(client, workload, options)
                print(
                    f"{target:6} {workload.__name__:10} median {statistics.median(seconds):7.3f} s"
                    f"  (from {min(seconds):.3f} to {max(seconds):.3f})",
                    flush=True,
                )


if __name__ == "__main__":
    main()
