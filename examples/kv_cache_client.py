"""Put scattered pages in the cache and get them back: `python kv_cache_client.py [HOST [PORT]]`."""

import asyncio
import os
import sys

from aiordma import Access, rpc

PAGE = 16 << 10


async def main(host: str = "localhost", port: str = "7471") -> None:
    async with (
        rpc.connect(host, int(port)) as client,
        client.device.alloc(8 * PAGE, access=Access.REMOTE_READ | Access.REMOTE_WRITE) as buffer,
    ):

        def contents(pages: list[int]) -> bytes:
            return b"".join(buffer.view[page * PAGE :][:PAGE] for page in pages)

        buffer.view[:] = os.urandom(len(buffer))
        key = f"prompt-{os.getpid()}"
        # However a lease's block ends, even by a timeout, the server is then off the buffer.
        async with client.lend(buffer) as lease:
            await client.call("put", key, lease.remote, [6, 0, 3], timeout=60)
        async with client.lend(buffer) as lease:
            await client.call("get", key, lease.remote, [1, 7, 4], timeout=60)
        print(f"3 pages came back, equal: {contents([1, 7, 4]) == contents([6, 0, 3])}")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
