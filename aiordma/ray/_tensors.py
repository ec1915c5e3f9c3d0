"""Preparing torch's tensors for the NIC."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch


class Form(NamedTuple):
    """What a reader needs to make a tensor like the source's."""

    shape: torch.Size
    dtype: torch.dtype
    strides: tuple[int, ...]
    device: str  # only the type, as each process numbers its GPUs for itself

    def empty(self, device: str | torch.device | None = None) -> torch.Tensor:
        return torch.empty_strided(
            self.shape, self.strides, dtype=self.dtype, device=device or self.device
        )

    def fits(self, tensor: torch.Tensor) -> bool:
        """Whether that has its elements in the same order, so that one read fills it."""
        strides = zip(self.shape, self.strides, tensor.stride(), strict=True)
        return all(size == 1 or theirs == ours for size, theirs, ours in strides)


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory; or a copy, if it has gaps or repeats, or is lazily conjugated or negated."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise TypeError("aiordma cannot send a sparse, nested or quantized tensor; make it dense")
    tensor = tensor.detach().resolve_conj().resolve_neg()
    step = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size != 1 and stride != step:
            return tensor.contiguous()
        step *= size
    return tensor


def form_of(tensor: torch.Tensor) -> Form:
    return Form(tensor.shape, tensor.dtype, tensor.stride(), tensor.device.type)


def on_host(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [tensor.cpu() for tensor in tensors]


def wait_for_gpus(tensors: Sequence[torch.Tensor]) -> None:
    """Kernels on any stream may be using their memory, and the loop's thread knows of none."""
    for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
        torch.cuda.synchronize(device)
