"""trio, where callbacks run in system tasks."""

import logging
import math
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from contextvars import Context, copy_context
from typing import Any

import trio
from trio import lowlevel

from .interface import AddressInfo, Callback, Cancellable, Job, Run, Sleeper

logger = logging.getLogger("aiordma")


def _guarded(callback: Callback) -> None:
    try:
        callback()
    except Exception:  # one that escapes a system task ends the whole run
        logger.exception("error in callback %r", callback)


class _Job:
    def __init__(self, scope: trio.CancelScope) -> None:
        self._scope = scope

    def cancel(self) -> None:
        self._scope.cancel()

    def end(self) -> None:
        """Here the task itself calls `then`."""


class TrioLoop:
    def __init__(self) -> None:
        self.asyncio_loop: Any = None
        self.closed = False
        self._token = lowlevel.current_trio_token()
        self._callbacks: list[Callback] = []
        self._sleeping_runner: lowlevel.Task | None = None
        self._readers: dict[int, trio.CancelScope] = {}
        self._writers: dict[int, trio.CancelScope] = {}
        lowlevel.spawn_system_task(self._run_callbacks, name="aiordma callbacks")

    async def _run_callbacks(self) -> None:
        try:
            while True:
                callbacks, self._callbacks = self._callbacks, []
                for callback in callbacks:
                    _guarded(callback)
                if self._callbacks:
                    await lowlevel.checkpoint()
                else:
                    self._sleeping_runner = lowlevel.current_task()
                    await lowlevel.wait_task_rescheduled(self._stop_running)
        finally:
            self.closed = True  # system tasks are cancelled when the main task ends

    def _stop_running(self, _: object) -> lowlevel.Abort:
        self._sleeping_runner = None
        self.closed = True
        return lowlevel.Abort.SUCCEEDED

    def _start(self, run: Callable[[], Awaitable[None]]) -> trio.CancelScope:
        scope = trio.CancelScope()

        async def scoped() -> None:
            with scope:
                await run()

        if not self.closed:
            with suppress(RuntimeError):  # the run is ending, and we are not told yet
                lowlevel.spawn_system_task(scoped, name="aiordma")
        return scope

    def is_running(self) -> bool:
        return not self.closed

    def is_current(self) -> bool:
        return lowlevel.in_trio_run() and lowlevel.current_trio_token() is self._token

    def call_soon(self, callback: Callback) -> None:
        if self.closed:
            return
        self._callbacks.append(callback)
        runner, self._sleeping_runner = self._sleeping_runner, None
        if runner is not None:
            lowlevel.reschedule(runner)

    def call_soon_threadsafe(self, callback: Callback) -> None:
        with suppress(trio.RunFinishedError):
            self._token.run_sync_soon(_guarded, callback)

    def call_later(self, seconds: float, callback: Callback) -> Cancellable:
        async def fire() -> None:
            await trio.sleep(seconds)
            if not scope.cancel_called:
                _guarded(callback)

        scope = self._start(fire)
        return scope

    def _watch(
        self, wait: Callable[[int], Awaitable[None]], fd: int, callback: Callback
    ) -> trio.CancelScope:
        async def watch() -> None:
            while not scope.cancel_called:
                with suppress(trio.ClosedResourceError):  # the fd's other watcher was removed
                    await wait(fd)
                    if not scope.cancel_called:
                        _guarded(callback)

        scope = self._start(watch)
        return scope

    def _unwatch(self, watchers: dict[int, trio.CancelScope], fd: int) -> None:
        scope = watchers.pop(fd, None)
        if scope is not None and not self.closed:
            scope.cancel()
            lowlevel.notify_closing(fd)

    def add_reader(self, fd: int, callback: Callback) -> None:
        self._readers[fd] = self._watch(lowlevel.wait_readable, fd, callback)

    def remove_reader(self, fd: int) -> None:
        self._unwatch(self._readers, fd)

    def add_writer(self, fd: int, callback: Callback) -> None:
        self._writers[fd] = self._watch(lowlevel.wait_writable, fd, callback)

    def remove_writer(self, fd: int) -> None:
        self._unwatch(self._writers, fd)

    def spawn(self, run: Run, then: Callback, context: Context | None = None) -> Job:
        scope = trio.CancelScope()

        async def task() -> None:
            try:
                with scope:
                    await lowlevel.checkpoint_if_cancelled()
                    await run()
            except Exception:
                logger.exception("error in task %r", run)
            finally:
                _guarded(then)

        context = copy_context() if context is None else context.copy()
        lowlevel.spawn_system_task(task, name=run, context=context)
        return _Job(scope)

    @asynccontextmanager
    async def timeout(self, seconds: float | None) -> AsyncIterator[None]:
        with trio.move_on_after(math.inf if seconds is None else max(seconds, 0)) as scope:
            yield
        if scope.cancelled_caught:
            raise TimeoutError

    async def getaddrinfo(self, host: str, port: int) -> list[AddressInfo]:
        return list(await trio.socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))

    @lowlevel.enable_ki_protection
    async def park(self, sleeper: Sleeper) -> None:
        cancellation_is_owed = False

        def abort(_: object) -> lowlevel.Abort:
            nonlocal cancellation_is_owed
            if sleeper.withdraw():
                return lowlevel.Abort.SUCCEEDED
            cancellation_is_owed = True
            return lowlevel.Abort.FAILED

        try:
            if not sleeper.shielded:
                await lowlevel.checkpoint_if_cancelled()
            if sleeper.begin(lowlevel.current_task()):
                await lowlevel.wait_task_rescheduled(abort)
            else:
                await lowlevel.cancel_shielded_checkpoint()
            if cancellation_is_owed:
                await lowlevel.checkpoint_if_cancelled()
        except BaseException:
            sleeper.interrupted()
            raise
        sleeper.end()

    def unpark(self, task: lowlevel.Task) -> None:
        lowlevel.reschedule(task)
