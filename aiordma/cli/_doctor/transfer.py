"""The last check: real data through a device."""

import asyncio
import os

import aiordma
from aiordma import Access, RdmaError

from .finding import Finding, Verdict

NBYTES = 64 << 10
SECONDS = 20


def check_transfer(nic: str) -> Finding:
    try:
        is_intact = asyncio.run(asyncio.wait_for(_transfer(nic), SECONDS))
    except RdmaError as error:  # names its own cure
        return Finding(Verdict.FAIL, "transfer", f"on {nic}, {error}")
    except TimeoutError:
        detail = f"on {nic}, nothing arrived in {SECONDS} seconds."
        cure = "Let RDMA through the firewall: UDP port 4791 for RoCE, and TCP for iWARP."
        return Finding(Verdict.FAIL, "transfer", detail, cure)
    if not is_intact:
        detail = f"on {nic}, the data arrived changed."
        return Finding(Verdict.FAIL, "transfer", detail, "See the kernel log, and report it.")
    return Finding(Verdict.OK, "transfer", f"{nic} connected, sent, wrote and read")


async def _transfer(nic: str) -> bool:
    data = os.urandom(NBYTES)
    async with (
        aiordma.listen("127.0.0.1", 0, device=nic) as listener,
        aiordma.connect(listener.host, listener.port, device=nic) as client,
        listener.accept() as server,
        server.device.alloc(NBYTES, access=Access.REMOTE_READ | Access.REMOTE_WRITE) as theirs,
        client.device.alloc(NBYTES) as ours,
    ):
        await client.send(data[:64])
        message = await server.recv()
        await client.write(data, theirs.remote)
        await client.read(ours, theirs.remote)
        return message == data[:64] and ours.view == data
