"""`aiordma.tensors` on the 400 Gb/s model NIC: scattered pages, and state dicts of two sizes."""

import argparse
import asyncio
import gc
import importlib
import tracemalloc
from time import perf_counter
from typing import Any

import model_nic
import numpy as np
from harness.report import Report, Row, Target, Test, make_parser, progress, select

from aiordma import Access, rpc, tensors
from aiordma.testing import connected_pair

GBPS = 400
TIMER = 0.001
PAGE_SIZES = {"1k": 1 << 10, "8k": 8 << 10, "64k": 64 << 10}
LAYERS = {"1-layer": 1, "50-layers": 50}
POOL_BYTES = 256 << 20  # at each end. More pages than fit in it are drawn again
DICTS = {"small": 10, "large": 1}  # as divisors of --tensors
SHAPES = [(64, 64), (256, 64), (64, 256), (64,), (256,), ()]
TESTS = {
    **{name: Test(f"push of {name} pages, with planning", "% of link") for name in PAGE_SIZES},
    "time": Test("register, call, pull and close, for each tensor"),
    "stall": Test("lateness of a 1 ms timer meanwhile, worst", "ms"),
    "allocated": Test("peak of allocated memory", "% of the tensors"),
}
ROWS = [
    *(Row(test, layers) for test in PAGE_SIZES for layers in LAYERS),
    *(Row(test, size) for test in ("time", "stall", "allocated") for size in DICTS),
]
TARGETS = [
    *(
        Target(Row(test, layers), share, at_least=True)
        for test, share in zip(PAGE_SIZES, (23, 80, 92), strict=True)
        for layers in LAYERS
    ),
    Target(Row("time", "large"), 1.25, Row("time", "small")),
    Target(Row("stall", "large"), 5),
]


async def push_pages(report: Report, row: Row, arguments: argparse.Namespace) -> None:
    page, layers = PAGE_SIZES[row.test], LAYERS[row.contender]
    pool_pages, count = POOL_BYTES // page // layers, max(arguments.pages // layers, 1)
    source, target = (np.zeros((layers, pool_pages, page), np.uint8) for _ in range(2))
    source[:, :, 0] = np.arange(pool_pages) % 251 + 1
    random = np.random.default_rng(0)
    async with (
        connected_pair(**dict(arguments.qp)) as (a, b),
        tensors.register(a.device, list(source)) as mine,
        tensors.register(b.device, list(target), access=Access.REMOTE_WRITE) as theirs,
    ):
        remote = theirs.remote
        for number in range(arguments.rounds + 1):
            here, there = random.integers(pool_pages, size=(2, count))
            start = perf_counter()
            await mine.pages(here).push(a, remote.pages(there))
            seconds = perf_counter() - start
            assert (target[:, there[-1], 0] == source[:, here[-1], 0]).all()
            if number:
                report.add(row, 100 * count * layers * page * 8 / seconds / (GBPS * 1e9))


async def move_dict(trained: dict[str, Any], served: dict[str, Any]) -> tuple[float, float]:
    """The seconds that it took, and the worst lateness of a timer meanwhile."""

    async def load(theirs: tensors.RemoteTensorSet) -> None:
        connection = rpc.current_connection()
        async with tensors.register(connection.device, served) as mine:
            await mine.pull(connection, theirs)

    async def move() -> float:
        start = perf_counter()
        async with tensors.register(client.device, trained, access=Access.REMOTE_READ) as weights:
            await client.call("load", weights.remote)
        return perf_counter() - start

    server, worst = rpc.Server(), 0.0
    server.method(load)
    async with (
        server.listen("localhost", 0) as listener,
        rpc.connect("localhost", listener.port) as client,
    ):
        moving = asyncio.ensure_future(move())
        while not moving.done():
            start = perf_counter()
            await asyncio.sleep(TIMER)
            worst = max(worst, perf_counter() - start - TIMER)
        return await moving, worst


async def state_dict(report: Report, size: str, arguments: argparse.Namespace) -> None:
    count = max(arguments.tensors // DICTS[size], 1)
    library = importlib.import_module(arguments.library)
    trained, served = (
        {
            f"model.layers.{n // 10}.block.{n % 10}.weight": make(SHAPES[n % len(SHAPES)])
            for n in range(count)
        }
        for make in (library.ones, library.zeros)
    )
    gc.collect()
    gc.freeze()  # or a full collection of the program's own objects would count as our stall
    for number in range(arguments.rounds + 1):
        seconds, worst = await move_dict(trained, served)
        if number:
            report.add(Row("time", size), seconds / count * 1e6)
            report.add(Row("stall", size), worst * 1e3)
    assert all(tensor.reshape(-1)[0] == 1 for tensor in served.values() if tensor.nbytes <= 64)
    tracemalloc.start()
    await move_dict(trained, served)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    report.add(Row("allocated", size), 100 * peak / sum(one.nbytes for one in trained.values()))


def main() -> None:
    parser = make_parser(__doc__, rounds=5, seconds=0)
    parser.add_argument("--loop", choices=["asyncio", "uvloop"], default="uvloop")
    parser.add_argument("--library", choices=["numpy", "torch"], default="numpy")
    parser.add_argument("--pages", type=int, default=250_000, help="in each push (250000)")
    parser.add_argument("--tensors", type=int, default=10_000, help="in the large dict (10000)")
    arguments = parser.parse_args()
    model_nic.switch_to_it(gbps=GBPS, copy_limit=64)  # DMA costs no CPU, so copy only the ends
    setting = (
        f"The timed model NIC at {GBPS} Gb/s (no hardware), {arguments.loop}, {arguments.pages} "
        f"pages, {arguments.tensors} {arguments.library} tensors and a tenth as many"
    )
    report = Report(setting, TESTS, select(ROWS, arguments.only), TARGETS)
    with asyncio.Runner(
        loop_factory=importlib.import_module(arguments.loop).new_event_loop
    ) as runner:
        for row in report.rows:
            if row.test in PAGE_SIZES:
                progress(f"{row.test} {row.contender}")
                runner.run(push_pages(report, row, arguments))
        for size in DICTS:
            if any(row.contender == size for row in report.rows):
                progress(size)
                runner.run(state_dict(report, size, arguments))
    report.finish(arguments)


if __name__ == "__main__":
    main()
