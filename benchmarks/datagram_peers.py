"""One datagram QP that answers 100 and 1,000 peers from one task: its memory, and its time.

On the model NIC the peers share 63 hosts. On the soft device each is a host, with its own loopback
address, and so takes an address handle. All are in the server's process and on its loop.
"""

import asyncio
import gc
import os
import resource
import tracemalloc
from contextlib import AsyncExitStack
from ipaddress import ip_address
from time import perf_counter
from typing import Any

import model_nic
import uvloop
from harness.contenders import SMALL, check
from harness.report import Report, Row, Target, Test, make_parser, progress, select

import aiordma
from aiordma import DatagramQP, Device

MODEL_HOSTS = 63
IN_FLIGHT = 64  # fewer than the server's recv_depth, so that nothing is dropped
TESTS = {
    "memory": Test("The server's pinned memory and Python heap", "KiB"),
    "handles": Test("Its address handles", ""),
    "time": Test("A 64 B round trip, both ends' work"),
}


async def make_peers(stack: AsyncExitStack, kind: str, count: int) -> list[DatagramQP]:
    names = ["soft"] if kind == "soft" else [f"model{n + 1}" for n in range(MODEL_HOSTS)]
    devices = [await stack.enter_async_context(aiordma.open_device(name)) for name in names]
    peers = []
    for number in range(count):
        os.environ["AIORDMA_SOFT_ADDRESS"] = str(ip_address("127.1.0.1") + number)
        device = devices[number % len(devices)]
        peers.append(await device.create_datagram_qp(send_depth=2, recv_depth=2))
    del os.environ["AIORDMA_SOFT_ADDRESS"]
    return peers


async def serve(server: DatagramQP, count: int) -> None:
    for _ in range(count):
        datagram = await server.recv()
        await server.send(datagram.data, datagram.source)


async def visit_all(server: DatagramQP, peers: list[DatagramQP]) -> None:
    async def visit(some: list[DatagramQP]) -> None:
        for peer in some:
            await peer.send(SMALL, server.address)
            check((await peer.recv()).data)

    shares = [visit(peers[task::IN_FLIGHT]) for task in range(IN_FLIGHT)]
    await asyncio.gather(serve(server, len(peers)), *shares)


def heap_bytes() -> int:
    gc.collect()
    return tracemalloc.get_traced_memory()[0]


async def sample(
    device: Device, peers: list[DatagramQP], seconds: float, options: dict[str, Any]
) -> dict[str, float]:
    """A new server. Its heap is what closing it frees, which leaves out the peers'."""
    tracemalloc.start()
    async with device.create_datagram_qp(**options) as server:
        for _ in range(2):
            await visit_all(server, peers)
        stats, heap = server.stats(), heap_bytes()
    del server
    heap -= heap_bytes()
    tracemalloc.stop()
    async with device.create_datagram_qp(**options) as server:
        await visit_all(server, peers)
        start, visits = perf_counter(), 0
        while not visits or perf_counter() < start + seconds:
            await visit_all(server, peers)
            visits += len(peers)
        elapsed = perf_counter() - start
    return {
        "memory": (stats.pinned_bytes + heap) / 1024,
        "handles": stats.address_handles,
        "time": elapsed / visits * 1e6,
    }


async def measure(report: Report, contender: str, arguments: Any) -> None:
    kind, count = contender.split("-")
    options = dict(arguments.qp, address_handles=arguments.address_handles)
    async with AsyncExitStack() as stack:
        peers = await make_peers(stack, kind, int(count))
        name = "soft" if kind == "soft" else "model0"
        device = await stack.enter_async_context(aiordma.open_device(name))
        for _ in range(arguments.rounds):
            for test, value in (await sample(device, peers, arguments.seconds, options)).items():
                report.add(Row(test, contender), value)


def main() -> None:
    parser = make_parser(__doc__, rounds=3, seconds=0.3)
    parser.add_argument("--peers", type=int, nargs=2, default=[100, 1000], metavar="N")
    parser.add_argument("--address-handles", type=int, default=1024, metavar="N")
    arguments = parser.parse_args()
    model_nic.switch_to_it(devices=MODEL_HOSTS + 1)
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    (few, many), kinds = arguments.peers, ("model", "soft")
    contenders = [f"{kind}-{count}" for kind in kinds for count in (few, many)]
    rows = select([Row(test, name) for test in TESTS for name in contenders], arguments.only)
    targets = [
        Target(Row("memory", f"{kind}-{many}"), 1.25, Row("memory", f"{kind}-{few}"))
        for kind in kinds
    ]
    setting = "The untimed model NIC and the soft device (no hardware), one uvloop"
    report = Report(setting, TESTS, rows, targets)
    for contender in dict.fromkeys(row.contender for row in rows):
        progress(contender)
        uvloop.run(measure(report, contender, arguments))
    report.finish(arguments)


if __name__ == "__main__":
    main()
