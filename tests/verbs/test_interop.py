"""The examples against rdma-core's own programs."""

import os
import subprocess
from pathlib import Path

import anyio
import pytest
from helpers import PYTHON, ROOT, child, read_line, until

import aiordma

pytestmark = [pytest.mark.anyio, pytest.mark.verbs, pytest.mark.one_loop]
RPING = ROOT / "examples/rping.py"
PINGPONGS = [
    pytest.param("rc", 409600, marks=pytest.mark.needs("connects_by_hand")),
    pytest.param("ud", 102400, marks=pytest.mark.needs("datagrams")),
]


@pytest.fixture
def gid():
    return next(gid for gid in aiordma.list_devices()[0].gids[1] if gid.ip.version == 4)


@pytest.fixture
def host():
    return next(ip for ip in aiordma.list_devices()[0].addresses[1] if ip.version == 4)


async def output_of(*command):
    return (await anyio.run_process([str(word) for word in command], stderr=None)).stdout.decode()


async def test_rping_as_our_client(host):
    async with child(*PYTHON, RPING, "server", host, 0) as server:
        port = (await read_line(server)).split()[-1]
        output = await output_of("rping", "-c", "-V", "-v", "-C", 10, "-a", host, "-p", port)
        assert output.count("ping data: rdma-ping-") == 10
        assert await read_line(server) == "answered 10 pings"


async def test_rping_as_our_server(host):
    async with child("rping", "-s", "-V", "-v", "-a", host, "-p", 7174) as server:
        await until(lambda: b"LISTEN" in subprocess.check_output(["rdma", "res", "show", "cm_id"]))
        assert await output_of(*PYTHON, RPING, "client", host, 7174) == "verified 10 pings\n"
        assert (await read_line(server)).startswith("server ping data: ping 0 from aiordma")


@pytest.mark.parametrize(("kind", "nbytes"), PINGPONGS)
async def test_pingpong_as_our_client(gid, kind, nbytes):
    ours, theirs = ROOT / f"examples/{kind}_pingpong.py", f"ibv_{kind}_pingpong"
    async with child(*PYTHON, ours, "server", "127.0.0.1", 0) as server:
        port = (await read_line(server)).split()[-1]
        options = "-e", "-g", gid.index, "-n", 100, "-p", port
        assert "100 iters in" in await output_of(theirs, *options, "127.0.0.1")
        assert await read_line(server) == f"received {nbytes} bytes in 100 rounds"


@pytest.mark.parametrize(("kind", "nbytes"), PINGPONGS)
async def test_pingpong_as_our_server(gid, kind, nbytes):
    ours, theirs = ROOT / f"examples/{kind}_pingpong.py", f"ibv_{kind}_pingpong"
    port = 18515
    async with child(theirs, "-e", "-g", gid.index, "-n", 100, "-p", port) as server:
        await until(lambda: f":{port:04X} 00000000:0000 0A" in Path("/proc/net/tcp").read_text())
        output = await output_of(*PYTHON, ours, "client", "127.0.0.1", port)
        assert output == f"received {nbytes} bytes in 100 rounds\n"
        assert await server.wait() == os.EX_OK
