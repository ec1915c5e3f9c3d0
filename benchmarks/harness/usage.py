"""What a process holds, sampled during the soak, and whether that grows."""

import asyncio
import gc
import json
import os
import subprocess
import sys
import threading
from pathlib import Path
from typing import NamedTuple

from aiordma._core import Pin
from aiordma._drivers import is_soft

from .report import progress
from .traffic import expect

WARM_SECONDS = 30  # in a shorter run, the allocator and the Devices are still filling their pools
# What may come and go without being a leak. The allocator keeps some of what is freed, and worker
# threads start on demand and stay.
SLACK = {
    "rss_kib": 8192,
    "python_blocks": 3000,
    "pins": 0,
    "fds": 0,
    "threads": 4,
    "tasks": 0,
    "rdma_resources": 0,
}


class Sample(NamedTuple):
    """Taken between sessions, when all that they held should be free."""

    seconds: int
    operations: int
    rss_kib: int
    python_blocks: int
    pins: int
    fds: int
    threads: int
    tasks: int
    rdma_resources: int


def take_sample(seconds: int, operations: int, device: str) -> Sample:
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return Sample(
        seconds=seconds,
        operations=operations,
        rss_kib=pages * os.sysconf("SC_PAGE_SIZE") // 1024,
        python_blocks=sys.getallocatedblocks(),
        pins=sum(type(thing) is Pin for thing in gc.get_objects()),
        fds=len(os.listdir("/proc/self/fd")),
        threads=threading.active_count(),
        tasks=len(asyncio.all_tasks()),
        rdma_resources=0 if is_soft(device) else _kernel_resources(),
    )


def _kernel_resources() -> int:
    devices = json.loads(subprocess.check_output(["rdma", "-j", "resource", "show"]))
    kinds = "pd", "cq", "qp", "cm_id", "mr", "ctx"
    return sum(counts.get(kind, 0) for counts in devices for kind in kinds)


def check_growth(samples: list[Sample]) -> None:
    """The first quarter warms up. A leak lifts even the lowest of the last above all the second."""
    if samples[-1].seconds < WARM_SECONDS:
        progress("too short a run to judge growth")
        return
    quarter = len(samples) // 4
    for name, slack in SLACK.items():
        early = max(getattr(sample, name) for sample in samples[quarter : 2 * quarter])
        late = min(getattr(sample, name) for sample in samples[-quarter:])
        expect(late <= early + slack, f"{name} grew from {early:,} to {late:,}")
