"""Registering CUDA memory: as a dma-buf, else through `nvidia_peermem`, else not at all."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from .._drivers import Gpu, Mr, Pd, has_open_gpus, has_peermem
from .._engine import producer_of
from .._errors import RdmaError, UnsupportedError
from .gpu_memory import GpuMemory, Order, gpu_under
from .pins import Pin, Pins, Span

MemoryPath = Literal["host", "dmabuf", "peermem", "staged"]

_TRIAL_BYTES = 2 << 20


class GpuPin(NamedTuple):
    pin: Pin
    path: MemoryPath
    memory: GpuMemory


class _Unreachable(Exception):
    """This path does not work for this memory."""


class _NoMr:
    """Stands for the registration of a span that is staged."""

    lkey = rkey = 0

    def destroy(self) -> None:
        pass


def views_on_gpus(spans: list[Span]) -> list[memoryview]:
    """The CUDA tensors among spans whose owners are lists of `layout_view`s."""
    if not has_open_gpus():
        return []
    return [view for _, _, views in spans if producer_of(views[0]) is not None for view in views]


async def register_tensors(pins: Pins, spans: list[Span], access: int, staging: bool) -> GpuPin:
    """Register such spans, some of them on GPUs, and wait for the kernels that use them."""
    views = views_on_gpus(spans)
    await Order(map(producer_of, views)).wait(pins.workers)
    gpus = {addr: gpu for addr, _, owners in spans if (gpu := gpu_under(owners[0])) is not None}
    ranges = [(addr, addr + nbytes, gpus[addr]) for addr, nbytes, _ in spans if addr in gpus]
    memory = GpuMemory(views, ranges, None)
    pin, path, obstacles = await _register(pins, spans, gpus, access, staging)
    if path == "staged":
        memory.why_staged = "; ".join(obstacles)
    return GpuPin(pin, path, memory)


async def try_paths(pins: Pins, gpu: Gpu, access: int) -> tuple[MemoryPath, list[str]]:
    """The path that new memory on that GPU takes, and what rules out each better one."""
    with gpu.allocated(_TRIAL_BYTES) as addr:
        spans: list[Span] = [(addr, _TRIAL_BYTES, None)]
        pin, path, obstacles = await _register(pins, spans, {addr: gpu}, access, True)
        pin.destroy_now()
    return path, obstacles


async def _register(
    pins: Pins, spans: list[Span], gpus: dict[int, Gpu], access: int, staging: bool
) -> tuple[Pin, MemoryPath, list[str]]:
    """`gpus` has the GPU of each span that is on one, by its address. They all take one path."""
    obstacles: list[str] = []

    def register_span(pd: Pd, addr: int, nbytes: int, access: int) -> Mr:
        if addr not in gpus:
            return pd.register(addr, nbytes, access)
        return _register_on_gpu(pd, path, gpus[addr], addr, nbytes, access)

    for path in _paths(pins, set(gpus.values()), obstacles):
        if path == "staged" and not staging:
            break
        try:
            pin = await pins.for_regions(list(spans), access, register_span)
            return pin, path, obstacles
        except _Unreachable as error:
            obstacles += [] if str(error) in obstacles else [str(error)]
    raise UnsupportedError(
        f"the NIC cannot reach this GPU memory: {'; '.join(obstacles)}. "
        "Leave out staging=False to copy it through the host, or see `aiordma doctor`."
    )


def _paths(pins: Pins, gpus: set[Gpu], obstacles: list[str]) -> Iterator[MemoryPath]:
    """Those worth trying, best first. For each that it skips, it adds an obstacle."""
    if not pins.context.capabilities.dmabuf:
        obstacles.append(f"{pins.context.name} cannot register a dma-buf")
    elif not all(gpu.has_dmabuf for gpu in gpus):
        obstacles.append("the GPU or its driver cannot export a dma-buf")
    else:
        yield "dmabuf"
    if not has_peermem():
        obstacles.append("the module nvidia_peermem is not loaded")
    else:
        yield "peermem"
    if not all(gpu.has_gpudirect for gpu in gpus):
        obstacles.append("the GPU has no GPUDirect RDMA")
    yield "staged"


def _register_on_gpu(pd: Pd, path: MemoryPath, gpu: Gpu, addr: int, nbytes: int, access: int) -> Mr:
    if path == "staged":
        return _NoMr()
    if gpu.is_managed(addr):
        raise _Unreachable("it is managed memory, which moves")
    try:
        if path == "peermem":
            return pd.register(addr, nbytes, access)
        with gpu.dmabuf(addr, nbytes) as (fd, offset):
            return pd.register_dmabuf(fd, offset, addr, nbytes, access)
    except (RdmaError, OSError) as error:
        if not gpu.is_rdma_capable(addr):
            raise _Unreachable("it was allocated without GPUDirect RDMA") from None
        how = "through nvidia_peermem" if path == "peermem" else "as a dma-buf"
        cause = getattr(error, "strerror", None) or error
        raise _Unreachable(f"registering it {how} failed ({cause})") from None
