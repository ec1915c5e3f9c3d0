"""Spread keys over one or more stores: `python store_client.py HOST PORT [PORT...]`."""

import asyncio
import sys
import zlib
from contextlib import AsyncExitStack

from store import Store

from aiordma import rpc


async def main(host: str, *ports: str) -> None:
    async with AsyncExitStack() as stack:
        stores = []
        for port in ports:
            client = await stack.enter_async_context(rpc.connect(host, port, reconnect=True))
            stores.append(client.stub(Store, timeout=60))

        def store_of(key: str) -> Store:
            return stores[zlib.crc32(key.encode()) % len(stores)]

        for key in "ada", "alan", "barbara", "grace":
            await store_of(key).put(key, key.upper().encode())
        print(await store_of("ada").get("ada"))
        for store in stores:
            print([key async for key in store.scan("")])


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
