"""The soak's sessions: connect, exchange verified traffic with cancellations, close or break."""

import asyncio
import random
from collections import Counter
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, Final

import aiordma
import aiordma.messages
import aiordma.rpc
from aiordma import QP, Access, ClosedError, ConnectionLostError, Pages, PeerClosedError, Region

Job = Coroutine[Any, Any, Any]
HOST = "127.0.0.1"
NOISE = random.Random(0).randbytes(1 << 20)  # the same in the server's process
END = b""
CANCELLED: Final = object()
CANCEL_ODDS = 0.03
BREAK_ODDS = 0.2
WINDOW = 16 << 10
PAGE = 256
# A cancellation that outlasts its grace rightly breaks the QP, and an emulated guest can stall.
GRACE = 60.0


class SoakError(Exception):
    """A promise was broken."""


def expect(holds: object, otherwise: str) -> None:
    if not holds:
        raise SoakError(otherwise)


def numbered(number: int, largest: int) -> bytes:
    """A message that its first 8 bytes determine. Most are small; one in 16 has any size."""
    mixed = number * 0x9E3779B97F4A7C15 >> 20
    size = (mixed >> 4) % (200 if mixed % 16 else largest - 8)
    start = mixed % (len(NOISE) - size)
    return number.to_bytes(8) + NOISE[start : start + size]


class Session:
    """`done` counts what completed, and `events` the rest: cancelled work is not an operation."""

    def __init__(self, device: str, seed: str, done: Counter[str], events: Counter[str]) -> None:
        self.options: dict[str, Any] = {"device": device, "cancel_grace": GRACE}
        self.random = random.Random(seed)
        self.steps = self.random.choice([1, 10, 100, 200])
        self.done = done
        self.events = events

    async def qp(self) -> None:
        self.options["send_depth"] = self.random.choice([4, 128, 128])
        access = Access.REMOTE_READ | Access.REMOTE_WRITE | Access.REMOTE_ATOMIC
        async with (
            aiordma.listen(HOST, 0, **self.options) as listener,
            aiordma.connect(HOST, listener.port, **self.options) as a,
            listener.accept() as b,
        ):
            regions = [await b.device.alloc(WINDOW, access=access) for _ in range(4)]
            jobs = [
                *self._stream("sends", a, b, 4096),
                *self._stream("sends", b, a, 4096),
                self._copies(a, regions[0]),
                self._copies(a, regions[1]),
                self._batches(a, regions[2]),
                self._atomics(a, regions[3]),
            ]
            # Work that meets a QP's end fails in several ways, as the NIC pleases.
            await self._run(jobs, [a.abort, b.abort], (aiordma.RdmaError,))

    async def messages(self) -> None:
        async with (
            aiordma.messages.listen(HOST, 0, **self.options) as listener,
            aiordma.messages.connect(HOST, listener.port, **self.options) as a,
            listener.accept() as b,
        ):
            jobs = [*self._stream("messages", a, b, 256 << 10), *self._stream("messages", b, a, 99)]
            await self._run(jobs, [a.abort, b.abort])

    async def rpc(self) -> None:
        server = aiordma.rpc.Server()

        @server.method
        async def reverse(data: bytes) -> bytes:
            if len(data) % 2:
                await asyncio.sleep(0)  # so that answers overtake each other
            return data[::-1]

        async def calls() -> None:
            for _ in range(self.steps):
                data = numbered(self.random.getrandbits(32), 128 << 10)
                answer = await self._attempt("calls", client.call("reverse", data))
                expect(answer is CANCELLED or answer == data[::-1], "a call got a wrong answer")

        async with (
            server.listen(HOST, 0, **self.options) as listener,
            aiordma.rpc.connect(HOST, listener.port, **self.options) as client,
        ):
            await self._run([calls() for _ in range(4)], [client.abort, listener.abort])

    async def _run(
        self,
        jobs: Iterable[Job],
        aborts: list[Callable[[], None]],
        endings: tuple[type[Exception], ...] = (ClosedError, ConnectionLostError, PeerClosedError),
    ) -> None:
        """Sometimes one end is aborted under the jobs. They must all end, whatever happens."""
        is_broken = False

        async def guarded(job: Job) -> None:
            try:
                await job
            except endings:
                if not is_broken:
                    raise

        self.events["connections"] += 1
        async with asyncio.TaskGroup() as tasks:
            for job in jobs:
                tasks.create_task(guarded(job))
            if self.random.random() < BREAK_ODDS:
                await self._turns(2 * self.steps)
                is_broken = True
                self.events["aborted connections"] += 1
                self.random.choice(aborts)()

    async def _turns(self, most: int) -> None:
        for _ in range(self.random.randint(0, most)):
            await asyncio.sleep(0)

    async def _attempt(
        self, kind: str | None, job: Job, count: int = 1, odds: float = CANCEL_ODDS
    ) -> Any:
        """Its result, or `CANCELLED`."""
        if self.random.random() >= odds:
            result = await job
        else:
            task = asyncio.ensure_future(job)
            await self._turns(self.random.choice([3, 3, 30]))
            task.cancel()
            await asyncio.wait([task])
            if task.cancelled():
                self.events["cancellations"] += 1
                return CANCELLED
            result = task.result()
        if kind:
            self.done[kind] += count
        return result

    def _noise(self, nbytes: int) -> bytes:
        start = self.random.randrange(len(NOISE) - nbytes)
        return NOISE[start : start + nbytes]

    def _stream(self, kind: str, source: Any, sink: Any, largest: int) -> list[Job]:
        """Messages arrive whole, once and in order. Only a cancelled send may be missing."""
        first = self.random.getrandbits(32)
        sent = set()

        async def send() -> None:
            for number in range(first, first + self.steps):
                buffer = bytearray(numbered(number, largest))
                if await self._attempt(kind, source.send(buffer)) is not CANCELLED:
                    sent.add(number)
                buffer[:] = bytes(len(buffer))  # it is ours again, so this must harm nothing
            await source.send(END)

        async def receive() -> None:
            arrived = [first - 1]
            while (data := await self._attempt(None, sink.recv())) != END:
                if data is not CANCELLED:
                    number = int.from_bytes(data[:8])
                    expect(number > arrived[-1], f"{kind} came twice or out of order")
                    expect(data == numbered(number, largest), f"{kind} came changed")
                    arrived.append(number)
            expect(sent.issubset(arrived), f"{kind} were lost")

        return [send(), receive()]

    async def _copies(self, qp: QP, theirs: Region) -> None:
        ours = await qp.device.alloc(WINDOW)
        for _ in range(self.steps):
            size = self.random.randint(1, self.random.choice([64, 1024, WINDOW]))
            data, remote = self._noise(size), theirs.remote[:size]
            if await self._attempt("writes", qp.write(data, remote)) is CANCELLED:
                continue
            if await self._attempt("reads", qp.read(ours[:size], remote)) is not CANCELLED:
                expect(ours.view[:size] == data, "a read differs from the write before it")
                continue
            ours.view[:] = bytes(WINDOW)
            await qp.write(data, remote)  # completes after the read, if that is still under way
            expect(ours.view == bytes(WINDOW), "a read touched memory after its cancellation")

    async def _batches(self, qp: QP, theirs: Region) -> None:
        ours = await qp.device.alloc(WINDOW)
        for _ in range(self.steps):
            there = self.random.sample(range(0, WINDOW, PAGE), self.random.randint(1, 32))
            here = range(0, len(there) * PAGE, PAGE)
            ours.view[:] = data = self._noise(WINDOW)
            pairs = [
                (ours[i : i + PAGE], theirs.remote[j : j + PAGE])
                for i, j in zip(here, there, strict=True)
            ]
            if await self._attempt("batched writes", qp.write_many(pairs), len(here)) is CANCELLED:
                continue
            ours.view[:] = bytes(WINDOW)
            back = Pages(ours, theirs.remote, local_offsets=here, remote_offsets=there, nbytes=PAGE)
            if await self._attempt("batched reads", qp.read_many(back), len(here)) is not CANCELLED:
                expect(ours.view[: here.stop] == data[: here.stop], "a batch came back changed")

    async def _atomics(self, qp: QP, theirs: Region) -> None:
        lowest = highest = 0  # a cancelled addition may or may not have been made
        for _ in range(self.steps):
            old = await self._attempt("atomics", qp.fetch_add(theirs.remote[:8], 1))
            if old is CANCELLED:
                highest += 1
            else:
                expect(lowest <= old <= highest, f"a counter is {old}, not {lowest} to {highest}")
                lowest = highest = old + 1
