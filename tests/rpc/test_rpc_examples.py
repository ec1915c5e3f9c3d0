"""The KV cache."""

import os

import anyio
import pytest
from helpers import ALL_ACCESS, PYTHON, ROOT, child, read_line

from aiordma import PeerClosedError, rpc

pytestmark = [pytest.mark.anyio, pytest.mark.one_loop, pytest.mark.usefixtures("rdma_device")]

PAGE = 16 << 10
CRASHING_CLIENT = """
import asyncio, os, sys
from aiordma import Access, rpc

async def main():
    client = await rpc.connect("localhost", int(sys.argv[1]))
    buffer = await client.device.alloc(1 << 16, access=Access.REMOTE_READ)
    buffer.view[:5] = b"hello"
    await client.call("put", "private", buffer.remote, [1, 2, 3])
    await client.call("put", "public", buffer.remote, [0])
    await client.call("publish", "public")
    os._exit(0)

asyncio.run(main())
"""


def example(name, *arguments):
    return [*PYTHON, "-Werror", str(ROOT / "examples" / name), *map(str, arguments)]


async def output_of(command):
    return (await anyio.run_process(command, stderr=None)).stdout.decode()


@pytest.mark.one_guest
async def test_kv_cache():
    async def put_and_get(name):
        async with rpc.connect("localhost", port) as client:
            buffer = await client.device.alloc(4 * PAGE, access=ALL_ACCESS)
            buffer.view[: 2 * PAGE] = data = os.urandom(2 * PAGE)
            await client.call("put", name, buffer.remote, [1, 0])
            await client.call("get", name, buffer.remote, [3, 2])
            assert buffer.view[2 * PAGE :] == data

    async with child(*example("kv_cache_server.py", "localhost", 0)) as server:
        port = int((await read_line(server)).split()[-1])
        async with anyio.create_task_group() as tasks:
            for name in "abcdef":
                tasks.start_soon(put_and_get, name)
            output = await output_of(example("kv_cache_client.py", "localhost", port))
        assert output.endswith("equal: True\n")
        await output_of([*PYTHON, "-c", CRASHING_CLIENT, str(port)])
        for _ in range(8):
            assert await read_line(server) == "a client left, and 1 of its entries with it"

        async with rpc.connect("localhost", port) as client:
            buffer = await client.device.alloc(PAGE, access=ALL_ACCESS)
            await client.call("get", "public", buffer.remote, [0])
            assert buffer.view[:5] == b"hello"
            for args, type_name in [
                (("get", "private", buffer.remote, [0, 0, 0]), "KeyError"),
                (("put", "public", buffer.remote, [0]), "KeyError"),
                (("put", "outside", buffer.remote, [1]), "ValueError"),
                (("put", "huge", buffer.remote, [0] * 128), "MemoryError"),
            ]:
                with pytest.raises(rpc.RemoteError, match=type_name):
                    await client.call(*args)
            assert await client.call("free_pages") == 127
            server.terminate()
            assert await read_line(server) == "stopped"
            assert await server.wait() == 0
            closed = anyio.Event()
            client.on_close(closed.set)
            await closed.wait()
            with pytest.raises(PeerClosedError):
                await client.call("free_pages")
