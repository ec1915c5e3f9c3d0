"""Talk to echo_server.py: `python echo_client.py [HOST [PORT]]`."""

import asyncio
import sys

import aiordma


async def main(host: str = "localhost", port: str = "7471") -> None:
    async with aiordma.connect(host, int(port)) as qp:
        await qp.send(b"hello")
        print(f"{await qp.recv()!r} came back through {qp.device.name}")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
