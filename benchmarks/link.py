"""How much of a link a stream of messages fills, on the timed model NIC.

Each end has a loop on a thread of its own, as pinning takes each host's CPU. The two share the GIL.
"""

import asyncio
import concurrent.futures
import threading
from contextlib import AsyncExitStack
from functools import partial
from time import perf_counter
from typing import Any

import humanfriendly
import model_nic
import uvloop
from harness.report import Report, Row, Target, Test, make_parser, select
from harness.rounds import interleave

from aiordma import Access, messages

SIZES = "64,4KiB,16KiB,64KiB,256KiB,1MiB,4MiB,16MiB"
KINDS = "registered", "plain"


class End:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.stack = AsyncExitStack()
        self.buffers: dict[str, Any] = {}

    def start(self, coroutine: Any) -> concurrent.futures.Future[Any]:
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop)

    async def enter(self, opening: Any) -> Any:
        return await self.stack.enter_async_context(opening)

    async def prepare(self, opening: Any, nbytes: int) -> None:
        self.conn = await self.enter(opening)
        self.buffers["registered"] = await self.conn.device.alloc(nbytes, access=Access.REMOTE_READ)
        self.buffers["plain"] = memoryview(bytearray(nbytes))

    async def repeat(self, method: str, kind: str, size: int, count: int) -> None:
        call, buffer = getattr(self.conn, method), self.buffers[kind][:size]
        for _ in range(count):
            await call(buffer)


def new_loop() -> asyncio.AbstractEventLoop:
    loop = uvloop.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def main() -> None:
    parser = make_parser(__doc__, rounds=5, seconds=0.2)
    parser.add_argument("--gbps", type=int, default=100)
    parser.add_argument("--sizes", default=SIZES, help="with commas between")
    parser.add_argument("--one-loop", action="store_true", help="put both ends on one thread")
    arguments = parser.parse_args()
    model_nic.switch_to_it(gbps=arguments.gbps, copy_limit=8192)
    sizes = {name: humanfriendly.parse_size(name) for name in arguments.sizes.split(",")}
    rows = select([Row(name, kind) for name in sizes for kind in KINDS], arguments.only)
    tests = {name: Test(f"{size} bytes") for name, size in sizes.items()}
    tests |= {f"{name} share": Test(f"{name}, share of the link", "%") for name in sizes}
    derived = [Row(f"{test} share", kind) for test, kind in rows]
    targets = [Target(Row("16MiB share", "plain"), 70, at_least=True)]
    if arguments.gbps >= 400:
        large = [name for name, size in sizes.items() if size >= 1 << 20]
        targets = [Target(Row(f"{name} share", "registered"), 90, at_least=True) for name in large]
    setting = f"The timed model NIC (no hardware) at {arguments.gbps} Gb/s, uvloop"
    report = Report(setting, tests, rows + derived, targets)

    sender = End(new_loop())
    receiver = End(sender.loop if arguments.one_loop else new_loop())
    options, largest = dict(arguments.qp), max(sizes.values())
    listening = messages.listen("localhost", 0, **options)
    listener = receiver.start(receiver.enter(listening)).result()
    connecting = messages.connect(listener.host, listener.port, **options)
    sender.start(sender.prepare(connecting, largest)).result()
    receiver.start(receiver.prepare(listener.accept(), largest)).result()

    def measure(row: Row, count: int) -> float:
        work = row.contender, sizes[row.test], count
        start = perf_counter()
        receiving = receiver.start(receiver.repeat("recv_into", *work))
        sender.start(sender.repeat("send", *work)).result()
        receiving.result()
        return (perf_counter() - start) / count

    interleave(report, {row: partial(measure, row) for row in rows}, arguments)
    for row in rows:
        on_the_link = sizes[row.test] * 8 / arguments.gbps / 1e3
        for microseconds in report.samples[row]:
            report.add(Row(f"{row.test} share", row.contender), 100 * on_the_link / microseconds)
    for end in sender, receiver:
        end.start(end.stack.aclose()).result()
    report.finish(arguments)


if __name__ == "__main__":
    main()
