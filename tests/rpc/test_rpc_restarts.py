"""Servers in other processes that are restarted and killed under load."""

import itertools
import os
import socket
from contextlib import AsyncExitStack
from pathlib import Path

import anyio
import pytest
from helpers import PYTHON, child, read_line

from aiordma import ConnectionLostError, Reason, rpc

pytestmark = [pytest.mark.anyio, pytest.mark.one_loop, pytest.mark.usefixtures("rdma_device")]

SERVER = Path(__file__).with_name("counting_server.py")
TASKS = 12  # more than the server's `max_calls`, so that some wait in the client


class Load:
    """Tasks that make numbered calls, of which some are too large to be copied."""

    def __init__(self, client):
        self.client = client
        self.numbers = itertools.count()
        self.done, self.failed = [], {}
        self.is_stopping = False
        self._progress = anyio.Event()

    async def call(self, dies=False):
        number = next(self.numbers)
        ballast = bytes(60_000 if number % 7 == 0 else 10)
        timeout = None if number % 2 else 250
        try:
            assert await self.client.call("run", number, ballast, dies, timeout=timeout) == number
        except ConnectionLostError as error:
            self.failed[number] = error
        else:
            self.done.append(number)
            self._progress.set()

    async def keep_calling(self):
        while not self.is_stopping:
            await self.call()

    async def wait_for_calls(self):
        enough = len(self.done) + 3 * TASKS
        while len(self.done) < enough:
            self._progress = anyio.Event()
            await self._progress.wait()


async def note_calls(server, ran):
    ran += map(int, b"".join([chunk async for chunk in server.stdout]).split())


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.mark.parametrize(
    ("prefix", "host"),
    [
        pytest.param([], "127.0.0.1", id="one host"),
        pytest.param(
            ["lab-peer"],
            os.environ.get("AIORDMA_LAB_PEER_ADDRESS"),
            id="two hosts",
            marks=pytest.mark.two_hosts,
        ),
    ],
)
async def test_a_restart_fails_no_call_and_a_kill_only_those_in_doubt(prefix, host):
    async def start(server):
        assert await read_line(server) == "ready"
        await server.stdin.send(b"\n")
        assert int(await read_line(server)) == port
        readers.start_soon(note_calls, server, ran)

    port, ran = free_port(), []
    async with AsyncExitStack() as stack:
        stopped, killed, last = [
            await stack.enter_async_context(child(*prefix, *PYTHON, SERVER, host, port))
            for _ in range(3)
        ]
        readers = await stack.enter_async_context(anyio.create_task_group())
        await start(stopped)
        async with (
            rpc.connect(host, port, reconnect=True, connect_timeout=60, copy_limit="48k") as client,
            anyio.create_task_group() as tasks,
        ):
            load = Load(client)
            for _ in range(TASKS):
                tasks.start_soon(load.keep_calling)
            await load.wait_for_calls()

            await stopped.stdin.send(b"\n")
            assert await stopped.wait() == 0
            await start(killed)
            await load.wait_for_calls()
            assert not load.failed

            await load.call(dies=True)
            await killed.wait()
            await start(last)
            await load.wait_for_calls()
            load.is_stopping = True
        await last.stdin.send(b"\n")

    assert len(ran) == len(set(ran)), "a call ran twice"
    assert set(load.done) <= set(ran) <= {*load.done, *load.failed}
    assert 1 <= len(load.failed) <= 8
    for error in load.failed.values():
        assert (error.reason, error.safe_to_retry) == (Reason.PEER_LOST, False)
