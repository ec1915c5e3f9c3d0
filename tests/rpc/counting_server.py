"""A server that prints the number of each call that it runs: `counting_server.py HOST PORT`.

It says `ready`, and listens once it has read a line, so that a restart need not wait for Python to
start. The next line stops it in good order.
"""

import asyncio
import os
import signal
import sys

from aiordma import rpc


async def run(number: int, ballast: bytes, dies: bool = False) -> int:
    os.write(1, b"%d\n" % number)
    if dies:
        os.kill(os.getpid(), signal.SIGKILL)
    for _ in range(number % 5):
        await asyncio.sleep(0)
    return number


async def main(host, port):
    server = rpc.Server()
    server.method(run)
    print("ready", flush=True)
    sys.stdin.readline()
    async with server.listen(host, port, max_calls=8, grace=200, cancel_grace=200) as listener:
        print(listener.port, flush=True)
        await asyncio.to_thread(sys.stdin.readline)


asyncio.run(main(*sys.argv[1:]))
