"""Step 3: aiordma makes and connects the QPs. An MR from pyverbs still serves, on its own PD."""

import asyncio

from pyverbs_setup import pyverbs_objects

import aiordma


async def main(mr):
    mr.write(b"hello", 5)
    async with (
        aiordma.pyverbs.adopt(mr) as region,
        aiordma.listen("localhost", 0) as listener,
        aiordma.connect("localhost", listener.port, device=region.device) as client,
        listener.accept() as server,
    ):
        await client.send(region[:5])
        print("received", await server.recv())


with pyverbs_objects() as (*_, mr):
    asyncio.run(main(mr))
