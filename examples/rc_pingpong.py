"""Either end of rdma-core's `ibv_rc_pingpong`: QPs connected by hand, addresses swapped over TCP.

    ibv_rc_pingpong -g 1 -n 100                  python rc_pingpong.py client HOST 18515
    python rc_pingpong.py server HOST 18515      ibv_rc_pingpong -g 1 -n 100 HOST

Give the C program the `-g` of the GID that `aiordma devices` lists first.
"""

import asyncio
import sys

import aiordma
from aiordma import QPAddress

# The C program's defaults, but for its 1000 rounds.
ROUNDS, SIZE, MTU = 100, 4096, 1024
ADDRESS_BYTES = 52


def encode(address: QPAddress) -> bytes:
    return (
        f"{address.lid:04x}:{address.qp_num:06x}:{address.psn:06x}:{address.gid.hex()}\0".encode()
    )


async def read_address(reader: asyncio.StreamReader) -> QPAddress:
    lid, qp_num, psn, gid = (await reader.readexactly(ADDRESS_BYTES))[:-1].decode().split(":")
    return QPAddress(
        lid=int(lid, 16), qp_num=int(qp_num, 16), psn=int(psn, 16), gid=bytes.fromhex(gid), mtu=MTU
    )


async def server(qp: aiordma.QP, host: str, port: int) -> int:
    clients = asyncio.Queue[tuple[asyncio.StreamReader, asyncio.StreamWriter]]()
    async with await asyncio.start_server(
        lambda *pair: clients.put_nowait(pair), host, port
    ) as tcp:
        print(f"listening on port {tcp.sockets[0].getsockname()[1]}", flush=True)
        reader, writer = await clients.get()
        await qp.connect(await read_address(reader))  # before the client can start sending
        writer.write(encode(qp.address))
        await reader.read()
        writer.close()
    received = 0
    for _ in range(ROUNDS):
        received += len(message := await qp.recv())
        await qp.send(message)
    return received


async def client(qp: aiordma.QP, host: str, port: int) -> int:
    reader, writer = await asyncio.open_connection(host, port)
    writer.write(encode(qp.address))
    await qp.connect(await read_address(reader))
    writer.write(b"done\0")
    writer.close()
    received = 0
    for _ in range(ROUNDS):
        await qp.send(bytes(SIZE))
        received += len(await qp.recv())
    return received


async def main(role: str, host: str, port: str) -> None:
    async with aiordma.open_device("hardware") as device, device.create_qp(recv_size=SIZE) as qp:
        received = await {"server": server, "client": client}[role](qp, host, int(port))
    print(f"received {received} bytes in {ROUNDS} rounds")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
