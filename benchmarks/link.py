"""How much of a link a stream of messages fills, on the timed model NIC.

Both ends are on one loop, so one core does the copying and pinning of two hosts.
"""

import asyncio
from contextlib import AsyncExitStack
from functools import partial
from time import perf_counter
from typing import Any

import model_nic
import uvloop
from harness.report import Report, Row, Target, Test, add_sizes_option, make_parser, select
from harness.rounds import interleave

from aiordma import Access, Region, messages

SIZES = "64,4KiB,16KiB,64KiB,256KiB,1MiB,4MiB,16MiB,64MiB"
KINDS = "registered", "plain"


class End:
    def __init__(self, conn: messages.Connection, region: Region) -> None:
        self.conn = conn
        self.buffers: dict[str, Any] = {
            "registered": region,
            "plain": memoryview(bytearray(len(region))),
        }

    async def repeat(self, method: str, kind: str, size: int, count: int) -> None:
        call, buffer = getattr(self.conn, method), self.buffers[kind][:size]
        for _ in range(count):
            await call(buffer)


async def connect(stack: AsyncExitStack, nbytes: int, options: dict[str, Any]) -> list[End]:
    async with messages.listen("localhost", 0, **options) as listener:
        conns = [
            await stack.enter_async_context(opening)
            for opening in (
                messages.connect("localhost", listener.port, **options),
                listener.accept(),
            )
        ]
    return [End(one, await one.device.alloc(nbytes, access=Access.REMOTE_READ)) for one in conns]


async def stream(sender: End, receiver: End, kind: str, size: int, count: int) -> float:
    start = perf_counter()
    await asyncio.gather(
        sender.repeat("send", kind, size, count), receiver.repeat("recv_into", kind, size, count)
    )
    return (perf_counter() - start) / count


def main() -> None:
    parser = make_parser(__doc__, rounds=5, seconds=0.2)
    parser.add_argument("--gbps", type=int, default=100)
    add_sizes_option(parser, SIZES)
    arguments = parser.parse_args()
    model_nic.switch_to_it(gbps=arguments.gbps, copy_limit=8192)
    sizes = arguments.sizes
    rows = select([Row(name, kind) for name in sizes for kind in KINDS], arguments.only)
    tests = {name: Test(f"{size} bytes") for name, size in sizes.items()}
    tests |= {f"{name} share": Test(f"{name}, share of the link", "%") for name in sizes}
    derived = [Row(f"{test} share", kind) for test, kind in rows]
    targets = [Target(Row("16MiB share", "plain"), 70, at_least=True)]
    if arguments.gbps >= 400:
        large = [name for name, size in sizes.items() if size >= 1 << 20]
        targets = [Target(Row(f"{name} share", "registered"), 90, at_least=True) for name in large]
    setting = f"The timed model NIC (no hardware) at {arguments.gbps} Gb/s, one uvloop"
    report = Report(setting, tests, rows + derived, targets)

    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        stack = AsyncExitStack()
        sender, receiver = runner.run(connect(stack, max(sizes.values()), dict(arguments.qp)))

        def measure(row: Row, count: int) -> float:
            return runner.run(stream(sender, receiver, row.contender, sizes[row.test], count))

        interleave(report, {row: partial(measure, row) for row in rows}, arguments)
        runner.run(stack.aclose())
    for row in rows:
        on_the_link = sizes[row.test] * 8 / arguments.gbps / 1e3
        for microseconds in report.samples[row]:
            report.add(Row(f"{row.test} share", row.contender), 100 * on_the_link / microseconds)
    report.finish(arguments)


if __name__ == "__main__":
    main()
