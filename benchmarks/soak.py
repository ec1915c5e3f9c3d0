"""Mixed, verified traffic with cancellations and reconnects. Fails on wrong data, a hang or growth.

Both ends run on one loop. An operation is a completed work request on a QP, a message, or a call.
"""

import argparse
import asyncio
import faulthandler
import gc
import importlib
import json
import logging
import os
import random
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from harness.report import describe_device, output_file, print_table, progress
from harness.traffic import Session, SoakError, expect

import aiordma

LAYERS = ["qp", "messages", "rpc"]
HANG_SECONDS = 120
SAMPLES = 20  # at least, and one every SAMPLE_SECONDS
SAMPLE_SECONDS = 30
# What may come and go without being a leak. The allocator keeps some of what is freed.
WARM_SECONDS = 30  # in a shorter run, the allocator is still filling its pools
SLACK = {"rss_kib": 8192, "python_blocks": 3000, "fds": 0, "tasks": 0, "rdma_resources": 0}


class Sample(NamedTuple):
    """Taken between connections, when all that they held should be free."""

    seconds: int
    operations: int
    rss_kib: int
    python_blocks: int
    fds: int
    tasks: int
    rdma_resources: int


def take_sample(seconds: float, operations: int, device: str) -> Sample:
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return Sample(
        seconds=round(seconds),
        operations=operations,
        rss_kib=pages * os.sysconf("SC_PAGE_SIZE") // 1024,
        python_blocks=sys.getallocatedblocks(),
        fds=len(os.listdir("/proc/self/fd")),
        tasks=len(asyncio.all_tasks()),
        rdma_resources=0 if device == "soft" else kernel_resources(device),
    )


def kernel_resources(device: str) -> int:
    [counts] = json.loads(subprocess.check_output(["rdma", "-j", "resource", "show", device]))
    return sum(counts.get(kind, 0) for kind in ("pd", "cq", "qp", "cm_id", "mr", "ctx"))


def check_growth(samples: list[Sample]) -> None:
    """The first quarter warms up. A leak lifts even the lowest of the last above all the second."""
    quarter = len(samples) // 4
    for name, slack in SLACK.items():
        if name in ("rss_kib", "python_blocks") and samples[-1].seconds < WARM_SECONDS:
            progress(f"too short a run to judge {name}")
            continue
        early = max(getattr(sample, name) for sample in samples[quarter : 2 * quarter])
        late = min(getattr(sample, name) for sample in samples[-quarter:])
        expect(late <= early + slack, f"{name} grew from {early:,} to {late:,}")


class Complaints(logging.Handler):
    """What the loop or aiordma could only log, such as an exception in a callback."""

    def __init__(self) -> None:
        super().__init__(logging.ERROR)
        self.first: str | None = None

    def emit(self, record: logging.LogRecord) -> None:
        self.first = self.first or self.format(record)


class Soak:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        self.device = ""
        self.done: Counter[str] = Counter()
        self.events: Counter[str] = Counter()
        self.samples: list[Sample] = []

    async def run(self) -> None:
        logging.root.addHandler(complaints := Complaints())
        async with aiordma.open_device(self.arguments.device) as device:
            self.device = device.name
        start, epoch, sampled_share, sampled_seconds = time.monotonic(), 0, 0.0, 0.0
        while sampled_share < 1 or len(self.samples) < 4:
            await self._epoch(epoch := epoch + 1)
            expect(not complaints.first, f"an error was logged: {complaints.first}")
            seconds, operations = time.monotonic() - start, self.done.total()
            goal = self.arguments.operations
            share = operations / goal if goal else seconds / self.arguments.seconds
            if (
                share >= min(sampled_share + 1 / SAMPLES, 1)
                or seconds >= sampled_seconds + SAMPLE_SECONDS
            ):
                sampled_share, sampled_seconds = share, seconds
                self.samples.append(sample := take_sample(seconds, operations, self.device))
                progress(f"{min(share, 1):4.0%} {sample}")
        check_growth(self.samples)

    async def _epoch(self, number: int) -> None:
        """A session of each layer, side by side."""
        faulthandler.dump_traceback_later(2 * HANG_SECONDS, exit=True)  # if the loop itself sticks
        tasks = []
        for layer in self.arguments.only:
            seed = f"{self.arguments.seed} {number} {layer}"
            session = Session(self.device, seed, self.done, self.events)
            tasks.append(asyncio.create_task(getattr(session, layer)(), name=layer))
        ended, stuck = await asyncio.wait(
            tasks, timeout=HANG_SECONDS, return_when=asyncio.FIRST_EXCEPTION
        )
        for task in ended:
            task.result()
        if stuck:
            for each in asyncio.all_tasks():
                each.print_stack(file=sys.stderr)
            raise SoakError(f"a session of {stuck.pop().get_name()} hangs")

    def report(self) -> None:
        arguments, total = self.arguments, self.done.total()
        print(f"{describe_device(self.device)}, {arguments.loop}, seed {arguments.seed}.\n")
        print_table(Sample._fields, [[f"{n:,}" for n in sample] for sample in self.samples])
        print()
        mix = [(kind, f"{n:,}", f"{n / total:.1%}") for kind, n in self.done.most_common()]
        print_table(("operations", "count", "share"), [*mix, ("all", f"{total:,}", "")])
        print("\nBesides:", ", ".join(f"{n:,} {kind}" for kind, n in sorted(self.events.items())))
        if arguments.json:
            samples = [sample._asdict() for sample in self.samples]
            saved = {"device": self.device, "seed": arguments.seed, "samples": samples}
            counts = {"operations": self.done, "events": self.events}
            arguments.json.write_text(json.dumps(saved | counts, indent=1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--seconds", type=float, default=60, help="how long to run (60)")
    length.add_argument("--operations", type=int, help="or how many to do")
    add = parser.add_argument
    add(
        "--seed", type=int, default=random.getrandbits(32), help="fixes the choices, not the timing"
    )
    add("--device", help="by default AIORDMA_DEVICE")
    add("--loop", choices=["asyncio", "uvloop"], default="uvloop")
    add("--only", type=lambda text: text.split(","), default=LAYERS, help=",".join(LAYERS))
    add("--json", type=output_file, metavar="PATH", help="save the samples here")
    arguments = parser.parse_args()
    if not set(arguments.only) <= set(LAYERS) or arguments.seconds <= 0:
        parser.error(f"--only takes {', '.join(LAYERS)}, and --seconds a positive number")
    progress(f"seed {arguments.seed}")
    soak = Soak(arguments)
    try:
        importlib.import_module(arguments.loop).run(soak.run())
    finally:
        if soak.device:
            soak.report()
    print("\nPassed: no wrong data, no hang and no growth.")


if __name__ == "__main__":
    main()
