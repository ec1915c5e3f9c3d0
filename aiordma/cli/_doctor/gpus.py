"""By which path each NIC reaches each GPU's memory, found by registering some."""

import asyncio
from collections.abc import Iterator

import aiordma
from aiordma import Access, RdmaError, UnsupportedError
from aiordma._core import domain_of, try_paths
from aiordma._drivers import gpu_count, open_gpu

from .finding import Finding, Verdict

_CHECK = "GPU memory"
_ACCESS = Access.LOCAL_WRITE | Access.REMOTE_READ | Access.REMOTE_WRITE
_HOW = {
    "dmabuf": "directly, as a dma-buf",
    "peermem": "directly, through nvidia_peermem",
    "staged": "only by staging in host memory",
}
_CURE = (
    "With a NIC and a GPU that have GPUDirect RDMA, use NVIDIA's open kernel modules and Linux "
    "5.12 or later, or `modprobe nvidia_peermem`. Until then, GPU memory cannot be lent to a peer."
)


def check_gpus(nics: list[str]) -> Iterator[Finding]:
    """None of it is a failure, as host memory works without a GPU."""
    if not nics:
        return
    try:
        count = gpu_count()
    except UnsupportedError:
        yield Finding(Verdict.OK, _CHECK, "there is no usable libcuda.so.1, so only host memory")
        return
    except RdmaError as error:
        cure = "If this host has a GPU, see `nvidia-smi` and CUDA_VISIBLE_DEVICES."
        yield Finding(Verdict.WARN, _CHECK, f"{error}, so only host memory.", cure)
        return
    for ordinal in range(count):
        for nic in nics:
            try:
                yield asyncio.run(_check(ordinal, nic))
            except RdmaError as error:
                yield Finding(Verdict.WARN, _CHECK, f"with GPU {ordinal} and {nic}, {error}")


async def _check(ordinal: int, nic: str) -> Finding:
    gpu = open_gpu(ordinal)
    async with aiordma.open_device(nic) as device:
        path, obstacles = await try_paths(domain_of(device).pins, gpu, _ACCESS)
    detail = f"{nic} reaches GPU {ordinal} ({gpu.bus_id}) {_HOW[path]}"
    if obstacles:
        detail += f": {'; '.join(obstacles)}."
    if path == "staged":
        return Finding(Verdict.WARN, _CHECK, detail, _CURE)
    return Finding(Verdict.OK, _CHECK, detail)
