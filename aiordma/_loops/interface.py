"""All that the rest of the package needs from an event loop."""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager
from contextvars import Context
from typing import Any, Protocol

Callback = Callable[[], object]
Run = Callable[[], Coroutine[Any, Any, None]]
AddressInfo = tuple[socket.AddressFamily, socket.SocketKind, int, str, Any]


class Cancellable(Protocol):
    def cancel(self) -> object: ...


class Job(Cancellable, Protocol):
    def end(self) -> None:
        """The task may call this as its last step, to spare the loop a callback for `then`."""


class Sleeper(Protocol):
    """The engine's waiter, as a loop without futures sees it."""

    shielded: bool

    def begin(self, task: object) -> bool:
        """Start the wait; False if it is over already."""

    def withdraw(self) -> bool:
        """Try to cancel the wait; False if the task must sleep until it is woken."""

    def interrupted(self) -> None:
        """The task leaves with an exception instead of the result."""

    def end(self) -> None:
        """The task takes the result, which may be an error."""


class Loop(Protocol):
    """Once the loop has closed, scheduling and removing do nothing, so `abort()` still works."""

    asyncio_loop: asyncio.AbstractEventLoop | None

    @property
    def closed(self) -> bool: ...

    def is_running(self) -> bool: ...

    def is_current(self) -> bool: ...

    def call_soon(self, callback: Callback) -> None: ...

    def call_soon_threadsafe(self, callback: Callback) -> None:
        """For any thread, and for finalizers."""

    def call_later(self, seconds: float, callback: Callback) -> Cancellable: ...

    def add_reader(self, fd: int, callback: Callback) -> None: ...

    def remove_reader(self, fd: int) -> None: ...

    def add_writer(self, fd: int, callback: Callback) -> None: ...

    def remove_writer(self, fd: int) -> None: ...

    def spawn(self, run: Run, then: Callback, context: Context | None = None) -> Job:
        """Run a task, and call `then` however it ends, started or not.

        It runs in a copy of `context`, or of the current one.
        """

    def timeout(self, seconds: float | None) -> AbstractAsyncContextManager[object]:
        """Cancel the block after `seconds`, and raise `TimeoutError` from it."""

    def getaddrinfo(self, host: str, port: int) -> Awaitable[list[AddressInfo]]: ...

    # On asyncio a waiter is itself a future, so only other loops are asked to do these.

    def park(self, sleeper: Sleeper) -> Coroutine[Any, Any, None]: ...

    def unpark(self, task: Any) -> None: ...
