"""Creating a driver's object that may take a second, with nobody obliged to wait for it."""

import threading
from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

from .._runtime import Handle, Job, Lane, retrying
from .adapter import Adapter


class _Destroyable(Protocol):
    def destroy(self) -> None: ...


T = TypeVar("T", bound=_Destroyable)


class _Slot(Generic[T]):
    """Holds the object. Destroying waits for a creation under way, and prevents a later one."""

    def __init__(self) -> None:
        self.made: T | None = None
        self._is_destroyed = False
        self._lock = threading.Lock()

    def fill(self, make: Callable[[], T]) -> None:
        with self._lock:
            if not self._is_destroyed:
                self.made = retrying(make)

    def destroy(self) -> None:
        with self._lock:
            self._is_destroyed = True
            if self.made is not None:
                self.made.destroy()


class Creation(Generic[T]):
    """Starts at once, on a thread of its own, and can be destroyed at any time.

    Attributes:
        job: What creates the object. Its `error` says why there is none.
    """

    def __init__(
        self, adapter: Adapter, name: str, make: Callable[[], T], *parents: Handle[Any]
    ) -> None:
        lane = Lane.INLINE if adapter.lane is Lane.INLINE else Lane.WAITING
        self._adapter = adapter
        self._slot = slot = _Slot[T]()
        self.handle = Handle[_Slot[T]](adapter.runtime.workers, lane, name, *parents).holding(slot)
        self.job = Job(adapter.runtime.reactor, lambda: slot.fill(make))
        self.job.start(lane)

    @property
    def made(self) -> T | None:
        return self._slot.made

    def take(self) -> T | None:
        """Once the job is done: end this, and leave the object, if any, to the caller."""
        made, self._slot.made = self._slot.made, None
        self.handle.destroy(Lane.INLINE)
        return made

    def destroy(self) -> None:
        """While it is still being created, closing its parents does not wait for it."""
        self.handle.destroy(self._adapter.lane if self.job.is_done else None)
