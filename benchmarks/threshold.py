"""Where a message is better read than copied, on the timed model NIC.

It times a round trip with `copy_limit` set to copy everything, and to copy nothing. In a round trip
the ends take turns, so both can be on one loop.
"""

import asyncio
from contextlib import AsyncExitStack
from functools import partial
from time import perf_counter

import model_nic
import uvloop
from harness.report import Report, Row, Target, Test, add_sizes_option, make_parser, select
from harness.rounds import interleave

from aiordma import messages

SIZES = "16KiB,64KiB,128KiB,256KiB,512KiB,1MiB,2MiB,4MiB"
COPY_LIMITS = {"copy": 1 << 30, "read": 0}


async def echoing(copy_limit: int, stack: AsyncExitStack) -> messages.Connection:
    async with messages.listen("localhost", 0, copy_limit=copy_limit) as listener:
        connecting = messages.connect("localhost", listener.port, copy_limit=copy_limit)
        near = await stack.enter_async_context(connecting)
        far = await stack.enter_async_context(listener.accept())

    async def echo() -> None:
        async for data in far:
            await far.send(data)

    stack.callback(asyncio.create_task(echo()).cancel)
    return near


async def round_trips(conn: messages.Connection, size: int, count: int) -> float:
    data = b"x" * size
    start = perf_counter()
    for _ in range(count):
        await conn.send(data)
        await conn.recv()
    return (perf_counter() - start) / count


def main() -> None:
    parser = make_parser(__doc__, rounds=5, seconds=0.1)
    parser.add_argument("--gbps", type=int, default=100)
    add_sizes_option(parser, SIZES)
    arguments = parser.parse_args()
    model_nic.switch_to_it(gbps=arguments.gbps, copy_limit=8192)
    sizes = arguments.sizes
    rows = select([Row(name, way) for name in sizes for way in COPY_LIMITS], arguments.only)
    tests = {name: Test(f"{name} round trip") for name in sizes}
    targets = [Target(Row(name, "copy"), 1, Row(name, "read")) for name in sizes]
    setting = f"The timed model NIC (no hardware) at {arguments.gbps} Gb/s, one uvloop"
    report = Report(setting, tests, rows, targets)
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        stack = AsyncExitStack()
        ends = {way: runner.run(echoing(limit, stack)) for way, limit in COPY_LIMITS.items()}

        def measure(row: Row, count: int) -> float:
            return runner.run(round_trips(ends[row.contender], sizes[row.test], count))

        interleave(report, {row: partial(measure, row) for row in rows}, arguments)
        runner.run(stack.aclose())
    report.finish(arguments)


if __name__ == "__main__":
    main()
