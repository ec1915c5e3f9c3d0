"""Either end of rdma-core's `rping`, which shows that aiordma is plain verbs on the wire.

    rping -s -V -p 7174                     python rping.py client HOST 7174
    python rping.py server HOST 7174        rping -c -V -C 10 -a HOST -p 7174

The client names a buffer of text, which the server reads; then another, to which the server writes
the text back. After each step the server sends a go-ahead.
"""

import asyncio
import struct
import sys

import aiordma
from aiordma import Access, RemoteRegion

NOTICE = struct.Struct("!QII")  # address, rkey, size
SIZE = 64
PINGS = 10


async def next_buffer(qp: aiordma.QP) -> RemoteRegion:
    addr, rkey, length = NOTICE.unpack(await qp.recv())
    return RemoteRegion(addr=addr, length=length, rkey=rkey)


async def server(host: str, port: int) -> None:
    pings = 0
    async with aiordma.listen(host, port) as listener:
        print(f"listening on port {listener.port}", flush=True)
        async with listener.accept() as qp:
            try:
                while True:
                    source = await next_buffer(qp)
                    text = bytearray(min(len(source), 1 << 16))
                    await qp.read(text, source[: len(text)])
                    await qp.send(bytes(NOTICE.size))
                    await qp.write(text, (await next_buffer(qp))[: len(text)])
                    pings += 1
                    await qp.send(bytes(NOTICE.size))
            except aiordma.PeerClosedError:
                print(f"answered {pings} pings")


async def client(host: str, port: int) -> None:
    async with (
        aiordma.connect(host, port) as qp,
        qp.device.alloc(SIZE, access=Access.REMOTE_READ) as source,
        qp.device.alloc(SIZE, access=Access.REMOTE_WRITE) as sink,
    ):
        for number in range(PINGS):
            source.view[:] = f"ping {number} from aiordma".encode().ljust(SIZE - 1, b".") + b"\0"
            for region in (source, sink):
                await qp.send(NOTICE.pack(region.addr, region.rkey, SIZE))
                await qp.recv()
            if sink.view != source.view:
                raise SystemExit(f"ping {number} came back wrong")
    print(f"verified {PINGS} pings")


if __name__ == "__main__":
    role, host, port = sys.argv[1:]
    asyncio.run({"server": server, "client": client}[role](host, int(port)))
