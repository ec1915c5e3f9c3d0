"""asyncio and uvloop."""

import asyncio
import socket
from asyncio import Task, _get_running_loop
from contextlib import AbstractAsyncContextManager, suppress
from contextvars import Context, copy_context
from typing import NoReturn

from ._python_frame import in_python_frame
from .interface import AddressInfo, Callback, Cancellable, Job, Run, Sleeper


class _NeverFires:
    def cancel(self) -> None:
        pass


class _Job:
    """A task's done callback."""

    def __init__(self, task: Task[None], then: Callback, running: set[Task[None]]) -> None:
        self._task, self._then, self._running = task, then, running
        running.add(task)

    def __call__(self, task: Task[None]) -> None:
        self._running.discard(task)
        self._then()

    def cancel(self) -> None:
        self._task.cancel()

    def end(self) -> None:
        self._task.remove_done_callback(self)
        self(self._task)


class AsyncioLoop:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.asyncio_loop: asyncio.AbstractEventLoop | None = loop
        self._loop = loop
        self._context = Context()  # spares a copy for each callback
        self._tasks: set[Task[None]] = set()  # the loop holds tasks weakly

    @property
    def closed(self) -> bool:
        return self._loop.is_closed()

    def is_running(self) -> bool:
        return self._loop.is_running()

    def is_current(self) -> bool:
        return _get_running_loop() is self._loop

    def call_soon(self, callback: Callback) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon(callback, context=self._context)

    def call_soon_threadsafe(self, callback: Callback) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(callback)

    def call_later(self, seconds: float, callback: Callback) -> Cancellable:
        if self.closed:
            return _NeverFires()
        return self._loop.call_later(seconds, callback, context=self._context)

    def add_reader(self, fd: int, callback: Callback) -> None:
        if not self.closed:
            self._loop.add_reader(fd, callback)

    def remove_reader(self, fd: int) -> None:
        if not self.closed:
            self._loop.remove_reader(fd)

    def add_writer(self, fd: int, callback: Callback) -> None:
        if not self.closed:
            self._loop.add_writer(fd, callback)

    def remove_writer(self, fd: int) -> None:
        if not self.closed:
            self._loop.remove_writer(fd)

    def spawn(self, run: Run, then: Callback, context: Context | None = None) -> Job:
        # The task copies it too, but an eager one may spawn again, and a context is entered once.
        context = copy_context() if context is None else context.copy()
        # Not `context=`, which a task factory need not take.
        task = context.run(self._loop.create_task, in_python_frame(run))
        job = _Job(task, then, self._tasks)
        task.add_done_callback(job, context=context)
        return job

    def timeout(self, seconds: float | None) -> AbstractAsyncContextManager[object]:
        return asyncio.timeout(seconds)

    async def getaddrinfo(self, host: str, port: int) -> list[AddressInfo]:
        return list(await self._loop.getaddrinfo(host, port, type=socket.SOCK_STREAM))

    def park(self, sleeper: Sleeper) -> NoReturn:
        raise TypeError("on asyncio a waiter is awaited as a future")

    def unpark(self, task: object) -> NoReturn:
        raise TypeError("on asyncio a waiter is resolved as a future")
