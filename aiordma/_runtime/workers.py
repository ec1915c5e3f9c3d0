"""The threads that make blocking verbs calls, so that the loop does not."""

import enum
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from .._engine import Reactor, WaitQueue

if TYPE_CHECKING:
    from .handle import Handle

T = TypeVar("T")

# How long the loop may spend on registering in one turn, before the rest goes to threads.
# Passing a call to a thread costs about 100 µs, so small ones are quicker on the loop.
INLINE_MICROSECONDS = 600


class Lane(enum.Enum):
    """Where a call runs. Each lane has its own threads, so that slow calls hold up no others."""

    INLINE = enum.auto()  # at once, on the calling thread
    CONTROL = enum.auto()  # creating, changing and destroying
    PINS = enum.auto()  # registering and deregistering, which take longer the more memory there is
    WAITING = enum.auto()  # calls that may wait for a peer, for up to a minute


_executors: dict[Lane, ThreadPoolExecutor] = {}


def _make_executors() -> None:
    """Make each lane's pool, anew in a forked child. Threads start only when needed."""
    for lane, threads in (Lane.CONTROL, 4), (Lane.PINS, 2), (Lane.WAITING, 1024):
        _executors[lane] = ThreadPoolExecutor(threads, f"aiordma {lane.name.lower()}")


_make_executors()
os.register_at_fork(after_in_child=_make_executors)


class Job(Generic[T]):
    """A blocking call that is made once: by a worker, or by any thread that calls `run` first.

    Attributes:
        error: What it raised, until `result` has raised that.
    """

    def __init__(self, reactor: Reactor, function: Callable[[], T]) -> None:
        self.is_done = False
        self.error: Exception | None = None
        self._reactor = reactor
        self._function: Callable[[], T] | None = function
        self._result: T
        self._running = threading.RLock()
        self._callbacks: list[Callable[[], object]] = []

    def start(self, lane: Lane) -> None:
        if lane is Lane.INLINE:
            self.run()
            return
        try:
            _executors[lane].submit(self.run)
        except RuntimeError:  # the interpreter is exiting, or can start no more threads
            self.run()

    def run(self) -> None:
        """Make the call now; or, if another thread is making it, wait for that."""
        with self._running:
            function, self._function = self._function, None
            if function is None:
                return
            try:
                self._result = function()
            except Exception as error:
                self.error = error
            finally:
                del function  # before anyone is told, as it may hold the caller's buffers
                self.is_done = True
                for callback in self._take_callbacks():
                    self._reactor.loop.call_soon_threadsafe(callback)

    def then(self, callback: Callable[[], object]) -> None:
        """Call back on the loop when it is done; at once, if it already is."""
        self._callbacks.append(callback)
        if self.is_done:
            for taken in self._take_callbacks():
                taken()

    async def wait(self, *, shield: bool = False) -> None:
        """Wait until it is done, without raising its error.

        Cancelling ends only the wait. With `shield`, that is put off until the job is done.
        """
        if not self.is_done:
            done = WaitQueue(self._reactor)
            self.then(done.wake_all)
            await done.until(lambda: self.is_done, shield=shield)

    def result(self) -> T:
        """Once it is done: return its result, or raise its error. Call this only once."""
        error, self.error = self.error, None
        if error is None:
            return self._result
        try:
            raise error
        finally:
            del error  # its traceback holds this frame

    def _take_callbacks(self) -> list[Callable[[], object]]:
        """The loop and a worker may both try; `pop` gives each callback to one of them."""
        taken = []
        try:
            while True:
                taken.append(self._callbacks.pop(0))
        except IndexError:
            return taken


class Workers:
    """One loop's use of the process's worker threads."""

    def __init__(self, reactor: Reactor) -> None:
        self.reactor = reactor
        # One list for each `wait_for_destroyed` under way. `Handle.destroy` appends to all.
        self.collections: list[list[Handle[Any]]] = []
        self._inline_microseconds = 0.0

    async def run(self, lane: Lane, function: Callable[[], T]) -> T:
        """Call `function` in `lane`, and return its result. Cancelling waits for it to return."""
        job = Job(self.reactor, function)
        job.start(lane)
        try:
            await job.wait(shield=True)
        finally:
            if not (job.is_done or self.reactor.forked):  # Ctrl-C, or the coroutine was closed
                job.run()
        return job.result()

    async def wait_for_destroyed(self, destroy: Callable[[], object]) -> None:
        """Call `destroy`, and wait until each handle on which it called `Handle.destroy` is gone.

        Handles whose destruction may wait for a peer are not waited for.
        """
        handles: list[Handle[Any]] = []
        self.collections.append(handles)
        try:
            destroy()
        finally:
            self.collections.pop()
        for handle in handles:
            if not handle.may_hang:
                await handle.job.wait()

    def lane_for_pins(self, microseconds: float) -> Lane:
        """Choose where a registration of that estimated cost runs.

        It is `INLINE`, and is charged to this turn of the loop, until the turn's budget is spent.
        """
        if self._inline_microseconds + microseconds > INLINE_MICROSECONDS:
            return Lane.PINS
        if not self._inline_microseconds:
            self.reactor.loop.call_soon(self._start_turn)
        self._inline_microseconds += microseconds
        return Lane.INLINE

    def _start_turn(self) -> None:
        self._inline_microseconds = 0
