"""Echo every message of every client: `python echo_server.py [HOST [PORT]]`."""

import asyncio
import sys

import aiordma


async def echo(qp: aiordma.QP) -> None:
    async with qp:
        try:
            while True:
                await qp.send(await qp.recv())
        except aiordma.PeerClosedError:
            pass
        except aiordma.RdmaError as error:  # one client's trouble must not end the server
            print(f"{qp.peer}: {error}", file=sys.stderr)


async def main(host: str = "localhost", port: str = "7471") -> None:
    async with aiordma.listen(host, int(port)) as listener, asyncio.TaskGroup() as tasks:
        print(f"listening on port {listener.port}", flush=True)
        async for qp in listener:
            tasks.create_task(echo(qp))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
