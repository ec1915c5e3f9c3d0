"""The soak's long-lived server: an RPC service that restarts, and echoes on streams and rails."""

import asyncio
import zlib
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any

import numpy as np

import aiordma
from aiordma import Access, ClosedError, LeaseEndedError, RemoteRegion, rpc, streams, tensors

from .traffic import GRACE, NOISE, numbered
from .usage import Sample, take_sample

RAILS_BYTES = 768 << 10  # three slices
LARGEST_ITEM = 64 << 10
# Each layer is (K and V, pages, bytes of a page).
CACHE = [
    np.frombuffer(NOISE, "u1", 2 * 32 * 1024, layer << 16).reshape(2, 32, 1024).copy()
    for layer in range(3)
]


class Calls:
    """The methods that clients call."""

    def __init__(self, cache: tensors.TensorSet, runs: Counter[int]) -> None:
        self._cache, self._runs = cache, runs

    async def reverse(self, token: int, data: bytes) -> bytes:
        self._runs[token] += 1
        return data[::-1]

    async def items(self, first: int, count: int) -> AsyncIterator[bytes]:
        for number in range(first, first + count):
            yield numbered(number, LARGEST_ITEM)

    async def checksums(self, items: AsyncIterator[bytes]) -> list[int]:
        return [zlib.crc32(item) async for item in items]

    async def fill(self, remote: RemoteRegion, start: int, turns: int) -> None:
        """The write goes on after a cancellation, as a careless handler's would."""

        async def write() -> None:
            for _ in range(turns):
                await asyncio.sleep(0)
            await connection.write(NOISE[start : start + len(remote)], remote)

        connection = rpc.current_connection()
        task = asyncio.create_task(write())
        task.add_done_callback(lambda task: task.cancelled() or task.exception())
        try:
            await asyncio.shield(task)
        except (LeaseEndedError, ValueError) as error:
            raise rpc.Error("stale_lease", str(error)) from None

    async def push(self, theirs: tensors.RemoteTensorSet, pages: list[int]) -> None:
        try:
            await self._cache.pages(pages, dim=1).push(rpc.current_connection(), theirs)
        except (LeaseEndedError, ValueError) as error:
            raise rpc.Error("stale_lease", str(error)) from None


class Control:
    """What the soak asks of the server itself, on a listener that is never restarted."""

    def __init__(self, host: str, device: aiordma.Device, cache: tensors.TensorSet) -> None:
        self._host, self._device = host, device
        self._runs: Counter[int] = Counter()
        self._server = rpc.Server()
        self._server.add(Calls(cache, self._runs))
        self._listener: rpc.Listener | None = None
        self._ports = {"calls": 0}

    async def ports(self) -> dict[str, int]:
        return self._ports

    async def restart(self, crash: bool) -> None:
        if self._listener is not None:
            if crash:
                self._listener.abort()
            await self._listener.aclose()
        self._listener = await self._server.listen(
            self._host, self._ports["calls"], device=self._device, grace=GRACE, cancel_grace=GRACE
        )
        self._ports["calls"] = self._listener.port

    async def take_runs(self) -> dict[int, int]:
        """How often each call of `reverse` has run, since this was last asked."""
        runs = dict(self._runs)
        self._runs.clear()
        return runs

    async def sample(self, seconds: int, operations: int) -> Sample:
        return take_sample(seconds, operations, self._device.name)


async def _echo_stream(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(ConnectionError):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()
    writer.close()


async def _serve_link(rails: tensors.Rails) -> None:
    """Lend a scratch buffer for the link's life, and echo messages."""
    scratch, access = [np.zeros(RAILS_BYTES, "u1")], Access.REMOTE_READ | Access.REMOTE_WRITE
    with suppress(ConnectionError, ClosedError):
        async with (
            rails,
            tensors.register(rails.devices, scratch, access=access) as mine,
            rails.lend(mine) as lease,
        ):
            await rails.send(lease.remote.to_bytes())
            async for message in rails:
                await rails.send(message)


async def _serve_links(listener: tensors.RailsListener) -> None:
    async with asyncio.TaskGroup() as tasks:
        async for rails in listener:
            tasks.create_task(_serve_link(rails))


@asynccontextmanager
async def serving(hosts: list[str], device_name: str | None) -> AsyncIterator[int]:
    """Gives the port of `Control`."""
    host = hosts[0]
    async with AsyncExitStack() as stack:
        enter: Any = stack.enter_async_context
        device = await enter(aiordma.open_device(device_name))
        control = Control(host, device, await enter(tensors.register(device, CACHE)))
        await control.restart(crash=False)
        ports = await control.ports()
        options: dict[str, Any] = {"device": device.name, "cancel_grace": GRACE}
        ports["streams"] = (
            await enter(streams.start_server(_echo_stream, host, 0, **options))
        ).port
        tasks = await enter(asyncio.TaskGroup())
        links = await enter(
            tensors.listen_rails(hosts, 0, devices=[device.name] * len(hosts), cancel_grace=GRACE)
        )
        ports["rails"] = links.port
        tasks.create_task(_serve_links(links))
        server = rpc.Server()
        server.add(control)
        yield (await enter(server.listen(host, 0, **options))).port
