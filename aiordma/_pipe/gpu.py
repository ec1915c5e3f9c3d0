"""Messages from and into CUDA memory, which go by way of host memory."""

from collections.abc import Sequence
from typing import Any

from .._core import GpuBuffer, GpuMemory, Pins, one_copy
from .._drivers import Gpu
from .._engine import (
    Link,
    RegionSlice,
    address_of,
    gpu_memory_of,
    is_on_gpu,
    is_writable,
    plain_view,
)
from .protocol import LongMessage, Protocol
from .receiver import Receiver, new_store
from .wire import too_large

BYTES_PER_COPY = 32 << 20  # a cancellation waits for one
# Once a message is taken, nothing may be awaited, or a cancellation would lose it. So the loop
# itself copies its last bytes.
TAIL_BYTES = 64 << 10


class GpuBytes:
    """A CUDA tensor, or a slice of a region of one."""

    def __init__(self, pins: Pins, value: Any, *, is_filled: bool, most: int) -> None:
        self._pins = pins
        if isinstance(value, RegionSlice):
            if is_filled and not is_writable(value):
                raise ValueError("the region is read-only, so nothing can be received into it")
            self.memory: GpuMemory = gpu_memory_of(value)
        else:
            if not isinstance(value, GpuBuffer):
                value = GpuBuffer(value, is_filled=is_filled, most=most)
            self.memory = value
        self._addr: int = value.addr
        self._gpu: Gpu = next(iter(self.memory.gpus))
        self.nbytes = len(value)

    async def copy(self, host: memoryview, *, to_gpu: bool) -> None:
        """Copy its first bytes from or to `host`."""
        for start in range(0, len(host), BYTES_PER_COPY):
            ends = self._addr + start, address_of(host) + start
            nbytes = min(len(host) - start, BYTES_PER_COPY)
            copies = one_copy(self._gpu, *(ends if to_gpu else ends[::-1]), nbytes)
            await self._pins.copier.copy(copies, to_gpu)

    def write_now(self, data: bytes, start: int) -> None:
        source = address_of(memoryview(data)) + start
        copies = one_copy(self._gpu, self._addr + start, source, len(data) - start)
        self._pins.copier.copy_now(copies, True)


async def copied_to_host(
    link: Link, parts: Sequence[Any], max_size: int, *, may_offer: bool
) -> list[Any]:
    """Wait for the kernels, and replace each part that is on a GPU by a copy.

    With `may_offer`, a region that the peer can read stays.
    """
    pins, parts = link.pins, list(parts)
    on_gpu = {
        place: GpuBytes(pins, part, is_filled=False, most=max_size)
        for place, part in enumerate(parts)
        if is_on_gpu(part)
    }
    size = sum(on_gpu[i].nbytes if i in on_gpu else _size_of(one) for i, one in enumerate(parts))
    if size > max_size:
        raise too_large(size, max_size)
    await pins.copier.order_of([one.memory for one in on_gpu.values()]).wait(pins.workers)
    for place, source in on_gpu.items():
        part = parts[place]
        if not (may_offer and isinstance(part, RegionSlice) and link.peer_can_read(part)):
            store = new_store(source.nbytes)
            with store.getbuffer() as view:
                await source.copy(view, to_gpu=False)
            parts[place] = store.getvalue()
    return parts


def _size_of(part: Any) -> int:
    return len(part) if isinstance(part, RegionSlice) else plain_view(part).nbytes


class GpuSink:
    """The buffer of one `recv_into`."""

    def __init__(self, link: Link, protocol: Protocol, receiver: Receiver, buffer: Any) -> None:
        self._protocol, self._receiver, self._workers = protocol, receiver, link.pins.workers
        self._target = GpuBytes(link.pins, buffer, is_filled=True, most=0)
        self._order = self._target.memory.order()

    async def wait_for_kernels(self) -> None:
        await self._order.wait(self._workers)

    async def take(self, message: bytes | LongMessage) -> int | None:
        """Receive the inbox's first message, and give its size; None if it was withdrawn."""
        size = message.size if isinstance(message, LongMessage) else len(message)
        if size > self._target.nbytes:
            raise ValueError(
                f"the next message has {size} bytes and the buffer {self._target.nbytes}. "
                "Ask next_size() first, or use recv()."
            )
        if not isinstance(message, LongMessage):
            self._target.write_now(self._protocol.take_whole(), 0)
            return size
        head = max(size - TAIL_BYTES, 0)
        if message.store is None:
            message.store = new_store(size)
        with message.store.getbuffer() as view:
            with view[message.taken : head] as rest:
                if not await self._receiver.fill(message, rest):
                    return None
            with view[:head] as start:
                await self._target.copy(start, to_gpu=True)
        if (data := await self._receiver.take(message)) is None:
            return None
        self._target.write_now(data, head)
        return size
