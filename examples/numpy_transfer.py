"""Read a NumPy array out of a peer's memory, while the peer does nothing: one-sided RDMA."""

import asyncio

import numpy as np

from aiordma import Access, RemoteRegion, messages

SHAPE = (512, 512)


async def offer(listener: messages.Listener, array: np.ndarray) -> None:
    async with (
        listener.accept() as conn,
        conn.device.register(array, access=Access.REMOTE_READ) as region,
        conn.lend(region) as lease,  # once this ends, the peer reads no more
    ):
        await conn.send(lease.remote.to_bytes())
        await conn.recv()  # a read tells us nothing, so the reader says when it is done


async def fetch(port: int) -> np.ndarray:
    array = np.empty(SHAPE, np.float32)
    async with messages.connect("localhost", port) as conn:
        await conn.read(array, RemoteRegion.from_bytes(await conn.recv()))
        await conn.send(b"done")
        print(f"read {array.nbytes} bytes through {conn.device.name}")
    return array


async def main() -> None:
    original = np.random.default_rng().random(SHAPE, np.float32)
    async with messages.listen("localhost", 0) as listener:
        _, copy = await asyncio.gather(offer(listener, original), fetch(listener.port))
    print("equal:", np.array_equal(original, copy))


if __name__ == "__main__":
    asyncio.run(main())
