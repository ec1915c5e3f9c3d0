"""How long a 4 KiB call takes beside bulk calls that saturate its connection.

Both ends are on one loop, so the small call also waits for the CPU's work on the bulk calls.
"""

import asyncio
import statistics
from time import perf_counter
from typing import Any

import model_nic
import numpy as np
import uvloop
from harness.report import Report, Row, Target, Test, make_parser, progress, select

from aiordma import rpc

GBPS = 100
PIECE_MICROSECONDS = (2 << 20) * 8 / GBPS / 1e3
# How many bulk calls are kept open, and the size of each.
LOADS = {"alone": (0, 0), "32x256KiB": (32, 256 << 10), "4x16MiB": (4, 16 << 20)}
TESTS = {
    "median": Test("4 KiB call, median"),
    "p99": Test("4 KiB call, 99th percentile"),
    "bulk": Test("The bulk calls' rate", "Gb/s"),
}
ROWS = [Row(test, load) for test in TESTS for load in LOADS if (test, load) != ("bulk", "alone")]


async def size(array: np.ndarray) -> int:
    return array.size


async def sample(client: rpc.Client, load: str, seconds: float) -> dict[str, float]:
    async def keep_calling(array: Any) -> None:
        nonlocal moved
        while is_running:
            done = await client.call("size", array)
            moved += done

    count, nbytes = LOADS[load]
    small, large = np.ones(4096, "u1"), np.ones(nbytes, "u1")
    times: list[float] = []
    moved, is_running, start = 0, True, perf_counter()
    async with asyncio.TaskGroup() as tasks:
        for _ in range(count):
            tasks.create_task(keep_calling(large))
        while (before := perf_counter()) < start + seconds or len(times) < 2:
            await client.call("size", small)
            times.append((perf_counter() - before) * 1e6)
        is_running = False
    return {
        "median": statistics.median(times),
        "p99": statistics.quantiles(times, n=100, method="inclusive")[-1],
        "bulk": moved * 8 / (perf_counter() - start) / 1e9,
    }


async def measure(report: Report, rounds: int, seconds: float, options: dict[str, Any]) -> None:
    server = rpc.Server()
    server.method(size)
    async with (
        server.listen("localhost", 0, **options) as listener,
        rpc.connect("localhost", listener.port, **options) as client,
    ):
        for number in range(rounds + 1):
            progress(f"round {number} of {rounds}" if number else "warming up")
            for load in dict.fromkeys(row.contender for row in report.rows):
                figures = await sample(client, load, seconds)
                for test in TESTS if number else ():
                    report.add(Row(test, load), figures[test])


def main() -> None:
    parser = make_parser(__doc__, rounds=5, seconds=0.5)
    parser.add_argument("--soft", action="store_true", help="use the soft device")
    arguments = parser.parse_args()
    options, setting = dict(arguments.qp), "The soft device"
    if arguments.soft:
        options["device"] = "soft"
    else:
        model_nic.switch_to_it(gbps=GBPS, copy_limit=8192)
        setting = f"The timed model NIC (no hardware) at {GBPS} Gb/s"
    report = Report(f"{setting}, one uvloop", TESTS, select(ROWS, arguments.only), [])
    uvloop.run(measure(report, arguments.rounds, arguments.seconds, options))
    if not arguments.soft and (alone := report.samples.get(Row("p99", "alone"))):
        limit = round(3 * statistics.median(alone) + PIECE_MICROSECONDS)
        report.targets = [Target(Row("p99", load), limit) for load in LOADS if load != "alone"]
    report.finish(arguments)


if __name__ == "__main__":
    main()
