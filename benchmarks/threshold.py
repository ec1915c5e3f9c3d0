"""Where a message is better read than copied: `python benchmarks/threshold.py [--rounds N]`.

For each size it times a round trip between two processes, with `copy_limit` set to copy everything
and to copy nothing, in interleaved rounds. The default `copy_limit` is the last size that copying
wins on every host. AIORDMA_DEVICE chooses the device.
"""

import argparse
import asyncio
import statistics
import sys
import time

import uvloop

from aiordma import messages

SIZES = [size << 10 for size in (2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256)]
COPY_LIMITS = {"copy": SIZES[-1], "read": 0}


async def echo(port: int, copy_limit: int) -> None:
    async with messages.connect("localhost", port, copy_limit=copy_limit) as conn:
        async for data in conn:
            await conn.send(data)


async def round_trip(conn: messages.Connection, size: int, trips: int) -> float:
    data = bytes(size)
    start = time.perf_counter()
    for _ in range(trips):
        await conn.send(data)
        await conn.recv()
    return (time.perf_counter() - start) / trips * 1e6


async def compare(rounds: int, trips: int) -> None:
    connections, peers = {}, []
    for way, limit in COPY_LIMITS.items():
        async with messages.listen("localhost", 0, copy_limit=limit) as listener:
            arguments = __file__, "--echo", str(listener.port), str(limit)
            peers.append(await asyncio.create_subprocess_exec(sys.executable, *arguments))
            async with asyncio.timeout(60):
                connections[way] = await listener.accept()
    async with connections["copy"], connections["read"]:
        print(f"round trips on {connections['copy'].device.name}, in µs: median (least to most)")
        print(f"{'bytes':>8}{'copy':>28}{'read':>28}{'copy / read':>14}")
        for size in SIZES:
            times: dict[str, list[float]] = {way: [] for way in connections}
            for _ in range(1 + rounds):
                for way, conn in connections.items():
                    times[way].append(await round_trip(conn, size, trips))
            copy, read = (times[way][1:] for way in COPY_LIMITS)  # the first round warms up
            ratio = statistics.median(copy) / statistics.median(read)
            print(f"{size:>8}{spread(copy):>28}{spread(read):>28}{ratio:>14.2f}", flush=True)
    for peer in peers:
        await peer.wait()


def spread(times: list[float]) -> str:
    return f"{statistics.median(times):.0f} ({min(times):.0f} to {max(times):.0f})"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--trips", type=int, default=20, help="round trips in a round")
    parser.add_argument("--echo", type=int, nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    uvloop.run(echo(*options.echo) if options.echo else compare(options.rounds, options.trips))
