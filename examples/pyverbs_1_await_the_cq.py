"""Step 1: go on posting through pyverbs, and await the CQ instead of spinning on it."""

import asyncio

from pyverbs.wr import SGE, RecvWR, SendWR
from pyverbs_setup import pyverbs_objects

import aiordma


async def main(pyverbs_cq, client, server, mr):
    async with aiordma.pyverbs.adopt(pyverbs_cq) as cq:
        mr.write(b"hello", 5)
        server.post_recv(RecvWR(wr_id=1, num_sge=1, sg=[SGE(mr.buf + 64, 64, mr.lkey)]))
        client.post_send(SendWR(wr_id=2, num_sge=1, sg=[SGE(mr.buf, 5, mr.lkey)]))

        done = {}
        while len(done) < 2:
            for wc in await cq.poll():  # was: count, wcs = pyverbs_cq.poll(16), in a busy loop
                assert wc.status == 0
                done[wc.wr_id] = wc
        print("received", mr.read(done[1].byte_len, 64))


with pyverbs_objects() as objects:
    asyncio.run(main(*objects))
