"""Clients that call, cancel and drop at random: `storm_clients.py HOST PORT CLIENTS SEED`.

It prints `connected`, `busy` and the count of right answers, and waits for a line before it calls
and before it closes.
"""

import asyncio
import random
import sys

import uvloop

from aiordma import ClosedError, rpc

IN_FLIGHT = 32
CALLS_EACH = 2


async def keep_calling(client, chance, right):
    for _ in range(CALLS_EACH):
        data = chance.randbytes(chance.choices([8, 3000, 52_000], [40, 1, 1])[0])
        call = asyncio.create_task(client.call("reverse", data, chance.randrange(3)))
        if chance.random() < 0.25:
            for _ in range(chance.randrange(1, 6)):
                await asyncio.sleep(0)
            call.cancel()
        await asyncio.wait([call])
        if call.cancelled():
            continue
        if client.closed and isinstance(call.exception(), ClosedError):
            return
        assert call.result() == data[::-1]
        right.append(True)
        if len(right) == IN_FLIGHT:
            print("busy", flush=True)
        if chance.random() < 0.003:
            client.abort()


async def main(host, port, count, seed):
    chance, right = random.Random(seed), []
    patience = {"connect_timeout": None, "cancel_grace": 100, "keepalive": None}
    clients = [await rpc.connect(host, int(port), **patience) for _ in range(int(count))]
    print("connected", flush=True)
    await asyncio.to_thread(input)
    async with asyncio.TaskGroup() as tasks:
        for client in clients * IN_FLIGHT:
            tasks.create_task(keep_calling(client, chance, right))
    print(len(right), flush=True)
    await asyncio.to_thread(input)  # so that a kill always finds it connected
    await asyncio.gather(*(client.aclose() for client in clients))


uvloop.run(main(*sys.argv[1:]))
