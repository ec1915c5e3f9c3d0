"""Push a dict of arrays to several workers at once, and check what each got.

    python weight_push.py worker [HOST [PORT]]
    python weight_push.py push HOST:PORT...

Each worker reads the arrays from where they are in the trainer's memory.
"""

import asyncio
import sys
import zlib

import numpy as np
import numpy.typing as npt

from aiordma import rpc

Weights = dict[str, npt.NDArray[np.floating]]


def checksums(weights: Weights) -> dict[str, int]:
    return {name: zlib.crc32(array.data) for name, array in weights.items()}


async def worker(host: str = "localhost", port: str = "0") -> None:
    model: Weights = {}
    server = rpc.Server()

    @server.method
    async def load(weights: Weights, expected: dict[str, int]) -> dict[str, int]:
        found = await asyncio.to_thread(checksums, weights)
        if found != expected:
            raise ValueError("the checksums differ, so the old weights stay")
        model.update(weights)
        return found

    async with server.listen(host, int(port)) as listener:
        print(f"listening on port {listener.port}", flush=True)
        await listener.wait_closed()


async def push(*addresses: str) -> None:
    random = np.random.default_rng()
    weights: Weights = {"embedding": random.random((2048, 256), np.float32)}
    for layer in range(4):
        weights[f"{layer}.weight"] = random.random((256, 256)).astype(np.float16)
        weights[f"{layer}.bias"] = random.random(256, np.float32)
    expected = checksums(weights)

    async def push_to(address: str) -> None:
        host, _, port = address.rpartition(":")
        async with rpc.connect(host, int(port)) as client:
            found = await client.call("load", weights, expected, timeout=60)
        print(f"{address} has {len(found)} arrays, equal: {found == expected}")

    async with asyncio.TaskGroup() as tasks:
        for address in addresses:
            tasks.create_task(push_to(address))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["worker", *where] if len(where) <= 2:
            asyncio.run(worker(*where))
        case ["push", *addresses] if addresses:
            asyncio.run(push(*addresses))
        case _:
            sys.exit(__doc__)
