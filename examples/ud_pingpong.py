"""Either end of rdma-core's `ibv_ud_pingpong`: datagram QPs, with addresses swapped over TCP.

    ibv_ud_pingpong -g 1 -n 100                  python ud_pingpong.py client HOST 18515
    python ud_pingpong.py server HOST 18515      ibv_ud_pingpong -g 1 -n 100 HOST

Give the C program the `-g` of the GID that `aiordma devices` lists first. Neither end sends again,
so both hang if a datagram is lost.
"""

import asyncio
import os
import sys

import aiordma
from aiordma import DatagramAddress, DatagramQP

# The C program's defaults, but for its 1000 rounds.
ROUNDS, SIZE, QKEY = 100, 1024, 0x11111111
ADDRESS_BYTES = 52


def encode(address: DatagramAddress) -> bytes:
    return f"{address.lid:04x}:{address.qp_num:06x}:000000:{address.gid.hex()}\0".encode()


async def read_address(reader: asyncio.StreamReader) -> DatagramAddress:
    lid, qp_num, _, gid = (await reader.readexactly(ADDRESS_BYTES))[:-1].decode().split(":")
    return DatagramAddress(
        lid=int(lid, 16), qp_num=int(qp_num, 16), gid=bytes.fromhex(gid), qkey=QKEY
    )


async def server(ud: DatagramQP, host: str, port: int) -> None:
    clients = asyncio.Queue[tuple[asyncio.StreamReader, asyncio.StreamWriter]]()
    async with await asyncio.start_server(
        lambda *pair: clients.put_nowait(pair), host, port
    ) as tcp:
        print(f"listening on port {tcp.sockets[0].getsockname()[1]}", flush=True)
        reader, writer = await clients.get()
        await read_address(reader)  # each datagram says where it came from
        writer.write(encode(ud.address))
        await reader.read()
        writer.close()
    for _ in range(ROUNDS):
        datagram = await ud.recv()
        await ud.send(datagram.data, datagram.source)


async def client(ud: DatagramQP, host: str, port: int) -> None:
    reader, writer = await asyncio.open_connection(host, port)
    writer.write(encode(ud.address))
    theirs = await read_address(reader)
    writer.write(b"done\0")
    writer.close()
    for _ in range(ROUNDS):
        await ud.send(data := os.urandom(SIZE), theirs)
        echo = await ud.recv()
        assert (echo.data, echo.source) == (data, theirs)


async def main(role: str, host: str, port: str) -> None:
    async with (
        aiordma.open_device("hardware") as device,
        device.create_datagram_qp(qkey=QKEY) as ud,
    ):
        await {"server": server, "client": client}[role](ud, host, int(port))
        print(f"received {ud.stats().bytes_received} bytes in {ROUNDS} rounds")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
