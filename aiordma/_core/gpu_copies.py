"""Copying between a GPU and the host, and the rest of what the engine asks for GPU memory."""

import array
import functools
from typing import Any

from .._drivers import Fence, Gpu, HostBuffer
from .._engine import enqueue_copies
from .._runtime import Job, Lane, Workers
from .gpu_memory import GpuBuffer, GpuMemory, Order, RangeTable

# For each GPU, the target, the source and the size of each copy.
Copies = dict[Gpu, "array.array[int]"]

LARGEST_CHUNK = 4 << 20


def copy_now(copies: Copies, to_gpu: bool) -> None:
    """Blocks until they have landed. Their stream waits for no kernel."""
    name = "cuMemcpyHtoDAsync_v2" if to_gpu else "cuMemcpyDtoHAsync_v2"
    for gpu, triples in copies.items():
        fence = Fence(gpu)
        with gpu.current() as cuda:
            result = enqueue_copies(cuda.address_of(name), triples, fence.stream)
        fence.record()
        fence.wait()  # also for those before one that failed
        cuda.check(name, result)


def one_copy(gpu: Gpu, target: int, source: int, nbytes: int) -> Copies:
    return {gpu: array.array("Q", (target, source, nbytes))} if nbytes else {}


class GpuCopier:
    """One loop's copies, which run on worker threads."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers

    @staticmethod
    def buffer_of(tensor: Any, is_filled: bool, most: int) -> GpuBuffer:
        return GpuBuffer(tensor, is_filled=is_filled, most=most)

    @staticmethod
    def order_of(memories: list[GpuMemory]) -> Order:
        return Order(tensor for memory in memories for tensor in memory.tensors)

    @staticmethod
    def table_of(memories: list[GpuMemory]) -> RangeTable:
        if len(memories) == 1:
            return memories[0].table
        return RangeTable.of(one for memory in memories for one in memory.ranges)

    @staticmethod
    def chunk_bytes(locked_memory_limit: int | None) -> int:
        """A transfer pins two chunks."""
        if locked_memory_limit is None:
            return LARGEST_CHUNK
        return max(min(locked_memory_limit // 16, LARGEST_CHUNK), 4096)

    host_buffer_now = HostBuffer
    copy_now = staticmethod(copy_now)

    async def host_buffer(self, gpu: Gpu, nbytes: int) -> HostBuffer:
        return await self._workers.run(Lane.WAITING, functools.partial(HostBuffer, gpu, nbytes))

    async def copy(self, copies: Copies, to_gpu: bool) -> None:
        """Cancelling waits until they have landed."""
        if copies:
            await self._workers.run(Lane.WAITING, functools.partial(copy_now, copies, to_gpu))

    def start_copy(self, copies: Copies, keep: object) -> Job[None]:
        """Copy to the GPU, and hold `keep` until that is done."""

        def copy(held: object = keep) -> None:
            copy_now(copies, True)

        job = Job(self._workers.reactor, copy)
        job.start(Lane.WAITING)
        return job

    def trim(self, memories: list[GpuMemory]) -> None:
        """After a transfer: have a worker free the spares that a burst has left."""
        for gpu in {gpu for memory in memories for gpu in memory.gpus}:
            if gpu.needs_trim:
                Job(self._workers.reactor, gpu.trim).start(Lane.WAITING)
