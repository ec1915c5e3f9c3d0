"""Read a NumPy array out of a peer's memory, while the peer does nothing: one-sided RDMA."""

import asyncio

import numpy as np

import aiordma
from aiordma import Access, RemoteRegion

SHAPE = (512, 512)


async def offer(listener: aiordma.Listener, array: np.ndarray) -> None:
    async with (
        listener.accept() as qp,
        qp.device.register(array, access=Access.REMOTE_READ) as region,
    ):
        await qp.send(region.remote.to_bytes())
        await qp.recv()  # the region must stay open until the reader is done


async def fetch(port: int) -> np.ndarray:
    array = np.empty(SHAPE, np.float32)
    async with aiordma.connect("localhost", port) as qp, qp.device.register(array) as region:
        await qp.read(region, RemoteRegion.from_bytes(await qp.recv()))
        await qp.send(b"done")
        print(f"read {array.nbytes} bytes through {qp.device.name}")
    return array


async def main() -> None:
    original = np.random.default_rng().random(SHAPE, np.float32)
    async with aiordma.listen("localhost", 0) as listener:
        _, copy = await asyncio.gather(offer(listener, original), fetch(listener.port))
    print("equal:", np.array_equal(original, copy))


if __name__ == "__main__":
    asyncio.run(main())
