"""aiordma beside C and its Python peers, on Soft-RoCE. Run it under `aiordma lab`."""

import argparse
import importlib.util
import os
import shutil
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from harness.contenders import BULK, HUGE, SMALL
from harness.processes import Pair
from harness.programs import perftest, pingpong
from harness.report import Report, Row, Target, Test, describe_device, make_parser, progress, select
from harness.rounds import ContenderError, Measure, interleave

import aiordma

DEVICE = "rxe0"
TESTS = {
    "round-trip": Test("64 B round trip"),
    "small-write": Test("64 B write, 64 in flight"),
    "bulk-write": Test("1 MiB write"),
    "bulk-read": Test("1 MiB read"),
    "huge-message": Test("16 MiB message"),
    "calls": Test("64 B call, 64 in flight"),
}
ENTRANTS = {
    "round-trip": "qp messages rpc ibv_rc_pingpong ucxx qp-sleeping ibv_rc_pingpong-e pyverbs "
    "tcp grpc",
    "small-write": "qp perftest perftest-chained pyverbs",
    "bulk-write": "qp perftest",
    "bulk-read": "qp perftest",
    "huge-message": "messages perftest ucxx tcp",
    "calls": "rpc grpc",
}
PROGRAMS: dict[Row, Callable[[str, int, int], float]] = {
    Row("round-trip", "ibv_rc_pingpong"): partial(pingpong, False),
    Row("round-trip", "ibv_rc_pingpong-e"): partial(pingpong, True),
    Row("small-write", "perftest"): partial(perftest, "ib_write_bw", len(SMALL), 1),
    Row("small-write", "perftest-chained"): partial(perftest, "ib_write_bw", len(SMALL), 32),
    Row("bulk-write", "perftest"): partial(perftest, "ib_write_bw", BULK, 1),
    Row("bulk-read", "perftest"): partial(perftest, "ib_read_bw", BULK, 1),
    Row("huge-message", "perftest"): partial(perftest, "ib_write_bw", HUGE, 1),
}
TARGETS = [
    Target(Row(test, ours), limit, Row(test, theirs))
    for test, ours, limit, theirs in [
        ("round-trip", "qp", 1.3, "ibv_rc_pingpong"),
        ("round-trip", "qp", 0.5, "ucxx"),
        ("round-trip", "qp-sleeping", 1.3, "ibv_rc_pingpong-e"),
        ("round-trip", "qp", 0.4, "pyverbs"),
        ("small-write", "qp", 1.0, "perftest"),
        ("small-write", "qp", 0.25, "pyverbs"),
        ("bulk-write", "qp", 1.05, "perftest"),
        ("bulk-read", "qp", 1.05, "perftest"),
        ("round-trip", "messages", 1.25, "qp"),
        ("huge-message", "messages", 1.15, "perftest"),
        ("round-trip", "rpc", 1.75, "qp"),
        ("calls", "rpc", 0.2, "grpc"),
    ]
]


def lacks(contender: str, arguments: argparse.Namespace) -> str | None:
    """What must be installed before it can run."""
    if contender == "ucxx":
        return None if arguments.ucxx else "--ucxx"
    if contender in ("grpc", "pyverbs"):
        return None if importlib.util.find_spec(contender) else contender
    if contender.startswith(("perftest", "ibv_")):
        program = "ib_write_bw" if contender.startswith("perftest") else "ibv_rc_pingpong"
        return None if shutil.which(program) else program
    return None


def ucxx_environment(root: Path, gid_index: int) -> dict[str, str]:
    """Polling is its fastest mode. The wheel's own UCX has no verbs, so it gets another."""
    return {
        "PYTHONPATH": str(root.resolve() / "python"),
        "LD_LIBRARY_PATH": str(root.resolve() / "ucx/lib"),
        "RAPIDS_LIBUCX_PREFER_SYSTEM_LIBRARY": "true",
        "UCXPY_PROGRESS_MODE": "polling",
        "UCX_WARN_UNUSED_ENV_VARS": "n",
        "UCX_TLS": "rc_verbs,ud_verbs",
        "UCX_NET_DEVICES": f"{DEVICE}:1,{os.environ['AIORDMA_LAB_INTERFACE']}",
        "UCX_IB_GID_INDEX": str(gid_index),
    }


def main() -> None:
    parser = make_parser(__doc__, rounds=5, seconds=0.6)
    parser.add_argument("--ucxx", type=Path, metavar="DIR", help="holds python/ and ucx/")
    arguments = parser.parse_args()
    if arguments.ucxx and not (arguments.ucxx / "python/ucxx").is_dir():
        parser.error(f"{arguments.ucxx} has no python/ucxx. See benchmarks/README.md.")
    if not (host := os.environ.get("AIORDMA_LAB_ADDRESS")):
        sys.exit("This needs the lab: aiordma lab -- python benchmarks/roce.py")
    [device] = [device for device in aiordma.list_devices() if device.name == DEVICE]
    [gid_index] = [gid.index for gid in device.gids[1] if str(gid.ip) == host]
    settings = {
        "host": host,
        "device": DEVICE,
        "gid_index": gid_index,
        "qp_options": dict(arguments.qp),
        "loop": "uvloop",
    }
    rows = [Row(test, name) for test, names in ENTRANTS.items() for name in names.split()]
    setting = f"{describe_device(DEVICE)} in a virtual machine, two processes, uvloop"
    report = Report(setting, TESTS, select(rows, arguments.only), TARGETS)

    with ExitStack() as stack:
        measures: dict[Row, Measure] = {}
        for name in dict.fromkeys(row.contender for row in report.rows):
            entries = [row for row in report.rows if row.contender == name]
            if missing := lacks(name, arguments):
                report.notes |= dict.fromkeys(entries, f"not run: needs {missing}")
            elif entries[0] in PROGRAMS:
                measures |= {row: partial(PROGRAMS[row], DEVICE, gid_index) for row in entries}
            else:
                progress(f"starting {name}")
                env = ucxx_environment(arguments.ucxx, gid_index) if name == "ucxx" else None
                module, own = name, settings
                if name == "qp-sleeping":
                    module, own = "qp", settings | {"qp_options": {"busy_poll": 0}}
                try:
                    pair = Pair(stack, module, own, env=env, spins=name == "ucxx")
                except ContenderError:
                    report.notes |= dict.fromkeys(entries, "failed to start")
                else:
                    measures |= {row: partial(pair.measure, row.test) for row in entries}
        interleave(report, measures, arguments)
    report.finish(arguments)


if __name__ == "__main__":
    main()
