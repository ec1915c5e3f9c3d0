"""Push a model's weights to several workers at once, and check what each got.

    python weight_push.py worker [HOST [PORT]]
    python weight_push.py push HOST:PORT...

Each end registers its weights once. A worker reads them from the trainer's memory into its own,
with no copy. With torch, `model.state_dict()` takes the place of `new_model()`.
"""

import asyncio
import sys
import zlib

import numpy as np

import aiordma
from aiordma import Access, rpc, tensors


def new_model() -> dict[str, np.ndarray]:
    random = np.random.default_rng()
    model = {"embedding": random.random((2048, 256), np.float32)}
    for layer in range(4):
        model[f"{layer}.weight"] = random.random((256, 256)).astype(np.float16)
        model[f"{layer}.bias"] = random.random(256, np.float32)
    return model


def checksums(model: dict[str, np.ndarray]) -> dict[str, int]:
    return {name: zlib.crc32(array.data) for name, array in model.items()}


async def worker(host: str = "localhost", port: str = "0") -> None:
    model = new_model()
    server = rpc.Server()

    @server.method
    async def load(theirs: tensors.RemoteTensorSet) -> dict[str, int]:
        await weights.pull(rpc.current_connection(), theirs)
        return await asyncio.to_thread(checksums, model)

    async with (
        aiordma.open_device() as device,
        tensors.register(device, model) as weights,
        server.listen(host, int(port), device=device) as listener,
    ):
        print(f"listening on port {listener.port}", flush=True)
        await listener.wait_closed()


async def push(*addresses: str) -> None:
    model = new_model()
    expected = checksums(model)

    async def push_to(address: str) -> None:
        host, _, port = address.rpartition(":")
        async with (
            rpc.connect(host, int(port), device=device) as client,
            client.lend(weights) as lease,  # once this ends, training may change the weights
        ):
            found = await client.call("load", lease.remote, timeout=60)
        print(f"{address} has {len(found)} arrays, equal: {found == expected}")

    async with (
        aiordma.open_device() as device,
        tensors.register(device, model, access=Access.REMOTE_READ) as weights,
        asyncio.TaskGroup() as tasks,
    ):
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
