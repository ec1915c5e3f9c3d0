"""What several test files share."""

import functools
import os
import socket
import subprocess
import sys
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import anyio
import anyio.lowlevel
import pytest
from soft_objects import soft_objects

import aiordma
from aiordma import Access, RemoteRegion
from aiordma._core.inventory import describe_nic
from aiordma._drivers import is_soft, select_driver
from aiordma._runtime import finish_destroying

ROOT = Path(__file__).parent.parent
PEER = ROOT / "tests/conformance/peer.py"
ALL_ACCESS = Access.REMOTE_READ | Access.REMOTE_WRITE | Access.REMOTE_ATOMIC
# -P keeps the working directory, where an unbuilt checkout may be, off the child's path.
PYTHON = [sys.executable, "-P"]


def on_soft():
    return is_soft(os.environ["AIORDMA_DEVICE"])


@functools.cache
def capabilities():
    """Those of the device under test, for code that has no `Device` at hand."""
    driver, nic = select_driver(None)
    return describe_nic(driver, nic or driver.nic_names()[0]).capabilities


def has_ipv6():
    with suppress(OSError), socket.create_server(("::1", 0), family=socket.AF_INET6):
        return True
    return False


def imm_if_any(number):
    """For a send's `imm=`, where a test does not depend on it."""
    return number if capabilities().send_immediates else None


async def landed(qp, region):
    """On iWARP a write can complete before its data is there, but a later read cannot."""
    if capabilities().transport == "iwarp":
        await qp.read(bytearray(1), region.remote[:1])


async def refusal_of(qp, operation, match):
    """The error for an operation that the peer's NIC refuses.

    On iWARP a send or a write can complete first, and the end of the connection tells of it.
    """
    with pytest.raises(aiordma.RdmaError, match=match) as caught:  # noqa: PT012
        await operation
        assert capabilities().transport == "iwarp"
        await qp.recv()
    if capabilities().transport != "iwarp":
        assert isinstance(caught.value, aiordma.CompletionError)
    return caught.value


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
    """The QPs, CQs, regions and rdma_cm ids that the kernel counts, or the soft device has."""
    if on_soft():
        return soft_objects()
    words = subprocess.check_output(["rdma", "resource"], text=True).split()
    return {kind: int(words[words.index(kind) + 1]) for kind in ("qp", "cq", "mr", "cm_id")}


def footprint():
    """Equal before and after, if nothing leaked. Take it once a first connection has been made:
    librdmacm then keeps a context for the life of the process."""
    finish_destroying(hanging=True)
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


async def use_every_operation(qp, rounds=1):
    """Exchange verified data with conformance/peer.py."""
    if qp.device.capabilities.transport == "iwarp":
        await qp.send(b"")
    remote = RemoteRegion.from_bytes(await qp.recv())
    async with qp.device.alloc(len(remote)) as local:
        for number in range(rounds):
            data = os.urandom(100_000)
            local.view[: len(data)] = data
            await qp.send([b"gather", local[:2000]], imm=imm_if_any(number))
            echo = await qp.recv_message()
            assert (echo.data, echo.imm) == (b"gather" + data[:2000], imm_if_any(number))

            await qp.post_send(b"posted")
            assert await qp.recv() == b"posted"

            await qp.write(local[: len(data)], remote[: len(data)])
            if qp.device.capabilities.write_immediates:
                await qp.write(data[:50][::-1], remote[:50], imm=7)
                assert await qp.recv() == data[:50][::-1]
            back = bytearray(len(data) - 50)
            await qp.read(back, remote[50 : len(data)])
            assert back == data[50:]

            pairs = [
                (local[i : i + 100], remote[9 * i : 9 * i + 100]) for i in range(0, 20_000, 100)
            ]
            await qp.write_many(pairs)
            local.view[:20_000] = bytes(20_000)
            await qp.read_many(pairs)
            assert local.view[:20_000] == data[:20_000]

            if qp.device.capabilities.atomics:
                assert await qp.fetch_add(remote[-8:], 5) == number
                assert await qp.compare_swap(remote[-8:], number + 5, number + 1) == number + 5
