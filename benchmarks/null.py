"""aiordma's own overhead: the verbs driver at native speed, on the untimed model NIC."""

import asyncio
import importlib
from contextlib import AsyncExitStack
from functools import partial
from time import perf_counter

import model_nic
from harness import layers
from harness.contenders import SMALL, Run, in_flight
from harness.report import Report, Row, Target, Test, make_parser, progress, select
from harness.rounds import interleave

import aiordma
from aiordma import QP, Access, Pages

PAIRS = 1024  # in one write_many
TIMER = 0.001
OURS = ["write-64-tasks", "write-1-task", "write_many-list", "write_many-pages"]
TESTS = {
    "time": Test("time per operation"),
    "round-trip": Test("64 B round trip, both ends on one loop"),
    "doorbells": Test("doorbells per operation", ""),
    "lateness": Test("lateness of a 1 ms timer, p99", "ms"),
}
FUTURE = Row("time", "future")
TIMES = [
    FUTURE,
    *(Row("time", name) for name in OURS),
    *(Row("round-trip", layer) for layer in ("qp", "messages", "rpc")),
]
ROWS = [*TIMES, *(Row(test, name) for test in ("doorbells", "lateness") for name in OURS)]
TARGETS = [
    Target(Row("time", "write-64-tasks"), 1.5, FUTURE),
    Target(Row("time", "write_many-list"), 0.2, FUTURE),
    Target(Row("time", "write_many-pages"), 0.2, FUTURE),
    *(Target(Row("lateness", name), 2) for name in OURS),
]


def bare_futures() -> Run:
    """The least that awaiting can cost: one callback a turn resolves every task's future."""
    loop = asyncio.get_running_loop()
    waiting: list[asyncio.Future[None]] = []

    def resolve() -> None:
        for future in waiting:
            future.set_result(None)
        waiting.clear()

    async def run(count: int) -> None:
        for _ in range(count):
            if not waiting:
                loop.call_soon(resolve)
            waiting.append(future := loop.create_future())
            await future

    return in_flight(run)


async def prepare(qp: QP) -> dict[str, Run]:
    await qp.connect(qp.address)
    size = len(SMALL)
    region = await qp.device.alloc(PAIRS * size, access=Access.REMOTE_WRITE)
    # Scattered, so that no two pairs could be merged into one request.
    here = range(0, len(region), size)
    there = here[::-1]
    pairs = [
        (region[i : i + size], region.remote[j : j + size])
        for i, j in zip(here, there, strict=True)
    ]
    pages = Pages(region, region.remote, local_offsets=here, remote_offsets=there, nbytes=size)

    async def writes(count: int) -> None:
        local, remote = pairs[0]
        for _ in range(count):
            await qp.write(local, remote)

    async def write_many(as_pages: bool, count: int) -> None:
        for _ in range(count // PAIRS):
            await qp.write_many(pages if as_pages else pairs)

    return {
        "future": bare_futures(),
        "write-64-tasks": in_flight(writes),
        "write-1-task": writes,
        "write_many-list": partial(write_many, False),
        "write_many-pages": partial(write_many, True),
    }


async def timed(run: Run, count: int) -> float:
    count += -count % PAIRS
    start = perf_counter()
    await run(count)
    return (perf_counter() - start) / count


async def lateness(run: Run, seconds: float) -> float:
    flood = asyncio.ensure_future(run(1 << 60))
    delays: list[float] = []
    for _ in range(max(1, round(seconds / TIMER))):
        start = perf_counter()
        await asyncio.sleep(TIMER)
        delays.append(perf_counter() - start - TIMER)
    if not flood.cancel():
        flood.result()
    await asyncio.wait([flood])
    return sorted(delays)[len(delays) * 99 // 100]


async def doorbells(run: Run, qp: QP) -> float:
    before, count = qp.stats().doorbells, 16 * PAIRS
    await run(count)
    return (qp.stats().doorbells - before) / count


def main() -> None:
    parser = make_parser(__doc__, rounds=9, seconds=0.3)
    parser.add_argument("--loop", choices=["asyncio", "uvloop"], default="uvloop")
    arguments = parser.parse_args()
    model_nic.switch_to_it()
    setting = f"The model NIC (no hardware), {arguments.loop}"
    report = Report(setting, TESTS, select(ROWS, arguments.only), TARGETS)

    async def open_qp() -> QP:
        device = await aiordma.open_device("model0")
        return await device.create_qp(**dict(arguments.qp))

    new_loop = importlib.import_module(arguments.loop).new_event_loop
    with asyncio.Runner(loop_factory=new_loop) as runner:
        qp = runner.run(open_qp())
        runs = runner.run(prepare(qp))
        tasks = AsyncExitStack()
        runs |= runner.run(layers.round_trips(qp.device, dict(arguments.qp), tasks))

        def measure(name: str, count: int) -> float:
            return runner.run(timed(runs[name], count))

        times = {row: partial(measure, row.contender) for row in report.rows if row in TIMES}
        interleave(report, times, arguments)
        progress("doorbells and timers")
        for row in report.rows * arguments.rounds:
            run = runs[row.contender]
            if row.test == "doorbells":
                report.add(row, runner.run(doorbells(run, qp)))
            elif row.test == "lateness":
                report.add(row, runner.run(lateness(run, arguments.seconds)) * 1e3)
        runner.run(tasks.aclose())
        runner.run(qp.device.aclose())
    report.finish(arguments)


if __name__ == "__main__":
    main()
