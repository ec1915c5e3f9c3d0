"""A server whose `block` stops its loop until it reads a line. It prints its port."""

import asyncio
import sys

from aiordma import rpc

server = rpc.Server()
taken = []


@server.method
async def block() -> int:
    print("blocked", flush=True)
    sys.stdin.readline()
    return len(taken)


@server.method
async def take(data: bytes) -> int:
    taken.append(data)
    return len(taken)


async def main():
    async with server.listen("127.0.0.1", 0) as listener:
        print(listener.port, flush=True)
        await listener.wait_closed()


asyncio.run(main())
