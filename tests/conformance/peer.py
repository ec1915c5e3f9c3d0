"""The other process of test_processes.py and the fabric tests: `peer.py LOOP HOST [OPTIONS]`.

It prints its port, gives each client a region, and echoes each message with its immediate.
"""

import json
import sys
from contextlib import suppress

import anyio

import aiordma
from aiordma import Access


async def serve(qp):
    access = Access.REMOTE_READ | Access.REMOTE_WRITE | Access.REMOTE_ATOMIC
    with suppress(aiordma.RdmaError):
        async with qp, qp.device.alloc("1MiB", access=access) as region:
            if qp.device.capabilities.transport == "iwarp":
                await qp.recv()  # there the client must send first
            await qp.send(region.remote.to_bytes())
            while True:
                message = await qp.recv_message()
                imm = message.imm if qp.device.capabilities.send_immediates else None
                await qp.send(message.data or region[: message.nbytes], imm=imm)


async def main(host, options="{}"):
    async with aiordma.listen(host, 0, **json.loads(options)) as listener:
        print(listener.port, flush=True)
        async with anyio.create_task_group() as tasks:
            async for qp in listener:
                tasks.start_soon(serve, qp)


if __name__ == "__main__":
    loop = sys.argv[1]
    anyio.run(
        main,
        *sys.argv[2:],
        backend="trio" if loop == "trio" else "asyncio",
        backend_options={"use_uvloop": True} if loop == "uvloop" else {},
    )
