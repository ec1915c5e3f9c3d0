"""A broadcast to 8 receivers beside one to 1, on the timed model NIC with a link for each end."""

import argparse
import asyncio
import importlib
from contextlib import AsyncExitStack
from time import perf_counter

import humanfriendly
import model_nic
import numpy as np
from harness.report import Report, Row, Target, Test, make_parser, progress, select

from aiordma import Access, tensors
from aiordma._drivers import verbs_driver

RECEIVERS = {"1-receiver": 1, "8-receivers": 8}
SHARES = [1, 1, 1, 1, 4, 4, 4, 0]  # of a layer's bytes, for each of its tensors; 0 is a bias
LAYERS = 16
TESTS = {"time": Test("one send, to its end", "ms"), "link": Test("the same", "% of link")}
ROWS = [Row(test, contender) for test in TESTS for contender in RECEIVERS]
TARGETS = [Target(Row("time", "8-receivers"), 1.5, Row("time", "1-receiver"))]


def new_model(nbytes: int) -> dict[str, np.ndarray]:
    """The tensors overlap, a row apart, so that nine large models fit in one process."""
    rows = max(nbytes // LAYERS // sum(SHARES) // 4096, 1)
    memory = np.zeros((max(SHARES) * rows + LAYERS * len(SHARES), 4096), np.uint8)
    return {
        f"layers.{layer}.{number}": memory[layer * len(SHARES) + number :][: share * rows or 1]
        for layer in range(LAYERS)
        for number, share in enumerate(SHARES)
    }


async def measure(report: Report, contender: str, arguments: argparse.Namespace) -> None:
    options = dict(arguments.qp)
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        sender = await enter(tensors.listen_broadcast("127.47.0.1", 0, **options))
        ends = [sender] + [
            await enter(
                tensors.connect_broadcast(sender.host, sender.port, device=f"model{n}", **options)
            )
            for n in range(1, RECEIVERS[contender] + 1)
        ]
        models = [new_model(arguments.size) for _ in ends]
        weights, *copies = [
            await enter(tensors.register(end.device, model, access=Access.REMOTE_READ))
            for end, model in zip(ends, models, strict=True)
        ]
        for number in range(arguments.rounds + 1):
            models[0]["layers.0.0"][0, 0] = mark = number % 255 + 1
            receives = [end.recv(mine) for end, mine in zip(ends[1:], copies, strict=True)]
            start = perf_counter()
            result, *_ = await asyncio.gather(sender.send(weights), *receives)
            seconds = perf_counter() - start
            assert not result.failed
            assert all(model["layers.0.0"][0, 0] == mark for model in models)
            if number:
                report.add(Row("time", contender), seconds * 1e3)
                share = weights.nbytes * 8 / seconds / (arguments.gbps * 1e9)
                report.add(Row("link", contender), 100 * share)


def main() -> None:
    parser = make_parser(__doc__, rounds=5, seconds=0)
    parser.add_argument("--loop", choices=["asyncio", "uvloop"], default="uvloop")
    parser.add_argument("--gbps", type=int, default=100, help="of each link (100)")
    parser.add_argument(
        "--size", type=humanfriendly.parse_size, default="4GiB", help="of the model (4GiB)"
    )
    arguments = parser.parse_args()
    # DMA costs no CPU, so copy only the ends.
    model_nic.switch_to_it(gbps=arguments.gbps, devices=9, copy_limit=64)
    verbs_driver.routes_loopback = True  # or each device's address would stand for `localhost`
    setting = (
        f"The timed model NIC at {arguments.gbps} Gb/s (no hardware), every end on one "
        f"{arguments.loop} loop, {humanfriendly.format_size(arguments.size, binary=True)} in "
        f"{LAYERS * len(SHARES)} tensors"
    )
    report = Report(setting, TESTS, select(ROWS, arguments.only), TARGETS)
    with asyncio.Runner(
        loop_factory=importlib.import_module(arguments.loop).new_event_loop
    ) as runner:
        for contender in dict.fromkeys(row.contender for row in report.rows):
            progress(contender)
            runner.run(measure(report, contender, arguments))
    report.finish(arguments)


if __name__ == "__main__":
    main()
