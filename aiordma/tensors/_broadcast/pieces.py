"""Cutting a set of tensors into pieces, by shapes alone, so that every end cuts it alike."""

from collections.abc import Iterator
from typing import NamedTuple, TypeVar

from .._sets import NamedTensors

SMALLEST_PIECE = 1 << 20  # below this, the time to plan a piece exceeds its time on a link
LARGEST_PIECE = 128 << 20
PIECES_PER_RECEIVER = 8

Cuts = tuple[tuple[int, int, int], ...]  # the arguments of each `narrow`
Set = TypeVar("Set", bound=NamedTensors)


class Piece(NamedTuple):
    """Some whole tensors, or part of one."""

    names: list[str]
    cuts: Cuts = ()

    def of(self, tensors: Set) -> Set:
        view = tensors.subset(self.names)
        for cut in self.cuts:
            view = view.narrow(*cut)
        return view


def piece_size(nbytes: int, receivers: int) -> int:
    """Each receiver runs one piece behind the one before, so the last lags by about an eighth."""
    return min(max(nbytes // (PIECES_PER_RECEIVER * receivers), SMALLEST_PIECE), LARGEST_PIECE)


def cut(tensors: NamedTensors, limit: int) -> list[Piece]:
    """In the order of the names, and each of at most `limit` bytes."""
    pieces: list[Piece] = []
    sizes: dict[tuple[tuple[int, ...], str], int] = {}
    room = -1  # in the last piece, if that is of whole tensors
    for (name, shape), dtype in zip(tensors.shapes.items(), tensors.dtypes.values(), strict=True):
        if (nbytes := sizes.get((shape, dtype))) is None:
            nbytes = sizes[shape, dtype] = tensors.subset([name]).nbytes
        if nbytes > limit:
            pieces += [Piece([name], cuts) for cuts in _cuts(shape, 0, nbytes, limit)]
            room = -1
        elif nbytes > room:
            pieces.append(Piece([name]))
            room = limit - nbytes
        else:
            pieces[-1].names.append(name)
            room -= nbytes
    return pieces


def _cuts(shape: tuple[int, ...], dim: int, nbytes: int, limit: int) -> Iterator[Cuts]:
    """Ranges along `dim`; where one index is too large, each is cut along the next dimension."""
    if nbytes <= limit or dim == len(shape):
        yield ()
        return
    index_bytes = nbytes // shape[dim]
    step = max(limit // index_bytes, 1)
    for start in range(0, shape[dim], step):
        for inner in _cuts(shape, dim + 1, index_bytes, limit):
            yield ((dim, start, min(step, shape[dim] - start)), *inner)
