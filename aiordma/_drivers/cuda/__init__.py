"""NVIDIA's driver, which is loaded when the first CUDA tensor is seen."""

from .gpu import Fence, Gpu, HostBuffer, gpu_count, has_open_gpus, has_peermem, open_gpu

__all__ = ["Fence", "Gpu", "HostBuffer", "gpu_count", "has_open_gpus", "has_peermem", "open_gpu"]
