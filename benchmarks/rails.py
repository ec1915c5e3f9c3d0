"""Rails on the 400 Gb/s model NIC: eight, eight with a slow one, and one beside a connection."""

import argparse
import asyncio
import importlib
from contextlib import AsyncExitStack
from time import perf_counter
from typing import Any

import humanfriendly
import model_nic
import numpy as np
from harness.report import Report, Row, Target, Test, make_parser, progress, select

from aiordma import Access, messages, tensors

GBPS = 400
RATES = {"eight": [GBPS] * 8, "slow": [GBPS / 4] + [GBPS] * 7, "one": [GBPS], "plain": [GBPS]}
TENSOR_BYTES = 32 << 20
POOL_TENSORS = 4  # a transfer names them again and again, as the model does not copy their bulk
KINDS = ("pull", "push")
TESTS = {
    "eight": Test("eight rails", "% of their sum"),
    "slow": Test("eight rails, one at a quarter of the rate", "% of their sum"),
    "one": Test("one rail", "% of link"),
    "plain": Test("a message connection", "% of link"),
}
ROWS = [Row(test, kind) for test in TESTS for kind in KINDS]
TARGETS = [
    *(Target(Row("eight", kind), 90, at_least=True) for kind in KINDS),
    *(Target(Row("slow", kind), 85, at_least=True) for kind in KINDS),
    *(Target(Row("plain", kind), 1.05, Row("one", kind)) for kind in KINDS),
]


async def connect(stack: AsyncExitStack, test: str, options: dict[str, Any]) -> tuple[Any, ...]:
    """One end, and the devices of both."""
    enter = stack.enter_async_context
    hosts = [f"127.47.0.{n + 1}" for n in range(len(RATES[test]))]
    if test == "plain":
        listener = await enter(messages.listen(hosts[0], 0, **options))
        plain = await enter(messages.connect(hosts[0], listener.port, **options))
        return plain, plain.device, (await enter(listener.accept())).device
    server = await enter(tensors.listen_rails(hosts, 0, **options))
    rails = await enter(tensors.connect_rails(hosts, server.port, **options))
    return rails, rails.devices, (await enter(server.accept())).devices


async def measure(report: Report, test: str, arguments: argparse.Namespace) -> None:
    model_nic.configure(first_gbps=RATES[test][0])
    here, there = (np.zeros((2 * POOL_TENSORS, TENSOR_BYTES), np.uint8) for _ in range(2))
    pages = 2 * (np.arange(max(arguments.size // TENSOR_BYTES, 1)) % POOL_TENSORS)  # none adjacent
    async with AsyncExitStack() as stack:
        link, ours, theirs = await connect(stack, test, dict(arguments.qp))
        access = Access.REMOTE_READ | Access.REMOTE_WRITE
        mine = await stack.enter_async_context(tensors.register(ours, [here]))
        others = await stack.enter_async_context(tensors.register(theirs, [there], access=access))
        local, remote = mine.pages(pages), others.remote.pages(pages)
        for kind in [row.contender for row in report.rows if row.test == test]:
            source, target = (there, here) if kind == "pull" else (here, there)
            for number in range(arguments.rounds + 1):
                source[:, 0], target[:, 0] = number % 255 + 1, 0
                start = perf_counter()
                await getattr(local, kind)(link, remote)
                seconds = perf_counter() - start
                assert (target[pages, 0] == source[pages, 0]).all()
                if number:
                    gbps = local.nbytes * 8 / seconds / 1e9
                    report.add(Row(test, kind), 100 * gbps / sum(RATES[test]))


def main() -> None:
    parser = make_parser(__doc__, rounds=21, seconds=0)
    parser.add_argument("--loop", choices=["asyncio", "uvloop"], default="uvloop")
    parser.add_argument(
        "--size", type=humanfriendly.parse_size, default="4GiB", help="of each transfer (4GiB)"
    )
    arguments = parser.parse_args()
    model_nic.switch_to_it(gbps=GBPS, devices=8, copy_limit=64)  # DMA costs no CPU
    setting = (
        f"The timed model NIC at {GBPS} Gb/s (no hardware), {arguments.loop}, both ends on one "
        f"loop, transfers of {arguments.size >> 20} MiB in runs of {TENSOR_BYTES >> 20} MiB"
    )
    report = Report(setting, TESTS, select(ROWS, arguments.only), TARGETS)
    with asyncio.Runner(
        loop_factory=importlib.import_module(arguments.loop).new_event_loop
    ) as runner:
        for test in dict.fromkeys(row.test for row in report.rows):
            progress(test)
            runner.run(measure(report, test, arguments))
    report.finish(arguments)


if __name__ == "__main__":
    main()
