"""One GPU: what it can do, its streams, and its pinned host memory. Any thread may call these."""

import ctypes
import functools
import logging
import mmap
import os
import threading
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import c_int, c_uint64, c_void_p
from pathlib import Path

from ..._errors import RdmaError
from .library import ERROR_NOT_READY, Cu, Library

logger = logging.getLogger("aiordma")

# The module's name today, and where its older versions show.
PEERMEM_PATHS = [Path("/sys/module/nvidia_peermem"), Path("/sys/kernel/mm/memory_peers/nv_mem")]
SPARE_FENCES = 64
SPARE_HOST_BYTES = 64 << 20
SMALLEST_HOST_BUFFER = 64 << 10


def has_peermem() -> bool:
    return any(map(os.path.exists, PEERMEM_PATHS))


class Gpu:
    """A GPU, in its primary context, which torch, CuPy and JAX also use."""

    def __init__(self, cuda: Library, ordinal: int) -> None:
        self.cuda = cuda
        self.ordinal = ordinal
        self._device = cuda.get(c_int, "cuDeviceGet", ordinal)
        self._context = cuda.get(c_void_p, "cuDevicePrimaryCtxRetain", self._device)
        # Finalizers append to these, so they need no lock and make no CUDA call.
        self.spare_fences: deque[tuple[int, int]] = deque()
        self.spare_host: defaultdict[int, deque[int]] = defaultdict(deque)
        self.has_gpudirect = bool(self._attribute(Cu.DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED))
        self.has_dmabuf = "cuMemGetHandleForAddressRange" in cuda.functions and bool(
            self._attribute(Cu.DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED)
        )
        ordering = self._attribute(Cu.DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING)
        flushes = self._attribute(Cu.DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS)
        self.needs_flush = (
            ordering < Cu.GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER
            and bool(flushes & Cu.FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST)
            and "cuFlushGPUDirectRDMAWrites" in cuda.functions
        )

    def _attribute(self, attribute: Cu) -> int:
        try:
            return self.cuda.get(c_int, "cuDeviceGetAttribute", attribute, self._device)
        except RdmaError:  # the driver is older than the attribute
            return 0

    @property
    def bus_id(self) -> str:
        """As sysfs writes it."""
        text = ctypes.create_string_buffer(32)
        self.cuda.call("cuDeviceGetPCIBusId", text, len(text), self._device)
        return text.value.decode().lower()

    @contextmanager
    def current(self) -> Iterator[Library]:
        """Make its context this thread's for a block."""
        self.cuda.call("cuCtxPushCurrent_v2", self._context)
        try:
            yield self.cuda
        finally:
            self.cuda.get(c_void_p, "cuCtxPopCurrent_v2")

    def _pointer_attribute(self, attribute: Cu, addr: int) -> int:
        with self.current() as cuda:
            return cuda.get(c_uint64, "cuPointerGetAttribute", attribute, addr)

    def buffer_id(self, addr: int) -> int:
        return self._pointer_attribute(Cu.POINTER_ATTRIBUTE_BUFFER_ID, addr)

    def is_managed(self, addr: int) -> bool:
        return bool(self._pointer_attribute(Cu.POINTER_ATTRIBUTE_IS_MANAGED, addr))

    def is_rdma_capable(self, addr: int) -> bool:
        with suppress(RdmaError):
            return bool(
                self._pointer_attribute(Cu.POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE, addr)
            )
        return True

    @contextmanager
    def dmabuf(self, addr: int, nbytes: int) -> Iterator[tuple[int, int]]:
        """An fd for the pages of that range, and the range's offset in it.

        The allocation's own bounds are of no use: torch's expandable segments map it in pieces.
        """
        offset = addr % mmap.PAGESIZE
        size = -(-(offset + nbytes) // mmap.PAGESIZE) * mmap.PAGESIZE
        kind = Cu.MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD
        with self.current() as cuda:
            fd = cuda.get(c_int, "cuMemGetHandleForAddressRange", addr - offset, size, kind, 0)
        try:
            yield fd, offset
        finally:
            os.close(fd)

    @contextmanager
    def allocated(self, nbytes: int) -> Iterator[int]:
        with self.current() as cuda:
            addr = cuda.get(c_uint64, "cuMemAlloc_v2", nbytes)
        try:
            yield addr
        finally:
            with self.current() as cuda:
                cuda.call("cuMemFree_v2", addr)

    def flush(self) -> None:
        """Make a NIC's finished writes visible to kernels.

        It is part of cleaning up, so it only logs a failure. No kernel can run after one.
        """
        if self.needs_flush:
            try:
                with self.current() as cuda:
                    cuda.call(
                        "cuFlushGPUDirectRDMAWrites",
                        Cu.FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX,
                        Cu.FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER,
                    )
            except RdmaError as error:
                logger.error("on GPU %d, %s", self.ordinal, error)

    @functools.cached_property
    def unwatched(self) -> "Fence":
        """For an export that needs no ordering. Not every library takes `stream=-1` for that."""
        return Fence(self)

    def trim(self, *, keep: bool = True) -> None:
        """Free the spares beyond the limits, or all. Freeing host memory waits for all kernels."""
        fences, host_bytes = (SPARE_FENCES, SPARE_HOST_BYTES) if keep else (0, 0)
        with self.current() as cuda:
            with suppress(IndexError):  # another thread was quicker
                while len(self.spare_fences) > fences:
                    stream, event = self.spare_fences.popleft()
                    cuda.call("cuEventDestroy_v2", event)
                    cuda.call("cuStreamDestroy_v2", stream)
            for size, spares in sorted(self.spare_host.copy().items()):
                with suppress(IndexError):
                    while len(spares) * size > host_bytes:
                        cuda.call("cuMemFreeHost", spares.pop())
                host_bytes = max(host_bytes - len(spares) * size, 0)

    @property
    def needs_trim(self) -> bool:
        spare = sum(size * len(spares) for size, spares in self.spare_host.copy().items())
        return spare > SPARE_HOST_BYTES or len(self.spare_fences) > SPARE_FENCES

    def destroy(self) -> None:
        vars(self).pop("unwatched", None)
        self.trim(keep=False)
        self.cuda.call("cuDevicePrimaryCtxRelease_v2", self._device)


class Fence:
    """An idle stream, and an event that marks the end of what is then queued on it.

    Each transfer has its own, so that none waits for the kernels of another. Its last reference
    gives it back to the GPU's spares.
    """

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        with gpu.current() as cuda:
            self.stream, self._event = self._take_spare(cuda) or self._create(cuda)

    def _take_spare(self, cuda: Library) -> tuple[int, int] | None:
        with suppress(IndexError):
            spare = self._gpu.spare_fences.popleft()
            if not cuda.functions["cuEventQuery"](spare[1]):
                return spare
            self._gpu.spare_fences.append(spare)  # a cancelled transfer's kernels still run
        return None

    @staticmethod
    def _create(cuda: Library) -> tuple[int, int]:
        stream = cuda.get(c_void_p, "cuStreamCreate", Cu.STREAM_NON_BLOCKING)
        try:
            flags = Cu.EVENT_BLOCKING_SYNC | Cu.EVENT_DISABLE_TIMING
            return stream, cuda.get(c_void_p, "cuEventCreate", flags)
        except RdmaError:
            cuda.call("cuStreamDestroy_v2", stream)
            raise

    def record(self) -> None:
        with self._gpu.current() as cuda:
            cuda.call("cuEventRecord", self._event, self.stream)

    def is_done(self) -> bool:
        with self._gpu.current() as cuda:
            result = cuda.functions["cuEventQuery"](self._event)
            if result != ERROR_NOT_READY:
                cuda.check("cuEventQuery", result)
        return not result

    def wait(self) -> None:
        with self._gpu.current() as cuda:
            cuda.call("cuEventSynchronize", self._event)

    def __del__(self) -> None:
        if hasattr(self, "_event"):
            self._gpu.spare_fences.append((self.stream, self._event))


class HostBuffer:
    """Host memory that is pinned for every GPU. Its last reference gives it back to the spares.

    Making one blocks, for milliseconds unless there is a spare.
    """

    def __init__(self, gpu: Gpu, nbytes: int) -> None:
        size = nbytes
        if size <= SPARE_HOST_BYTES:  # a larger one is never reused
            size = max(1 << (nbytes - 1).bit_length(), SMALLEST_HOST_BUFFER)
        self._spares = gpu.spare_host[size]
        try:
            self.addr = self._spares.pop()
        except IndexError:
            with gpu.current() as cuda:
                self.addr = cuda.get(c_void_p, "cuMemHostAlloc", size, Cu.MEMHOSTALLOC_PORTABLE)

    def __del__(self) -> None:
        if hasattr(self, "addr"):
            self._spares.append(self.addr)


_library = functools.cache(Library)
_gpus: dict[int, Gpu] = {}
_lock = threading.Lock()


def gpu_count() -> int:
    """Raises `UnsupportedError` if there is no driver, and `RdmaError` if it does not start."""
    return _library().get(c_int, "cuDeviceGetCount")


def open_gpu(ordinal: int) -> Gpu:
    """The process keeps each GPU that it has opened. Raises as `gpu_count`."""
    with _lock:
        if ordinal not in _gpus:
            _gpus[ordinal] = Gpu(_library(), ordinal)
        return _gpus[ordinal]


def has_open_gpus() -> bool:
    return bool(_gpus)


def forget_gpus() -> list[Gpu]:
    """Start anew, as a forked child must: its parent's contexts are of no use to it."""
    global _lock
    gpus, _lock = list(_gpus.values()), threading.Lock()
    _gpus.clear()
    _library.cache_clear()
    return gpus


os.register_at_fork(after_in_child=forget_gpus)
