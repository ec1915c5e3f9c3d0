"""What each of RPC's options adds to a 64 B call, with both ends on the untimed model NIC."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from time import perf_counter
from typing import Any

import model_nic
import uvloop
from harness.contenders import SMALL
from harness.report import Report, Row, Target, Test, make_parser, select
from harness.rounds import interleave

from aiordma import rpc


async def echo(data: bytes) -> bytes:
    return data


async def nothing(call: rpc.Call, proceed: rpc.Proceed) -> Any:
    return await proceed()


COUNTED, INTERCEPTED = {"count_calls": True}, {"interceptors": [nothing]}
# The keywords for each step of a contender.
CONTENDERS: dict[str, dict[str, dict[str, Any]]] = {
    "plain": {},
    "counted": {"listen": COUNTED, "connect": COUNTED},
    "reconnect": {"connect": {"reconnect": True}},
    "metadata": {"call": {"metadata": {"user": "ada"}}},
    "timeout": {"call": {"timeout": 60}},
    "interceptors": {"server": INTERCEPTED, "connect": INTERCEPTED},
}
TESTS = {"call": Test("64 B call, both ends on one loop")}
ROWS = [Row("call", name) for name in CONTENDERS]
TARGETS = [Target(Row("call", "counted"), 1.1, Row("call", "plain"))]


async def prepare(
    name: str, options: dict[str, Any], stack: AsyncExitStack
) -> Callable[[int], Awaitable[float]]:
    keywords = {"server": {}, "listen": {}, "connect": {}, "call": {}} | CONTENDERS[name]
    server = rpc.Server(**keywords["server"])
    server.method(echo)
    listening = server.listen("localhost", 0, **options, **keywords["listen"])
    listener = await stack.enter_async_context(listening)
    connecting = rpc.connect("localhost", listener.port, **options, **keywords["connect"])
    call = partial((await stack.enter_async_context(connecting)).call, **keywords["call"])

    async def timed(count: int) -> float:
        start = perf_counter()
        for _ in range(count):
            await call("echo", SMALL)
        return (perf_counter() - start) / count

    return timed


def main() -> None:
    arguments = make_parser(__doc__, rounds=9, seconds=0.3).parse_args()
    model_nic.switch_to_it()
    setting = "The model NIC (no hardware), uvloop"
    report = Report(setting, TESTS, select(ROWS, arguments.only), TARGETS)
    stack = AsyncExitStack()
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        options = dict(arguments.qp)
        runs = {row: runner.run(prepare(row.contender, options, stack)) for row in report.rows}

        def measure(row: Row, count: int) -> float:
            return runner.run(runs[row](count))

        interleave(report, {row: partial(measure, row) for row in runs}, arguments)
        runner.run(stack.aclose())
    report.finish(arguments)


if __name__ == "__main__":
    main()
