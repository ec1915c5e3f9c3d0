"""`aiordma.tensors` beside Mooncake and NIXL, on Soft-RoCE. Run it under `aiordma lab`."""

import os
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import psutil
from harness.processes import Pair
from harness.report import Report, Row, Target, Test, describe_device, make_parser, progress, select
from harness.rounds import ContenderError, Measure, interleave

import aiordma

DEVICE = "rxe0"
PACKETS = Path(f"/sys/class/infiniband/{DEVICE}/ports/1/hw_counters/sent_pkts")
WORKLOADS = {
    "small-pages": "1,024 scattered pages of 256 B",
    "large-pages": "64 scattered pages of 32 KiB",
    "state-dict": "30 tensors, 2.5 MiB in all",
}
LEAST_PACKETS = 256  # that each of those takes, at the lab's MTU of 1 KiB
TESTS = {
    **{name: Test(title) for name, title in WORKLOADS.items()},
    **{f"{name}-cpu": Test(f"{title}: CPU of both ends") for name, title in WORKLOADS.items()},
}
PEERS = ["mooncake", "nixl"]
TARGETS = [
    Target(Row(test, "tensors"), 1 if test in WORKLOADS else 0.2, Row(test, peer))
    for test in TESTS
    for peer in PEERS
]


def environment(peer: str, folder: Path, gid_index: int) -> dict[str, str]:
    return {"PYTHONPATH": str(folder.resolve())} | {
        "mooncake": {
            "MC_FORCE_HCA": "1",
            "MC_GID_INDEX": str(gid_index),
            "MC_WORKERS_PER_CTX": "1",
            "MC_LOG_LEVEL": "WARNING",
        },
        "nixl": {
            "LD_PRELOAD": "libibverbs.so.1",  # the wheel's own has no Soft-RoCE provider
            "UCX_TLS": "rc_verbs,ud_verbs,self",
            "UCX_NET_DEVICES": f"{DEVICE}:1",
            "UCX_IB_GID_INDEX": str(gid_index),
        },
    }[peer]


def measure(report: Report, pair: Pair, row: Row, rounds: int, count: int) -> float:
    """Also notes the CPU time, and checks that the bytes went by RDMA and not by TCP."""

    def cpu_seconds() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    if any(process.poll() is not None for process in pair.processes):
        raise ContenderError("its process has ended")
    processes = [psutil.Process(process.pid) for process in pair.processes]
    packets, before = int(PACKETS.read_text()), cpu_seconds()
    each = pair.measure(row.test, count)
    samples = report.samples.setdefault(Row(f"{row.test}-cpu", row.contender), [])
    samples.append((cpu_seconds() - before) / count * 1e6)
    del samples[:-rounds]  # the warm-up's
    if int(PACKETS.read_text()) - packets < count * LEAST_PACKETS:
        raise ContenderError("its bytes did not pass through the RDMA port")
    return each


def main() -> None:
    parser = make_parser(__doc__, rounds=7, seconds=1)
    parser.add_argument("--peers", type=Path, metavar="DIR", help="holds Mooncake and NIXL")
    arguments = parser.parse_args()
    if not (host := os.environ.get("AIORDMA_LAB_ADDRESS")):
        sys.exit("This needs the lab: aiordma lab -- python benchmarks/movers.py")
    [device] = [device for device in aiordma.list_devices() if device.name == DEVICE]
    [gid_index] = [gid.index for gid in device.gids[1] if str(gid.ip) == host]
    settings = {"host": host, "device": DEVICE, "qp_options": dict(arguments.qp), "loop": "uvloop"}
    rows = [Row(test, name) for test in TESTS for name in ("tensors", *PEERS)]
    setting = f"{describe_device(DEVICE)} in a virtual machine, two processes"
    report = Report(setting, TESTS, select(rows, arguments.only), TARGETS)

    with ExitStack() as stack:
        measures: dict[Row, Measure] = {}
        for name in dict.fromkeys(row.contender for row in report.rows):
            entries = [row for row in report.rows if row.contender == name]
            if name in PEERS and not arguments.peers:
                report.notes |= dict.fromkeys(entries, "not run: needs --peers")
                continue
            progress(f"starting {name}")
            env = environment(name, arguments.peers, gid_index) if name in PEERS else None
            try:
                pair = Pair(stack, name, settings, env=env, spins=name in PEERS)
            except ContenderError:
                report.notes |= dict.fromkeys(entries, "failed to start")
                continue
            for row in entries:
                if row.test in WORKLOADS:
                    measures[row] = partial(measure, report, pair, row, arguments.rounds)
        interleave(report, measures, arguments)
    report.finish(arguments)


if __name__ == "__main__":
    main()
