"""How late a 1 ms timer is while the control path and pinning are busy, on the timed model NIC."""

import asyncio
import gc
import importlib
import random
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from time import perf_counter

import model_nic
from harness.report import Report, Row, Target, Test, make_parser, progress, select

import aiordma
from aiordma import Access, rpc
from aiordma.testing import connected_pair

TIMER = 0.001
CLIENTS = 100
HANGING_PORT = 7
HANG_SECONDS = 10
TESTS = {
    "p99": Test("lateness of a 1 ms timer, p99", "ms"),
    "worst": Test("lateness of a 1 ms timer, worst", "ms"),
}

Work = Callable[[], Awaitable[object]]


async def idle(stack: AsyncExitStack) -> Work:
    """What the host itself does to a timer."""
    return lambda: asyncio.sleep(0.3)


async def clients(stack: AsyncExitStack) -> Work:
    """Every control verb takes 5 ms. Half the clients call and close, a quarter are cancelled at
    a random moment, and a quarter are cancelled in a connect that hangs."""

    async def ping() -> None:
        pass

    async def call(port: int, seconds: float | None) -> None:
        try:
            async with (
                asyncio.timeout(seconds),
                rpc.connect("localhost", port, connect_timeout=None) as client,
            ):
                await client.call("ping")
        except TimeoutError:
            pass

    async def work() -> None:
        model_nic.configure(control_delay_ms=5, hang_port=HANGING_PORT, hang_seconds=HANG_SECONDS)
        async with server.listen("localhost", 0) as listener, asyncio.TaskGroup() as tasks:
            for _ in range(CLIENTS // 4):
                tasks.create_task(call(listener.port, None))
                tasks.create_task(call(listener.port, None))
                tasks.create_task(call(listener.port, random.uniform(0, 3)))
                tasks.create_task(call(HANGING_PORT, 3))

    server = rpc.Server()
    server.method(ping)
    stack.callback(model_nic.configure, control_delay_ms=0, hang_seconds=0)
    return work


async def allocations(stack: AsyncExitStack) -> Work:
    """100 regions of 3 MiB are allocated at once, and closed at once."""
    device = await stack.enter_async_context(aiordma.open_device())

    async def work() -> None:
        regions = await asyncio.gather(*(device.alloc(3 << 20) for _ in range(100)))
        await asyncio.gather(*(region.aclose() for region in regions))
        stack.callback(regions.clear)  # freeing the pages is the caller's cost

    return work


async def small_buffers(stack: AsyncExitStack) -> Work:
    """`read_many` into 30,000 bytearrays."""
    a, b = await stack.enter_async_context(connected_pair())
    region = await b.device.alloc(64, access=Access.REMOTE_READ)
    pairs = [(bytearray(64), region.remote) for _ in range(30_000)]
    return lambda: a.read_many(pairs)


async def large_buffer(stack: AsyncExitStack) -> Work:
    """Reads into an unregistered buffer of 1 GiB, which is pinned and unpinned for each."""
    a, b = await stack.enter_async_context(connected_pair())
    region = await b.device.alloc("1GiB", access=Access.REMOTE_READ)
    buffer = bytearray(len(region))

    async def work() -> None:
        for _ in range(2):
            await a.read(buffer, region.remote)

    return work


SCENES = {
    "idle": idle,
    "clients": clients,
    "allocations": allocations,
    "small-buffers": small_buffers,
    "large-buffer": large_buffer,
}
ROWS = [Row(test, scene) for scene in SCENES for test in TESTS]
TARGETS = [
    Target(Row("p99", "clients"), 2),
    *(Target(Row("worst", name), 5) for name in ("allocations", "small-buffers", "large-buffer")),
]


async def lateness(scene: str) -> list[float]:
    """Of each tick while the scene's work runs, in ms and in rising order."""
    async with AsyncExitStack() as stack:
        # Freeing the scene's buffers, and collecting among its objects, are the caller's costs.
        start_work = await SCENES[scene](stack)
        gc.collect()
        gc.freeze()
        stack.callback(gc.unfreeze)
        work = asyncio.ensure_future(start_work())
        delays = []
        while not work.done():
            start = perf_counter()
            await asyncio.sleep(TIMER)
            delays.append(max(perf_counter() - start - TIMER, 0) * 1e3)
        await work
    return sorted(delays)


def main() -> None:
    parser = make_parser(__doc__, rounds=5, seconds=0)
    parser.add_argument("--loop", choices=["asyncio", "uvloop"], default="uvloop")
    arguments = parser.parse_args()
    model_nic.switch_to_it(gbps=100, copy_limit=8192)
    setting = f"The timed model NIC (no hardware), {arguments.loop}"
    report = Report(setting, TESTS, select(ROWS, arguments.only), TARGETS)
    with asyncio.Runner(
        loop_factory=importlib.import_module(arguments.loop).new_event_loop
    ) as runner:
        for scene in dict.fromkeys(row.contender for row in report.rows):
            progress(scene)
            for _ in range(arguments.rounds):
                delays = runner.run(lateness(scene))
                report.add(Row("p99", scene), delays[len(delays) * 99 // 100])
                report.add(Row("worst", scene), delays[-1])
    report.finish(arguments)


if __name__ == "__main__":
    main()
