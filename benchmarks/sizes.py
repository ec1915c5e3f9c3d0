"""Each layer at each size beside loopback TCP, with both ends on one uvloop, on the model NIC."""

import asyncio
from contextlib import AsyncExitStack
from functools import partial
from time import perf_counter

import model_nic
import uvloop
from harness import transfers
from harness.report import Report, Row, Target, Test, add_sizes_option, make_parser, select
from harness.rounds import interleave

SIZES = "64,2000,4KiB,5000,16KiB,48KiB,64KiB,100001,256KiB,300001,1MiB,4MiB,16MiB"
CONTENDERS = {
    "messages": transfers.over_messages,
    "sockets": transfers.over_sockets,
    "streams": transfers.over_streams,
    "tcp": transfers.over_tcp,
    "rpc": transfers.over_rpc,
    "tcp-calls": transfers.over_tcp_calls,
    "dask": transfers.over_dask,
    "dask-tcp": transfers.over_dask_tcp,
}
BESIDE = {"messages": "sockets", "streams": "tcp", "rpc": "tcp-calls", "dask": "dask-tcp"}


def limit_for(contender: str, size: int) -> float:
    return 1 / 3 if contender == "messages" else 1 / 2 if size >= 64 << 10 else 1


def main() -> None:
    parser = make_parser(__doc__, rounds=5, seconds=0.1)
    add_sizes_option(parser, SIZES)
    arguments = parser.parse_args()
    model_nic.switch_to_it()
    sizes = arguments.sizes
    rows = select([Row(name, one) for name in sizes for one in CONTENDERS], arguments.only)
    targets = [
        Target(Row(name, ours), limit_for(ours, size), Row(name, theirs))
        for ours, theirs in BESIDE.items()
        for name, size in sizes.items()
    ]
    tests = {name: Test(f"{size} bytes") for name, size in sizes.items()}
    report = Report("The model NIC (no hardware), one uvloop", tests, rows, targets)
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        stack = AsyncExitStack()
        names = {row.contender for row in rows}
        ways = {name: runner.run(CONTENDERS[name](stack)) for name in names}

        def measure(row: Row, count: int) -> float:
            start = perf_counter()
            runner.run(ways[row.contender](sizes[row.test], count))
            return (perf_counter() - start) / count

        interleave(report, {row: partial(measure, row) for row in rows}, arguments)
        runner.run(stack.aclose())
    report.finish(arguments)


if __name__ == "__main__":
    main()
