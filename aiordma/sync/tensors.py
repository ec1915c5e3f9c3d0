"""`aiordma.tensors`, blocking."""

from collections.abc import Iterator

from .. import tensors as _tensors
from ._proxy import Closable, blocking

__all__ = ["TensorSet", "register"]


class TensorSet(Closable, of=_tensors.TensorSet):
    def __len__(self) -> int:
        return len(self._target)

    def __iter__(self) -> Iterator[str]:
        names: tuple[str, ...] = self._target.names
        return iter(names)

    def __contains__(self, name: object) -> bool:
        return name in self._target


register = blocking(_tensors.register, TensorSet)
