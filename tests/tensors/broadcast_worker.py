"""A receiver that stops itself, or dies, once it has some of the tensors.

python broadcast_worker.py HOST PORT NBYTES SIGNAL
"""

import asyncio
import signal
import sys

from aiordma import Access, tensors


async def main(host, port, nbytes, signal_name):
    pull, pulled = tensors.TensorSet.pull, 0

    async def pull_three(*arguments):
        nonlocal pulled
        if pulled == 0:
            print("begun", flush=True)
        pulled += 1
        if pulled > 3:
            while not is_followed():
                await asyncio.sleep(0)
            signal.raise_signal(getattr(signal, signal_name))
        await pull(*arguments)

    def is_followed():
        return any(pipe.counters()["messages_sent"] > 1 for pipe in receiver._served)

    tensors.TensorSet.pull = pull_three
    buffer = bytearray(int(nbytes))
    async with (
        tensors.connect_broadcast(host, port, name="victim") as receiver,
        tensors.register(receiver.device, [buffer], access=Access.REMOTE_READ) as mine,
    ):
        await receiver.recv(mine)
        print(buffer[0], buffer[-1], flush=True)


asyncio.run(main(*sys.argv[1:]))
