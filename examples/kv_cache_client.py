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
        await client.call("put", key, buffer.remote, [6, 0, 3])
        await client.call("get", key, buffer.remote, [1, 7, 4])
        print(f"3 pages came back, equal: {contents([1, 7, 4]) == contents([6, 0, 3])}")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
