"""An RPC server and a crowd of its clients on one loop, in a process of their own.

The model NIC joins only ends that are in one process. It reads `STEP COUNT`, and prints JSON.
"""

import asyncio
import gc
import json
import os
import re
import resource
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from time import perf_counter
from typing import Any

import uvloop

import aiordma
from aiordma import rpc
from aiordma._core import domain_of

from .contenders import SMALL, check
from .processes import spawn

CONNECTING_AT_ONCE = 16


def _resident() -> int:
    gc.collect()
    return int(re.findall(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10


def _pinned(device: aiordma.Device) -> int:
    """Its registered memory. The NIC's own queues are not regions, and are not counted."""
    pins = domain_of(device).pins.live.values()
    return sum(span[1] for pin in pins for span in pin.keep[0])  # type: ignore[index]


class _Crowd:
    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._clients: list[rpc.Client] = []

    async def start(self) -> None:
        server = rpc.Server()

        @server.method
        async def echo(data: bytes) -> bytes:
            return data

        self._ours, self._theirs = await aiordma.open_device(), await aiordma.open_device()
        self._listener = await server.listen(
            "localhost", 0, device=self._ours, max_connections=1 << 20, **self._options
        )

    async def connect(self, count: int) -> dict[str, float]:
        """Make that many connections, and one call on each."""

        async def add(share: int) -> None:
            for _ in range(share):
                client = await rpc.connect(
                    "localhost",
                    self._listener.port,
                    device=self._theirs,
                    connect_timeout=None,
                    **self._options,
                )
                self._clients.append(client)
                check(await client.call("echo", SMALL))

        before, start = _resident(), perf_counter()
        tasks = range(CONNECTING_AT_ONCE)
        await asyncio.gather(*(add(len(range(task, count, len(tasks)))) for task in tasks))
        seconds = perf_counter() - start
        return {
            "seconds": seconds,
            "pinned": _pinned(self._ours),
            "objects": _resident() - before - _pinned(self._ours) - _pinned(self._theirs),
        }

    async def call(self, count: int) -> float:
        """The seconds of a round trip on the newest connection."""
        client, start = self._clients[-1], perf_counter()
        for _ in range(count):
            echo = await client.call("echo", SMALL)
        seconds = perf_counter() - start
        check(echo)
        return seconds / count


async def _serve(options: dict[str, Any]) -> None:
    crowd, orders = _Crowd(options), asyncio.StreamReader()
    await crowd.start()
    await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(orders), sys.stdin
    )
    async for line in orders:
        step, count = line.decode().split()
        print(json.dumps(await getattr(crowd, step)(int(count))), flush=True)


class Crowd:
    """The process, from outside."""

    def __init__(self, process: "subprocess.Popen[str]") -> None:
        self._process = process

    def run(self, step: str, count: int) -> Any:
        assert self._process.stdout is not None
        print(step, count, file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline() or sys.exit(f"{step} failed"))


@contextmanager
def crowd(options: dict[str, Any], env: dict[str, str]) -> Iterator[Crowd]:
    path = os.pathsep.join([*sys.path, env.get("PYTHONPATH", "")]).strip(":")
    command = [sys.executable, "-P", "-m", "harness.crowd", json.dumps(options)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with spawn(command, env=env | {"PYTHONPATH": path}, **pipes) as process:
        yield Crowd(process)


if __name__ == "__main__":
    if "MODEL_NIC_FAULT_IN" in os.environ:
        # The model pins nothing, but aiordma would still size its buffers by this host's limit.
        resource.getrlimit = lambda _: (resource.RLIM_INFINITY, resource.RLIM_INFINITY)  # type: ignore[assignment]
    uvloop.run(_serve(json.loads(sys.argv[1])))
