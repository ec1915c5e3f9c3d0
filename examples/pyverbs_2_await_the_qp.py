"""Step 2: pyverbs makes and connects, and aiordma posts and awaits."""

import asyncio

from pyverbs_setup import pyverbs_objects

import aiordma


async def main(pyverbs_client, pyverbs_server, mr):
    async with (
        aiordma.pyverbs.adopt(pyverbs_client) as client,
        aiordma.pyverbs.adopt(pyverbs_server) as server,
        aiordma.pyverbs.adopt(mr) as region,
    ):
        pending = server.post_recv(region[:64])
        await client.send(b"hello")
        print("received", bytes(region.view[: (await pending).nbytes]))

        await client.write(b"world", region.remote[64:69])
        await client.read(region[128:133], region.remote[64:69])
        print("read back", mr.read(5, 128))


with pyverbs_objects() as (_, *objects):
    asyncio.run(main(*objects))
