"""Packing a stream of weights into buckets of bytes, and unpacking it. No I/O."""

import math
from collections.abc import Iterator

import msgspec
import torch

ALIGNMENT = 64  # torch can view bytes as another dtype only where they are aligned for it
MAX_PARTS = 16384  # so that a bucket's contents fit in a broadcast's note


class Part(msgspec.Struct, array_like=True):
    """A weight in a bucket; or, of one that is larger than a bucket, the bytes from `start`."""

    name: str
    dtype: str
    shape: list[int]
    start: int
    nbytes: int
    offset: int  # in the bucket


class Contents(msgspec.Struct, array_like=True):
    parts: list[Part] = []
    is_last: bool = False

    @property
    def nbytes(self) -> int:
        return self.parts[-1].offset + self.parts[-1].nbytes if self.parts else 0

    def put(self, bucket: torch.Tensor, name: str, weight: torch.Tensor, start: int) -> int | None:
        """Copy in the contiguous weight's bytes from `start`, and return where they stop.

        None if the rest must begin in another bucket.
        """
        offset = -(-self.nbytes // ALIGNMENT) * ALIGNMENT
        nbytes = min(weight.nbytes - start, len(bucket))
        if offset + nbytes > len(bucket) or len(self.parts) == MAX_PARTS:
            return None
        data = _bytes_of(weight)[start : start + nbytes]
        bucket[offset : offset + nbytes].copy_(data)
        dtype = str(weight.dtype).removeprefix("torch.")
        self.parts.append(Part(name, dtype, list(weight.shape), start, nbytes, offset))
        return start + nbytes


class Unpacker:
    """Gives each weight as a view of its bucket, and joins those that span several."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._large: torch.Tensor | None = None

    def weights(
        self, bucket: torch.Tensor, contents: Contents
    ) -> Iterator[tuple[str, torch.Tensor]]:
        for part in contents.parts:
            dtype = getattr(torch, part.dtype)
            data = bucket[part.offset : part.offset + part.nbytes]
            if part.nbytes == (total := math.prod(part.shape) * dtype.itemsize):
                yield part.name, data.to(self._device).view(dtype).view(part.shape)
                continue
            if self._large is None:
                self._large = torch.empty(part.shape, dtype=dtype, device=self._device)
            _bytes_of(self._large)[part.start : part.start + part.nbytes].copy_(data)
            if part.start + part.nbytes == total:
                whole, self._large = self._large, None
                yield part.name, whole


def _bytes_of(weight: torch.Tensor) -> torch.Tensor:
    # Not `view(-1)`, which keeps the stride of a single element, whatever that is.
    return weight.as_strided((weight.numel(),), (1,)).view(torch.uint8)
