"""A peer on the other host is killed, stopped, or loses power."""

import subprocess

import anyio
import pytest
from helpers import PYTHON, child, footprint, read_line

import aiordma
from aiordma.testing import connected_pair

pytestmark = [pytest.mark.anyio, pytest.mark.two_hosts, pytest.mark.one_loop]

SERVER = """if True:
    import asyncio, os, aiordma

    server = aiordma.rpc.Server()

    @server.method
    async def pid() -> int:
        return os.getpid()

    @server.method
    async def never() -> None:
        await asyncio.Event().wait()

    async def main():
        async with server.listen("0.0.0.0", 0) as calls, aiordma.messages.listen("0.0.0.0", 0) as l:
            print(calls.port, l.port, flush=True)
            async with l.accept():
                await asyncio.Event().wait()

    asyncio.run(main())
"""


@pytest.mark.parametrize(
    "fate",
    [
        "kill -KILL {}",
        "kill -STOP {}",
        pytest.param("echo o > /proc/sysrq-trigger", marks=pytest.mark.last),
    ],
)
async def test_messages_and_rpc_notice(rdma_device, fate):
    async def expect_loss(call, *args):
        with pytest.raises(aiordma.ConnectionLostError):
            await call(*args)

    async with connected_pair():
        pass
    await anyio.run_process(["true"])  # the loop opens some fds for its first child
    before = footprint()
    async with child("lab-peer", *PYTHON, "-c", SERVER) as server:
        rpc_port, port = map(int, (await read_line(server)).split())
        async with (
            aiordma.rpc.connect("lab2", rpc_port, keepalive=3) as client,
            aiordma.messages.connect("lab2", port, keepalive=3) as connection,
            anyio.create_task_group() as tasks,
        ):
            tasks.start_soon(expect_loss, client.call, "never")
            tasks.start_soon(expect_loss, connection.recv)
            tasks.start_soon(expect_loss, connection.send, bytearray(1 << 20))
            command = ["lab-peer", "sh", "-c", fate.format(await client.call("pid"))]
            await anyio.run_process(command, check=False, stdin=subprocess.DEVNULL)
    assert footprint() == before
