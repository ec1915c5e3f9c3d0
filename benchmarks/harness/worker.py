"""One end of a `Pair`. The client reads `TEST COUNT`, and prints the seconds per operation."""

import asyncio
import importlib
import json
import os
import socket
import sys
import time
import traceback
from types import ModuleType

from .contenders import Setup


async def work(contender: ModuleType, role: str, setup: Setup) -> None:
    if role == "server":
        await contender.server(setup)
        return
    # Libraries log to standard output, so the answers get a copy that they do not know.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    runs = await contender.client(setup)
    orders = asyncio.StreamReader()  # the loop must go on turning, for keepalives
    await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(orders), sys.stdin
    )
    print("ready", file=answers)
    async for line in orders:
        test, count = line.decode().split()
        start = time.perf_counter()
        await runs[test](int(count))
        print((time.perf_counter() - start) / int(count), file=answers)


def main() -> None:
    name, role, fd, settings = json.loads(sys.argv[1])
    if role == "server":
        os.dup2(2, 1)
    run = importlib.import_module(settings.pop("loop")).run
    try:
        contender = importlib.import_module(f"harness.contenders.{name}")
        run(work(contender, role, Setup(wire=socket.socket(fileno=fd), **settings)))
    except Exception:
        traceback.print_exc()
        os._exit(1)  # a library's threads could keep a failed process alive


if __name__ == "__main__":
    main()
