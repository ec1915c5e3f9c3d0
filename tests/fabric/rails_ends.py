"""Both ends of test_rails_faults.py: `server`, and `client PORT FAULT...`."""

import asyncio
import itertools
import json
import logging
import os
import random
import sys

from aiordma import Access, tensors
from aiordma.tensors._rails.schedule import Scheduler

DRIVER = os.environ["AIORDMA_LAB_DEVICE"].rstrip("0")
HOSTS = ["10.50.0.2", "10.51.0.2"]
OPTIONS = {"keepalive": 30 if DRIVER == "siw" else None}  # iWARP never runs out of retries
WORKERS, NBYTES = 2, 1 << 20

REMOVE = "rdma link delete rail{0}", f"rdma link add rail{{0}} type {DRIVER} netdev wire{{0}}"
FAULTS = {
    "remove-ours": REMOVE,
    "remove-theirs": tuple(f"lab-peer {command}" for command in REMOVE),
    # Soft-RoCE breaks rdma_cm's own QP when its link goes down. Only a new device has a good one.
    "link-down": ("ip link set wire{0} down", " && ".join(["ip link set wire{0} up", *REMOVE])),
    "drop-all": ("tc qdisc add dev wire{0} root netem loss 100%", "tc qdisc del dev wire{0} root"),
}


def buffers():
    return [bytearray(NBYTES) for _ in range(WORKERS)]


async def server():
    """It echoes messages. An empty one asks for memory, on the devices that there are now."""
    async with tensors.listen_rails(HOSTS, 0, **OPTIONS) as listener:
        print(listener.port, flush=True)
        async with listener.accept() as rails:
            async for message in rails:
                if not message:
                    access = Access.REMOTE_READ | Access.REMOTE_WRITE
                    memory = await tensors.register(rails.devices, buffers(), access=access)
                    message = memory.remote.to_bytes()
                await rails.send(message)


async def run(command):
    logging.info(command)
    process = await asyncio.create_subprocess_shell(command, stdin=asyncio.subprocess.DEVNULL)
    assert await process.wait() == 0, command


async def until(condition):
    while not condition():
        await asyncio.sleep(0.02)  # leaves the emulated CPU to the transfers


class Traffic:
    """New data is pushed, pulled back and compared, and numbered messages are echoed."""

    def __init__(self, rails):
        self.rails, self.is_running, self.rounds = rails, True, 0

    async def run(self):
        await self.rails.send(b"")
        theirs = tensors.RemoteTensorSet.from_bytes(await self.rails.recv())
        await asyncio.gather(self.talk(), *(self.move(theirs.subset([n])) for n in range(WORKERS)))

    async def move(self, theirs):
        out, back = bytearray(NBYTES), bytearray(NBYTES)
        async with (
            tensors.register(self.rails.devices, {theirs.names[0]: out}) as source,
            tensors.register(self.rails.devices, {theirs.names[0]: back}) as target,
        ):
            while self.is_running:
                out[:] = (random.randbytes(4099) * 256)[:NBYTES]
                await source.push(self.rails, theirs)
                await target.pull(self.rails, theirs)
                assert back == out
                self.rounds += 1

    async def talk(self):
        numbers = itertools.count()
        while self.is_running:
            batch = [str(next(numbers)).encode() for _ in range(4)]
            for message in batch:
                await self.rails.send(message)
            assert [await self.rails.recv() for _ in batch] == batch


async def survive(rails, fault, lost):
    """Break the rail that carries the messages. With no fault, use both."""
    traffic, before = Traffic(rails), rails.stats()

    async def meddle():
        await until(
            lambda: all(
                a.bytes_pulled > b.bytes_pulled for a, b in zip(rails.stats(), before, strict=True)
            )
        )
        if fault is not None:
            slot = rails._session._carrier.slot
            change, undo = (command.format(slot) for command in FAULTS[fault])
            await run(change)
            await until(lambda: not rails.stats()[slot].up)
            cause, rounds = rails.stats()[slot].error, traffic.rounds
            await until(lambda: traffic.rounds > rounds + WORKERS)
            print(
                json.dumps({"fault": fault, "slices_lost": sum(lost), "cause": cause}), flush=True
            )
            await run(undo)
        traffic.is_running = False

    lost.clear()
    await asyncio.gather(traffic.run(), meddle())
    await until(lambda: all(rail.up for rail in rails.stats()))


async def client(port, *faults):
    lost, remove = [], Scheduler.remove

    def counting_remove(scheduler, rail):
        lost.append(len({*rail.posted, *rail.unconfirmed}))
        remove(scheduler, rail)

    Scheduler.remove = counting_remove
    async with tensors.connect_rails(HOSTS, port, **OPTIONS) as rails:
        assert [device.name for device in rails.devices] == ["rail0", "rail1"]
        for fault in *faults, None:
            logging.info("%s: %s", fault, rails.stats())
            await survive(rails, fault, lost)


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format=f"%(asctime)s {sys.argv[1]} %(message)s")
    del os.environ["AIORDMA_DEVICE"]
    asyncio.run({"server": server, "client": client}[sys.argv[1]](*sys.argv[2:]))
