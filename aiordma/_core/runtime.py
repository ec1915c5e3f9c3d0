"""What aiordma keeps for each event loop, and what becomes of it at exit and in a forked child."""

import atexit
import os
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from .._engine import Reactor, WaitQueue
from .._loops import Run, running_loop, wrap_loop


class Tracked(Protocol):
    _origin: tuple[str, int] | None

    @property
    def closed(self) -> bool: ...

    def abort(self) -> None: ...


class Runtime:
    def __init__(self, identity: object) -> None:
        self.loop = wrap_loop(identity)
        self.reactor = Reactor(self.loop)
        # Held strongly, oldest first: the collector must never free memory under a live QP.
        self.resources: dict[Tracked, None] = {}
        # What the loop's resources share: a context for each NIC, and an rdma_cm channel.
        self.shared: dict[object, Any] = {}

    def wait_queue(self) -> WaitQueue:
        return WaitQueue(self.reactor)

    async def in_thread(self, job: Callable[[], object]) -> None:
        """Run `job` off the loop. A cancellation is raised only after it has ended."""
        finished = self.wait_queue()
        errors: list[BaseException] = []
        ended: list[bool] = []

        def run() -> None:
            try:
                job()
            except BaseException as error:
                errors.append(error)

        def then() -> None:
            ended.append(True)
            finished.wake_all()

        self.loop.start_thread(run, then)
        await finished.until(lambda: ended, shield=True)
        if errors:
            raise errors.pop()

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
        """For calls that need no wait: on trio they must yield all the same."""
        await self.wait_queue().until(lambda: True)

    def abort_forgotten(self) -> None:
        forgotten = []
        for resource in sorted(self.resources, key=lambda resource: resource._origin is None):
            if not resource.closed:
                if resource._origin is not None:
                    forgotten.append((repr(resource), *resource._origin))
                resource.abort()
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
        # A daemon thread's loop may be running yet. Its resources stay held, for the kernel to end.
        if not runtime.loop.is_running():
            runtime.abort_forgotten()


def _disown_everything() -> None:
    """A child shares the parent's fds and epoll set: it must destroy nothing, remove no reader."""
    global _lock
    _lock = threading.Lock()
    for runtime in _runtimes.values():
        runtime.reactor.disown()
    _inherited.extend(_runtimes.values())
    _runtimes.clear()


os.register_at_fork(after_in_child=_disown_everything)
