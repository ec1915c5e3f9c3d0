"""Mixed, verified traffic with cancellations and faults. Fails on wrong data, a hang or growth.

An operation is a completed work request on a QP, a message, a call, an item, a lease or a page.
"""

import argparse
import asyncio
import faulthandler
import importlib
import json
import logging
import random
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from harness.clients import ClientSession
from harness.report import describe_device, output_file, print_table, progress
from harness.service import serving
from harness.traffic import GRACE, HOST, SoakError, expect
from harness.usage import Sample, check_growth, take_sample

import aiordma

LAYERS = ["qp", "messages", "rpc", "service", "streams", "rails"]
HANG_SECONDS = 120
SAMPLES = 20  # at least, and one every SAMPLE_SECONDS
SAMPLE_SECONDS = 30


class Complaints(logging.Handler):
    """What the loop or aiordma could only log, such as an exception in a callback."""

    def __init__(self) -> None:
        super().__init__(logging.ERROR)
        self.first: str | None = None

    def emit(self, record: logging.LogRecord) -> None:
        self.first = self.first or self.format(record)


async def serve(hosts: list[str], device: str | None) -> None:
    """Serve until standard input ends."""
    logging.root.addHandler(complaints := Complaints())
    async with serving(hosts, device) as port:
        print(port, flush=True)
        await asyncio.to_thread(sys.stdin.read)
    expect(not complaints.first, f"an error was logged: {complaints.first}")


@asynccontextmanager
async def on_the_peer(hosts: list[str]) -> AsyncIterator[int]:
    command = "lab-peer", sys.executable, __file__, "--serve", ",".join(hosts)
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe)
    assert process.stdin is not None
    assert process.stdout is not None
    try:
        yield int(await process.stdout.readline())
    finally:
        process.stdin.close()
        await process.wait()
    expect(process.returncode == 0, "the server on the other host failed")


class Soak:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        self.device = ""
        self.done: Counter[str] = Counter()
        self.events: Counter[str] = Counter()
        self.samples: list[Sample] = []
        self.peer_samples: list[Sample] = []

    async def run(self) -> None:
        async with aiordma.open_device(self.arguments.device) as device:
            self.device = device.name
        self.hosts = self.arguments.peer or [HOST]
        server = on_the_peer(self.hosts) if self.arguments.peer else serving([HOST], self.device)
        async with (
            server as port,
            aiordma.rpc.connect(
                self.hosts[0], port, device=self.device, cancel_grace=GRACE
            ) as self.control,
        ):
            await self._run_epochs()
        check_growth(self.samples)
        if self.peer_samples:
            check_growth(self.peer_samples)

    async def _run_epochs(self) -> None:
        logging.root.addHandler(complaints := Complaints())
        start, epoch, sampled_share, sampled_seconds = time.monotonic(), 0, 0.0, 0.0
        while sampled_share < 1 or len(self.samples) < 4:
            await self._epoch(epoch := epoch + 1)
            expect(not complaints.first, f"an error was logged: {complaints.first}")
            seconds, operations = time.monotonic() - start, self.done.total()
            goal = self.arguments.operations
            share = operations / goal if goal else seconds / self.arguments.seconds
            if (
                share >= min(sampled_share + 1 / SAMPLES, 1)
                or seconds >= sampled_seconds + SAMPLE_SECONDS
            ):
                sampled_share, sampled_seconds = share, seconds
                self.samples.append(sample := take_sample(round(seconds), operations, self.device))
                progress(f"{min(share, 1):4.0%} {sample}")
                if self.arguments.peer:
                    theirs = await self.control.call("sample", *sample[:2], returns=Sample)
                    self.peer_samples.append(theirs)

    async def _epoch(self, number: int) -> None:
        """A session of each layer, side by side."""
        faulthandler.dump_traceback_later(2 * HANG_SECONDS, exit=True)  # if the loop itself sticks
        tasks = []
        for layer in self.arguments.only:
            seed = f"{self.arguments.seed} {number} {layer}"
            session = ClientSession(
                self.device, seed, self.done, self.events, self.hosts, self.control
            )
            tasks.append(asyncio.create_task(getattr(session, layer)(), name=layer))
        ended, stuck = await asyncio.wait(
            tasks, timeout=HANG_SECONDS, return_when=asyncio.FIRST_EXCEPTION
        )
        for task in ended:
            task.result()
        if stuck:
            for each in asyncio.all_tasks():
                each.print_stack(file=sys.stderr)
            raise SoakError(f"a session of {stuck.pop().get_name()} hangs")

    def report(self) -> None:
        arguments, total = self.arguments, self.done.total()
        print(f"{describe_device(self.device)}, {arguments.loop}, seed {arguments.seed}.\n")
        for samples in filter(None, (self.samples, self.peer_samples)):
            print_table(Sample._fields, [[f"{n:,}" for n in sample] for sample in samples])
            print()
        mix = [(kind, f"{n:,}", f"{n / total:.1%}") for kind, n in self.done.most_common()]
        print_table(("operations", "count", "share"), [*mix, ("all", f"{total:,}", "")])
        print("\nBesides:", ", ".join(f"{n:,} {kind}" for kind, n in sorted(self.events.items())))
        if arguments.json:
            samples = [sample._asdict() for sample in self.samples]
            saved = {"device": self.device, "seed": arguments.seed, "samples": samples}
            counts = {"operations": self.done, "events": self.events}
            arguments.json.write_text(json.dumps(saved | counts, indent=1))


def with_commas(text: str) -> list[str]:
    return text.split(",")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--seconds", type=float, default=60, help="how long to run (60)")
    length.add_argument("--operations", type=int, help="or how many to do")
    add = parser.add_argument
    add(
        "--seed", type=int, default=random.getrandbits(32), help="fixes the choices, not the timing"
    )
    add("--device", help="by default AIORDMA_DEVICE")
    add("--loop", choices=["asyncio", "uvloop"], default="uvloop")
    add("--peer", type=with_commas, metavar="HOSTS", help="serve on the lab's second host, there")
    add("--serve", type=with_commas, help=argparse.SUPPRESS)
    add("--only", type=with_commas, default=LAYERS, help=",".join(LAYERS))
    add("--json", type=output_file, metavar="PATH", help="save the samples here")
    arguments = parser.parse_args()
    if not set(arguments.only) <= set(LAYERS) or arguments.seconds <= 0:
        parser.error(f"--only takes {', '.join(LAYERS)}, and --seconds a positive number")
    run = importlib.import_module(arguments.loop).run
    if arguments.serve:
        run(serve(arguments.serve, arguments.device))
        return
    progress(f"seed {arguments.seed}")
    soak = Soak(arguments)
    try:
        run(soak.run())
    finally:
        if soak.device:
            soak.report()
    print("\nPassed: no wrong data, no hang and no growth.")


if __name__ == "__main__":
    main()
