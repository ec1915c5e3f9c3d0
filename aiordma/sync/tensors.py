"""`aiordma.tensors`, blocking."""

from collections.abc import Iterator

from .. import tensors as _tensors
from ._proxy import Closable, Iterating, blocking

__all__ = [
    "BroadcastReceiver",
    "BroadcastSender",
    "Rails",
    "RailsListener",
    "TensorSet",
    "connect_broadcast",
    "connect_rails",
    "listen_broadcast",
    "listen_rails",
    "register",
]


class TensorSet(Closable, of=_tensors.TensorSet):
    def __len__(self) -> int:
        return len(self._target)

    def __iter__(self) -> Iterator[str]:
        names: tuple[str, ...] = self._target.names
        return iter(names)

    def __contains__(self, name: object) -> bool:
        return name in self._target


class Rails(Iterating, of=_tensors.Rails):
    pass


class RailsListener(Iterating, of=_tensors.RailsListener):
    pass


connect_rails = blocking(_tensors.connect_rails, Rails)
listen_rails = blocking(_tensors.listen_rails, RailsListener)


class BroadcastSender(Closable, of=_tensors.BroadcastSender):
    pass


class BroadcastReceiver(Closable, of=_tensors.BroadcastReceiver):
    pass


connect_broadcast = blocking(_tensors.connect_broadcast, BroadcastReceiver)
listen_broadcast = blocking(_tensors.listen_broadcast, BroadcastSender)
register = blocking(_tensors.register, TensorSet)
