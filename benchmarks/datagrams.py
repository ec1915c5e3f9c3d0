"""A datagram round trip beside ibv_ud_pingpong, on Soft-RoCE. Run it under `aiordma lab`."""

import os
import shutil
import sys
from contextlib import ExitStack
from functools import partial

from harness.processes import Pair
from harness.programs import pingpong
from harness.report import Report, Row, Target, Test, describe_device, make_parser, progress, select
from harness.rounds import Measure, interleave

import aiordma

DEVICE = "rxe0"
TEST = "round-trip"
# Like for like: both poll, or both sleep on events.
OURS = {"datagrams": {}, "datagrams-sleeping": {"busy_poll": 0}}
THEIRS = {"ibv_ud_pingpong": False, "ibv_ud_pingpong-e": True}
TARGETS = [
    Target(Row(TEST, ours), 1.3, Row(TEST, theirs))
    for ours, theirs in zip(OURS, THEIRS, strict=True)
]


def main() -> None:
    arguments = make_parser(__doc__, rounds=7, seconds=0.6).parse_args()
    if not (host := os.environ.get("AIORDMA_LAB_ADDRESS")):
        sys.exit("This needs the lab: aiordma lab -- python benchmarks/datagrams.py")
    [device] = [device for device in aiordma.list_devices() if device.name == DEVICE]
    [gid_index] = [gid.index for gid in device.gids[1] if str(gid.ip) == host]
    settings = {"host": host, "device": DEVICE, "gid_index": gid_index, "loop": "uvloop"}
    rows = select([Row(TEST, name) for name in (*OURS, *THEIRS)], arguments.only)
    setting = f"{describe_device(DEVICE)} in a virtual machine, two processes, uvloop"
    report = Report(setting, {TEST: Test("64 B round trip")}, rows, TARGETS)

    with ExitStack() as stack:
        measures: dict[Row, Measure] = {}
        for row in rows:
            if row.contender in OURS:
                progress(f"starting {row.contender}")
                options = dict(arguments.qp) | OURS[row.contender]
                pair = Pair(stack, "datagrams", settings | {"qp_options": options})
                measures[row] = partial(pair.measure, TEST)
            elif shutil.which("ibv_ud_pingpong"):
                sleeps = THEIRS[row.contender]
                measures[row] = partial(pingpong, sleeps, DEVICE, gid_index, kind="ud")
            else:
                report.notes[row] = "not run: needs ibv_ud_pingpong"
        interleave(report, measures, arguments)
    report.finish(arguments)


if __name__ == "__main__":
    main()
