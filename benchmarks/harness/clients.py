"""The soak's sessions with its long-lived server, which may be on another host."""

import asyncio
import zlib
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np

from aiordma import Access, RdmaError, rpc, streams, tensors
from aiordma.tensors._rails import bond_of

from .service import CACHE, LARGEST_ITEM, RAILS_BYTES
from .traffic import BREAK_ODDS, CANCELLED, GRACE, NOISE, WINDOW, Session, expect, numbered


class ClientSession(Session):
    def __init__(
        self,
        device: str,
        seed: str,
        done: Counter[str],
        events: Counter[str],
        hosts: list[str],
        control: rpc.Client,
    ) -> None:
        super().__init__(device, seed, done, events)
        self.hosts, self.control = hosts, control
        self.is_faulty = False  # from then on, calls may fail
        self.never_ran: set[int] = set()

    async def service(self) -> None:
        """Calls, streams, leases and tensors on a client that outlives its server."""
        port = (await self.control.call("ports"))["calls"]
        pages = [np.zeros_like(layer) for layer in CACHE]
        async with (
            rpc.connect(self.hosts[0], port, reconnect=True, **self.options) as client,
            client.device.alloc(WINDOW, access=Access.REMOTE_WRITE) as region,
            tensors.register(client.device, pages, access=Access.REMOTE_WRITE) as mine,
            asyncio.TaskGroup() as tasks,
        ):
            self.events["connections"] += 1
            for step, *args in (
                *[(self._call,)] * 3,
                (self._items,),
                (self._upload,),
                (self._lease, region),
                (self._pages, mine, pages),
            ):
                tasks.create_task(self._repeat(step, client, *args))
            if self.random.random() < 2 * BREAK_ODDS:
                await self._turns(20 * self.steps)
                self.is_faulty, crash = True, self.random.random() < 0.5
                self.events["crashes" if crash else "restarts"] += 1
                await self.control.call("restart", crash)
        runs = await self.control.call("take_runs")
        expect(set(runs.values()) <= {1}, "a call ran twice")
        expect(not self.never_ran & set(runs), "a call ran, though its error was safe to retry")

    async def streams(self) -> None:
        async def write() -> None:
            for chunk in chunks:
                writer.write(chunk)
                await writer.drain()
            writer.write_eof()

        async def read() -> None:
            for chunk in chunks:
                while (data := await self._attempt(None, reader.readexactly(len(chunk)))) != chunk:
                    expect(data is CANCELLED, "a stream's bytes came changed")
                self.done["stream writes"] += 1
            expect(await reader.read() == b"", "a stream had bytes after its end")

        first = self.random.getrandbits(32)
        chunks = [numbered(number, 256 << 10) for number in range(first, first + self.steps)]
        port = (await self.control.call("ports"))["streams"]
        reader, writer = await streams.open_connection(self.hosts[0], port, **self.options)
        try:
            endings = ConnectionError, asyncio.IncompleteReadError
            await self._run([write(), read()], [writer.transport.abort], endings)
        finally:
            writer.close()
            await writer.wait_closed()

    async def rails(self) -> None:
        """Two rails, of which one at a time is aborted under transfers and messages."""

        async def transfers() -> None:
            for _ in range(max(1, self.steps // 20)):
                buffer[:] = data = np.frombuffer(self._noise(RAILS_BYTES), "u1")
                if await self._attempt("rail pushes", mine.push(rails, theirs)) is CANCELLED:
                    continue
                buffer[:] = 0
                if await self._attempt("rail pulls", mine.pull(rails, theirs)) is not CANCELLED:
                    expect(np.array_equal(buffer, data), "a pull differs from the push before it")

        port, buffer = (await self.control.call("ports"))["rails"], np.zeros(RAILS_BYTES, "u1")
        devices = [self.options["device"]] * 2
        async with (
            tensors.connect_rails(self.hosts, port, devices=devices, cancel_grace=GRACE) as rails,
            tensors.register(rails.devices, [buffer]) as mine,
            asyncio.TaskGroup() as tasks,
        ):
            self.events["connections"] += 1
            theirs = tensors.RemoteTensorSet.from_bytes(await rails.recv())
            jobs = transfers(), *self._stream("rail messages", rails, rails, 64 << 10)
            running = [tasks.create_task(job) for job in jobs]
            await self._turns(10 * self.steps)
            if all(rail.up for rail in rails.stats()) and not all(job.done() for job in running):
                self.events["aborted rails"] += 1
                rail = bond_of(rails).slots[self.random.randrange(2)].rail
                assert rail is not None
                rail.abort("the soak aborted it")

    async def _repeat(self, step: Callable[..., Awaitable[None]], *args: Any) -> None:
        for _ in range(max(1, self.steps // 4)):
            try:
                await step(*args)
            except RdmaError:
                if not self.is_faulty:
                    raise
                self.events["calls that a fault failed"] += 1

    async def _call(self, client: rpc.Client) -> None:
        token = self.random.getrandbits(62)
        original = numbered(token, 1000 << 10)
        data = bytearray(original)
        try:
            answer = await self._attempt("calls", client.call("reverse", token, data))
        except RdmaError as error:
            if error.safe_to_retry:
                self.never_ran.add(token)
            raise
        finally:
            data[:] = bytes(len(data))  # it is ours again, so this must harm nothing
        expect(answer is CANCELLED or answer == original[::-1], "a call got a wrong answer")

    async def _items(self, client: rpc.Client) -> None:
        first, count = self.random.getrandbits(32), self.random.randint(0, 20)
        async with client.stream("items", first, count) as items:
            for number in range(first, first + self.random.randint(0, count)):
                while (item := await self._attempt("items", anext(items))) is CANCELLED:
                    pass
                expect(item == numbered(number, LARGEST_ITEM), "an item came changed")

    async def _upload(self, client: rpc.Client) -> None:
        items = [numbered(self.random.getrandbits(32), LARGEST_ITEM) for _ in range(10)]
        sums = await self._attempt("items", client.call("checksums", iter(items)), len(items))
        expect(sums is CANCELLED or sums == list(map(zlib.crc32, items)), "an input came changed")

    async def _lease(self, client: rpc.Client, region: Any) -> None:
        async def fill() -> None:
            async with client.lend(region) as lease:
                await client.call("fill", lease.remote, start, self.random.randint(0, 10))

        expect(region.view == bytes(WINDOW), "a write landed after its lease")
        start = self.random.randrange(len(NOISE) - WINDOW)
        try:
            if await self._attempt("leases", fill(), odds=0.3) is not CANCELLED:
                expect(region.view == NOISE[start : start + WINDOW], "lent memory was not filled")
        finally:
            region.view[:] = bytes(WINDOW)

    async def _pages(self, client: rpc.Client, mine: tensors.TensorSet, layers: list[Any]) -> None:
        async def fetch() -> None:
            async with client.lend(mine.pages(here, dim=1)) as lease:
                await client.call("push", lease.remote, there)

        expect(not any(layer.any() for layer in layers), "a page landed after its lease")
        count = self.random.randint(1, 8)
        here, there = (self.random.sample(range(32), count) for _ in range(2))
        try:
            if await self._attempt("pages", fetch(), count, odds=0.3) is not CANCELLED:
                for ours, theirs in zip(layers, CACHE, strict=True):
                    expect(np.array_equal(ours[:, here], theirs[:, there]), "pages came changed")
        finally:
            for layer in layers:
                layer[:, here] = 0
