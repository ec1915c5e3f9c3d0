"""A blocking call beside `run_coroutine_threadsafe`, on the untimed model NIC."""

import asyncio
import threading
from collections.abc import Callable
from functools import partial
from time import perf_counter

import model_nic
from harness.contenders import SMALL
from harness.report import Report, Row, Target, Test, make_parser
from harness.rounds import interleave

from aiordma import rpc, sync

OURS, BARE = Row("call", "sync"), Row("call", "run_coroutine_threadsafe")


async def echo(data: bytes) -> bytes:
    return data


def timed(call: Callable[[], object], count: int) -> float:
    start = perf_counter()
    for _ in range(count):
        call()
    return (perf_counter() - start) / count


def main() -> None:
    arguments = make_parser(__doc__, rounds=9, seconds=0.3).parse_args()
    model_nic.switch_to_it()
    tests = {"call": Test("64 B call from another thread")}
    report = Report("The model NIC (no hardware)", tests, [OURS, BARE], [Target(OURS, 1.2, BARE)])
    options = dict(arguments.qp)

    server = sync.rpc.Server()
    server.method(echo)
    client = sync.rpc.connect("localhost", server.listen("localhost", 0, **options).port, **options)

    async def connect() -> rpc.Client:
        async_server = rpc.Server()
        async_server.method(echo)
        listener = await async_server.listen("localhost", 0, **options)
        return await rpc.connect("localhost", listener.port, **options)

    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    bare = asyncio.run_coroutine_threadsafe(connect(), loop).result()
    calls = {
        OURS: lambda: client.call("echo", SMALL),
        BARE: lambda: asyncio.run_coroutine_threadsafe(bare.call("echo", SMALL), loop).result(),
    }
    interleave(report, {row: partial(timed, call) for row, call in calls.items()}, arguments)
    report.finish(arguments)


if __name__ == "__main__":
    main()
