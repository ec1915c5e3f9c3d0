"""Creating and destroying a driver's objects off the loop, in the order that verbs requires."""

import errno
import logging
import os
import threading
from collections.abc import Callable
from typing import Any, Generic, Protocol, Self, TypeVar

from .workers import Job, Lane, Workers

logger = logging.getLogger("aiordma")

_DEVICE_IS_GONE = (errno.EIO, errno.ENODEV, errno.EBADF)
_SHORTAGES = (errno.ENOMEM, errno.EPERM, errno.EAGAIN, errno.EMFILE, errno.EADDRINUSE)

_lock = threading.RLock()  # guards each handle's users
_unfinished: "set[Handle[Any]]" = set()  # being destroyed, or waiting to be, off the loop
_never_freed: list[object] = []  # memory that the NIC may still touch, as a destroy failed


class Destroyable(Protocol):
    def destroy(self) -> None: ...


T = TypeVar("T", bound=Destroyable)
R = TypeVar("R")


class Handle(Generic[T]):
    """A driver's object, such as a PD, CQ or QP, with its place in the order of destruction.

    Verbs requires that a QP be destroyed before its CQ, and so on. So a handle is a *user* of its
    *parents*, and after `destroy` it waits until its own users are gone. It is a user from before
    its object is created, so that no parent is destroyed during the creation.

    Attributes:
        target: The object, once it is created.
        keep: Memory that the NIC may touch while the object exists. It is never freed if
            destroying the object fails.
        job: What destroys it.
        is_doomed: `destroy` has been called, though the object may exist still.
    """

    target: T

    def __init__(self, workers: Workers, lane: Lane, name: str, *parents: "Handle[Any]") -> None:
        self.keep: object = None
        self.job = Job(workers.reactor, self._destroy_target)
        self.is_doomed = False
        self._workers = workers
        self._lane = lane
        self._name = name
        self._users: set[Handle[Any]] = set()
        self._parents: set[Handle[Any]] = set()
        for parent in parents:
            self.use(parent)

    def holding(self, target: T) -> Self:
        """Take an object that exists already."""
        self.target = target
        return self

    async def create(self, make: Callable[[], T]) -> T:
        """Create the object in the handle's lane. On any exception, the handle is destroyed."""
        try:
            await self._workers.run(self._lane, lambda: self.holding(retrying(make)))
        except BaseException:
            self.destroy()
            raise
        return self.target

    def use(self, parent: "Handle[Any]") -> None:
        """Keep `parent` from being destroyed before this handle is."""
        parent.add_user(self)
        self._parents.add(parent)

    def destroy(self, lane: Lane | None = None) -> None:
        """Have it destroyed once it has no users, in `lane` or its own. It does not wait."""
        with _lock:
            if self.is_doomed or self._workers.reactor.forked:
                return
            self.is_doomed = True
            self._lane = lane or self._lane
            if self._lane is not Lane.INLINE:
                _unfinished.add(self)
            is_unused = not self._users
        for collected in self._workers.collections:
            collected.append(self)
        if is_unused:
            self.job.start(self._lane)

    @property
    def may_hang(self) -> bool:
        """Whether destroying it has to wait for a peer."""
        return self._lane is Lane.WAITING or any(user.may_hang for user in list(self._users))

    def finish(self, *, hanging: bool = False) -> None:
        """After `destroy`: destroy it and its users on this thread, or wait for the worker.

        It returns early if a user is still in use or being created; and, unless `hanging` is set,
        if destroying would wait for a peer.
        """
        if self.is_doomed and (hanging or self._lane is not Lane.WAITING):
            for user in list(self._users):
                user.finish(hanging=hanging)
            if not self._users:
                self.job.run()

    def _destroy_target(self) -> None:
        try:
            if hasattr(self, "target"):
                self.target.destroy()
        except Exception as error:
            _never_freed.append(self.keep)
            if not (isinstance(error, OSError) and error.errno in _DEVICE_IS_GONE):
                logger.error("could not destroy %s: %s", self._name, error)
        finally:
            self.keep = None
            while self._parents:
                self._parents.pop().remove_user(self)
            _unfinished.discard(self)

    def remove_user(self, user: "Handle[Any]") -> None:
        with _lock:
            self._users.remove(user)
            is_due = self.is_doomed and not self._users
        if is_due:
            self.job.start(self._lane)

    def add_user(self, user: "Handle[Any]") -> None:
        with _lock:
            self._users.add(user)


def finish_destroying(*, hanging: bool = False) -> None:
    """`Handle.finish` every handle of the process that is being destroyed."""
    for handle in list(_unfinished):
        handle.finish(hanging=hanging)


def retrying(make: Callable[[], R]) -> R:
    """Call `make`. If it lacks memory, an fd or a port, finish destroying, and try once more.

    What the user has just closed may not have been given back to the kernel yet.
    """
    was_destroying = bool(_unfinished)
    try:
        return make()
    except OSError as error:
        if error.errno not in _SHORTAGES or not (was_destroying or _unfinished):
            raise
    finish_destroying()
    return make()


def _reset_after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    _unfinished.clear()


os.register_at_fork(after_in_child=_reset_after_fork)
