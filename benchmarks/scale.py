"""What many connections on one loop cost: plain QPs, or with --rpc or --model, an RPC server's.

For the lab or the model NIC; with neither it uses the soft device.
"""

import argparse
import os
import re
import resource
import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import model_nic
from harness.crowd import crowd
from harness.processes import Pair
from harness.report import Report, Row, Target, Test, describe_device, make_parser, progress, select
from harness.rounds import calibrate

import aiordma
from aiordma._drivers import is_soft

TESTS = {
    "connect": Test("time to connect, each", "ms"),
    "memory": Test("resident memory, each", "KiB"),
    "pinned": Test("pinned memory, each", "KiB"),
    "fds": Test("fds, each", ""),
    "round-trip": Test("64 B round trip, the others idle"),
    "wake-ups": Test("wake-ups while idle, after traffic", "/s"),
    "idle-cpu": Test("CPU while idle, after traffic", "%"),
}
RPC_TESTS = {
    "connect": Test("time to connect and call once, each", "ms"),
    "pinned": Test("regions pinned by the server", "MiB"),
    "pinned-each": Test("the same, each", "KiB"),
    "objects": Test("resident memory of both ends, less their regions", "MiB"),
    "memory": Test("the server's resident memory: its regions, and half of that", "MiB"),
    "memory-each": Test("the same, each", "KiB"),
    "round-trip": Test("64 B call, the others idle"),
}
LINEAR = 1.25  # how much more each may cost among many than among few
SETTLE_SECONDS = 0.2  # for the busy-poll window to close


def _total(field: str, paths: list[Path]) -> int:
    found = re.findall(rf"(?m)^{field}:\s*(\d+)", "".join(path.read_text() for path in paths))
    return sum(map(int, found))


def usage(pid: int) -> dict[str, float]:
    """The kernel's counts, so that looking wakes nobody. A loop that spins shows as CPU."""
    folder = Path(f"/proc/{pid}")
    user, system = (folder / "stat").read_text().rpartition(")")[2].split()[11:13]
    return {
        "memory": _total("VmRSS", [folder / "status"]),
        "pinned": _total("VmPin", [folder / "status"]),
        "fds": len(os.listdir(folder / "fd")),
        "wake-ups": _total("voluntary_ctxt_switches", list(folder.glob("task/*/status"))),
        "idle-cpu": 100 * (int(user) + int(system)) / os.sysconf("SC_CLK_TCK"),
    }


def growth(pair: Pair, before: list[dict[str, float]], test: str) -> float:
    """At whichever end it is greater."""
    ends = zip(pair.processes, before, strict=True)
    return max(usage(process.pid)[test] - earlier[test] for process, earlier in ends)


def fill(report: Report, pair: Pair, size: int, idle_seconds: float) -> None:
    """Grow from one connection to `size`, use each, and leave them idle."""
    name = str(size)
    pair.measure("visit", 1)
    before = [usage(process.pid) for process in pair.processes]
    report.add(Row("connect", name), pair.measure("connect", size - 1) * 1e3)
    pair.measure("visit", size)
    for test in ("memory", "pinned", "fds"):
        report.add(Row(test, name), growth(pair, before, test) / (size - 1))
    time.sleep(SETTLE_SECONDS)
    before = [usage(process.pid) for process in pair.processes]
    time.sleep(idle_seconds)
    for test in ("wake-ups", "idle-cpu"):
        report.add(Row(test, name), growth(pair, before, test) / idle_seconds)


def one_round(report: Report, device: str, arguments: argparse.Namespace) -> None:
    """In new processes: an old one would reuse the memory of the round before."""
    settings = {
        "host": "127.0.0.1",
        "device": device,
        "qp_options": dict(arguments.qp),
        "loop": "uvloop",
    }
    with ExitStack() as stack:
        trips = {}
        for name in dict.fromkeys(row.contender for row in report.rows):
            pair = Pair(stack, "qp", settings)
            if name != "1":
                fill(report, pair, int(name), 2 * arguments.seconds)
            if (row := Row("round-trip", name)) in report.rows:
                measure = partial(pair.measure, row.test)
                trips[row] = partial(measure, calibrate(measure, arguments.seconds))
        time_trips(report, trips)


def time_trips(report: Report, trips: Mapping[Row, Callable[[], float]]) -> None:
    turns = [{row: trip() for row, trip in trips.items()} for _ in range(5)]
    for row in trips:
        report.add(row, statistics.median(turn[row] for turn in turns) * 1e6)


def one_rpc_round(report: Report, env: dict[str, str], arguments: argparse.Namespace) -> None:
    with ExitStack() as stack:
        trips = {}
        for name in dict.fromkeys(row.contender for row in report.rows):
            process, size = stack.enter_context(crowd(dict(arguments.qp), env)), int(name)
            costs = process.run("connect", size)
            report.add(Row("connect", name), costs["seconds"] / size * 1e3)
            report.add(Row("objects", name), costs["objects"] / (1 << 20))
            resident = costs["pinned"] + costs["objects"] / 2
            for test, nbytes in ("pinned", costs["pinned"]), ("memory", resident):
                report.add(Row(test, name), nbytes / (1 << 20))
                report.add(Row(f"{test}-each", name), nbytes / size / (1 << 10))
            if (row := Row("round-trip", name)) in report.rows:
                measure = partial(process.run, "call")
                trips[row] = partial(measure, calibrate(measure, arguments.seconds))
        time_trips(report, trips)


def measure_rpc(device: str, few: str, many: str, arguments: argparse.Namespace) -> Report:
    rows = [
        Row(test, name)
        for test in RPC_TESTS
        for name in (["1", few, many] if test == "round-trip" else [few, many])
        # The soft device's regions are not resident.
        if not (test.startswith(("objects", "memory")) and is_soft(device))
    ]
    targets = [
        *(
            Target(Row(test, many), LINEAR, Row(test, few))
            for test in ("connect", "pinned-each", "memory-each")
        ),
        Target(Row("round-trip", many), 1.1, Row("round-trip", "1")),
    ]
    if many == "10000":
        targets += [Target(Row("pinned", many), 256), Target(Row("memory", many), 600)]
    if arguments.model:
        env, where = (
            model_nic.environment(fault_in=True),
            "The untimed model NIC, as if `ulimit -l` were unlimited",
        )
    else:
        env, where = {**os.environ, "AIORDMA_DEVICE": device}, describe_device(device)
    setting = f"{where}, RPC with both ends on one uvloop; contenders are connection counts"
    report = Report(setting, RPC_TESTS, select(rows, arguments.only), targets)
    for number in range(1, arguments.rounds + 1):
        progress(f"round {number} of {arguments.rounds}")
        one_rpc_round(report, env, arguments)
    return report


def measure_qps(device: str, few: str, many: str, arguments: argparse.Namespace) -> Report:
    rows = [
        Row(test, name)
        for test in TESTS
        for name in (["1", few, many] if test == "round-trip" else [few, many])
        if (test, device) != ("pinned", "soft")  # it pins nothing
    ]
    targets = [
        Target(Row("connect", many), LINEAR, Row("connect", few)),
        Target(Row("memory", many), LINEAR, Row("memory", few)),
        Target(Row("pinned", many), 256),
        *([] if device == "soft" else [Target(Row("fds", many), 0)]),
        Target(Row("round-trip", many), 1.1, Row("round-trip", "1")),
        Target(Row("wake-ups", many), 0),
        Target(Row("idle-cpu", many), 0),
    ]
    setting = f"{describe_device(device)}, two processes, uvloop; contenders are connection counts"
    report = Report(setting, TESTS, select(rows, arguments.only), targets)
    for number in range(1, arguments.rounds + 1):
        progress(f"round {number} of {arguments.rounds}")
        one_round(report, device, arguments)
    return report


def main() -> None:
    parser = make_parser(__doc__, rounds=3, seconds=0.5)
    add = parser.add_argument
    add("--rpc", action="store_true", help="RPC connections to a server with a shared Device")
    add("--model", action="store_true", help="the same, on the model NIC")
    add("--connections", type=int, nargs=2, metavar=("FEW", "MANY"), help="100 1000; model: x 10")
    arguments = parser.parse_args()
    few, many = arguments.connections or ([1000, 10_000] if arguments.model else [100, 1000])
    if not 1 < few < many:
        parser.error("--connections must rise, from 2 at least")
    device = "model0" if arguments.model else os.environ.get("AIORDMA_DEVICE", "hardware")
    if device == "hardware":
        device = aiordma.list_devices()[0].name
    _, most_fds = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_fds, most_fds))
    measure = measure_rpc if arguments.rpc or arguments.model else measure_qps
    measure(device, str(few), str(many), arguments).finish(arguments)


if __name__ == "__main__":
    main()
