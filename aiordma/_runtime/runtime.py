"""What aiordma keeps for each event loop, and what becomes of it at exit and in a forked child."""

import atexit
import os
import threading
import warnings
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from .._engine import Lock, Reactor, WaitQueue
from .._loops import Run, running_loop, wrap_loop
from .handle import finish_destroying
from .ownership import Ownership
from .ticker import Ticker
from .workers import Workers


class Runtime:
    def __init__(self, identity: object) -> None:
        self.loop = wrap_loop(identity)
        self.reactor = Reactor(self.loop)
        self.workers = Workers(self.reactor)
        self.ticker = Ticker(self.loop)
        # Held strongly, oldest first: the collector must never free memory under a live QP.
        self.resources: dict[object, Ownership] = {}
        # What the loop's resources share: a context for each NIC, and an rdma_cm channel.
        self.shared: dict[object, Any] = {}
        self._sharing = Lock(self.reactor)

    def wait_queue(self) -> WaitQueue:
        return WaitQueue(self.reactor)

    @asynccontextmanager
    async def sharing(self) -> AsyncIterator[None]:
        """Hold this to find or make an entry of `shared`, so that only one task makes it."""
        if (turn := self._sharing.acquire()) is not None:
            await turn
        try:
            yield
        finally:
            self._sharing.release()

    async def run_together(self, runs: Sequence[Run]) -> None:
        """Run each in a task, and wait for all. Cancelling ends only the wait."""
        finished = self.wait_queue()
        left = len(runs)

        def then() -> None:
            nonlocal left
            left -= 1
            if not left:
                finished.wake_all()

        for run in runs:
            self.loop.spawn(run, then)
        await finished.until(lambda: not left)

    async def checkpoint(self) -> None:
        """Yield to the loop if it is due a turn. Trio requires that of every async call."""
        await self.wait_queue().until(lambda: True)

    def abort_forgotten(self) -> None:
        """Abort what is open after the loop has ended, and warn of each of the user's leaks."""
        forgotten = []
        owners_first = sorted(self.resources.items(), key=lambda item: item[1].origin is None)
        for resource, ownership in owners_first:
            if ownership.hooks is not None and ownership.origin is not None:
                forgotten.append((repr(resource), *ownership.origin))
            ownership.abort()
        finish_destroying()
        for name, file, line in forgotten:  # last, since warnings may be errors
            message = f"{name}, made at {file}:{line}, was never closed. Use `async with`."
            warnings.warn(message, ResourceWarning, stacklevel=1)


_runtimes: dict[object, Runtime] = {}
_inherited: list[Runtime] = []
_lock = threading.Lock()


def current_runtime() -> Runtime:
    identity = running_loop()
    runtime = _runtimes.get(identity)
    if runtime is None:
        with _lock:
            ended = [_runtimes.pop(key) for key, old in list(_runtimes.items()) if old.loop.closed]
            runtime = _runtimes[identity] = Runtime(identity)
        for old in ended:
            old.abort_forgotten()
    return runtime


@atexit.register
def _abort_everything() -> None:
    for runtime in list(_runtimes.values()):
        # A daemon thread's loop may still be running. The kernel frees its resources.
        if not runtime.loop.is_running():
            runtime.abort_forgotten()


def _disown_everything() -> None:
    """After a fork: the child shares its parent's fds and epoll set, so must leave them alone."""
    global _lock
    _lock = threading.Lock()
    for runtime in _runtimes.values():
        runtime.reactor.disown()
    _inherited.extend(_runtimes.values())
    _runtimes.clear()


os.register_at_fork(after_in_child=_disown_everything)
