"""What several test files share."""

import os
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
import anyio.lowlevel

from aiordma import Access

ROOT = Path(__file__).parent.parent
ALL_ACCESS = Access.REMOTE_READ | Access.REMOTE_WRITE | Access.REMOTE_ATOMIC
# -P keeps the working directory, where an unbuilt checkout may be, off the child's path.
PYTHON = [sys.executable, "-P"]


def on_soft():
    return os.environ["AIORDMA_DEVICE"] == "soft"


async def turns(count):
    for _ in range(count):
        await anyio.lowlevel.checkpoint()


async def until(condition):
    """Let the loop turn until something that has no event of its own has happened."""
    while not condition():
        await anyio.lowlevel.checkpoint()


def open_fds():
    """What this process has open, by kind."""
    targets = []
    for fd in os.listdir("/proc/self/fd"):
        if os.path.lexists(path := f"/proc/self/fd/{fd}"):
            targets.append(os.readlink(path).split(":[")[0])
    return sorted(targets)


def rdma_resources():
    """The QPs, CQs, regions and rdma_cm ids that the kernel counts."""
    if on_soft():
        return None
    words = subprocess.check_output(["rdma", "resource"], text=True).split()
    return {kind: int(words[words.index(kind) + 1]) for kind in ("qp", "cq", "mr", "cm_id")}


def footprint():
    """Equal before and after, if nothing leaked. Take it once a first connection has been made:
    librdmacm then keeps a context for the life of the process."""
    return open_fds(), rdma_resources()


@asynccontextmanager
async def child(*command):
    """A process with pipes for its input and output, killed if it outlives the block."""
    async with await anyio.open_process([str(word) for word in command], stderr=None) as process:
        try:
            yield process
        finally:
            if process.returncode is None:
                process.kill()


async def read_line(process):
    line = b""
    while not line.endswith(b"\n"):
        line += await process.stdout.receive(1)
    return line.decode().strip()
