"""Tensors between actors on two Ray nodes: through aiordma, the object store and NIXL.

It starts both nodes on this host, cut off from every other as tests/with_ray.py does it. To measure
a real fabric, give `--address` of a running cluster that has aiordma on its first two nodes.
"""

import importlib.util
import os
import re
import sys
from pathlib import Path
from time import perf_counter

from harness.report import (
    Report,
    Row,
    Target,
    Test,
    add_sizes_option,
    describe_device,
    make_parser,
    progress,
    select,
)

WITH_RAY = Path(__file__).parent.parent / "tests/with_ray.py"
TRANSPORTS = {"aiordma": "aiordma", "object-store": None, "nixl": "nixl"}
WINDOW = 100  # small objects alive at once


class End:
    def __init__(self):
        import torch

        self.tensor = torch.empty(0, dtype=torch.uint8)

    def fill(self, nbytes):
        self.tensor = self.tensor.new_ones(nbytes)

    def give(self):
        return self.tensor

    def give_new(self):
        return self.tensor.clone()

    def take(self, tensor):
        return int(tensor[-1])

    def memory(self):
        """Resident bytes, and their peak since the last call."""
        status = Path("/proc/self/status").read_text()
        Path("/proc/self/clear_refs").write_text("5")
        return [int(re.search(rf"{name}:\s*(\d+)", status)[1]) << 10 for name in ("VmRSS", "VmHWM")]


def measure(report, ray, source, reader, sizes, arguments):
    def move(contender, method, count=1):
        give = method.options(tensor_transport=TRANSPORTS[contender])
        assert ray.get([reader.take.remote(give.remote()) for _ in range(count)]) == [1] * count

    def memory():
        return ray.get([source.memory.remote(), reader.memory.remote()])

    def contenders(test):
        return [
            row.contender for row in report.rows if row.test == test and row not in report.notes
        ]

    for name, nbytes in sizes.items():
        progress(name)
        ray.get(source.fill.remote(nbytes))
        for number in range(arguments.rounds + 1):
            for contender in contenders(name):
                start, count = perf_counter(), 0
                while not count or perf_counter() - start < arguments.seconds:
                    move(contender, source.give)
                    count += 1
                if number:
                    report.add(Row(name, contender), (perf_counter() - start) / count * 1e3)
    if contenders("copies"):
        ray.get(source.fill.remote(nbytes := max(sizes.values())))
        before = memory()
        move("aiordma", source.give)
        grown = sum(peak - old for (old, _), (_, peak) in zip(before, memory(), strict=True))
        report.add(Row("copies", "aiordma"), grown / nbytes)
    if contenders("growth"):
        progress(f"{arguments.objects} objects")
        ray.get(source.fill.remote(64 << 10))
        windows, resident = max(arguments.objects // WINDOW, 4), []
        for _ in range(windows):
            move("aiordma", source.give_new, WINDOW)
            resident.append(sum(now for now, _ in memory()))
        # The last quarter's least against the second's, as malloc may keep a window's tensors.
        quarter = windows // 4
        grown = min(resident[-quarter:]) - min(resident[quarter : 2 * quarter])
        report.add(Row("growth", "aiordma"), grown / ((windows - 2 * quarter) * WINDOW))


def main():
    parser = make_parser(__doc__, rounds=3, seconds=0.5)
    add_sizes_option(parser, "4KiB,1MiB,64MiB")
    parser.add_argument("--objects", type=int, default=10_000, help="for the growth (10000)")
    parser.add_argument("--address", help="of a running cluster")
    arguments = parser.parse_args()
    if not arguments.address and "AIORDMA_RAY_IS_ISOLATED" not in os.environ:
        os.execv(sys.executable, [sys.executable, WITH_RAY, sys.executable, *sys.argv])

    import ray
    from ray.cluster_utils import Cluster
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    import aiordma.ray

    sizes = arguments.sizes
    tests = {name: Test(f"a tensor of {name}, from task to task", "ms") for name in sizes} | {
        "copies": Test("peak memory for the largest, the reader's result included", "tensors"),
        "growth": Test(f"memory over the later half of {arguments.objects} objects", "bytes each"),
    }
    rows = [Row(name, contender) for name in sizes for contender in TRANSPORTS]
    rows += [Row("copies", "aiordma"), Row("growth", "aiordma")]
    targets = [
        *(
            Target(Row(name, "aiordma"), 1, Row(name, other))
            for name in sizes
            for other in list(TRANSPORTS)[1:]
        ),
        Target(Row("copies", "aiordma"), 1.1),
        Target(Row("growth", "aiordma"), 655),  # a hundredth of each object
    ]
    device = describe_device(os.environ.get("AIORDMA_DEVICE") or aiordma.list_devices()[0].name)
    where = f"two nodes of {arguments.address}" if arguments.address else "two nodes on one host"
    report = Report(
        f"Ray {ray.__version__}, {where}, {device}", tests, select(rows, arguments.only), targets
    )
    if importlib.util.find_spec("nixl") is None:
        report.notes |= {row: "not run" for row in rows if row.contender == "nixl"}

    aiordma.ray.register(**dict(arguments.qp))
    cluster = None if arguments.address else Cluster()
    try:
        if cluster is not None:
            store = max(4 * max(sizes.values()), 80 << 20)
            cluster.add_node(num_cpus=0, object_store_memory=store, include_dashboard=False)
            cluster.add_node(num_cpus=0, object_store_memory=store)
        ray.init(arguments.address or cluster.address)
        actor = ray.remote(num_cpus=0, enable_tensor_transport=True)(End)
        source, reader = (
            actor.options(
                scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            ).remote()
            for node in [node for node in ray.nodes() if node["Alive"]][:2]
        )
        measure(report, ray, source, reader, sizes, arguments)
    finally:
        ray.shutdown()
        if cluster is not None:
            cluster.shutdown()
    report.finish(arguments)


if __name__ == "__main__":
    main()
