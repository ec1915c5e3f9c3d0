"""Memory that the peer has been told to read, until it releases it."""

import os
import threading
from collections.abc import Callable
from typing import ClassVar

from .._core.device import Device
from .._drivers.interface import Access
from .._engine import RegionSlice
from .._errors import RdmaError
from ._memory import Pin


class LentOffer:
    """A slice of the caller's region."""

    pinned_bytes = 0
    is_mutable = True

    def __init__(self, part: RegionSlice, on_close: Callable[[], object]) -> None:
        self.remote = part.remote
        self._region = part._region
        self._region._lend_to(self, on_close)

    def end(self) -> None:
        self._region._release_from(self)


class PinnedOffer:
    """A piece of a buffer. A slow reader keeps it for as long as it likes, so all of the
    process's together stay within `budget`, which leaves room for new connections.
    """

    _total: ClassVar[int] = 0
    _lock = threading.Lock()

    def __init__(self, device: Device, piece: memoryview, budget: int | None) -> None:
        if budget is not None and PinnedOffer._total + len(piece) > budget:
            piece.release()
            raise RdmaError("other messages have all the locked memory that offers may take")
        self.pinned_bytes = len(piece)
        self.is_mutable = type(piece.obj) is not bytes
        self._pin = Pin(device, piece, Access.REMOTE_READ)
        self.remote = self._pin.region.remote
        with self._lock:
            PinnedOffer._total += self.pinned_bytes

    def end(self) -> None:
        with self._lock:
            PinnedOffer._total -= self.pinned_bytes
        self._pin.end()

    @classmethod
    def _reset(cls) -> None:
        cls._total, cls._lock = 0, threading.Lock()


os.register_at_fork(after_in_child=PinnedOffer._reset)  # a child has pinned nothing

Offer = LentOffer | PinnedOffer


def offer_budget(device: Device) -> int | None:
    limit = device._context.locked_memory_limit()
    return None if limit is None else limit // 2
