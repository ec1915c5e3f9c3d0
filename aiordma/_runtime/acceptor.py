"""A listener's clients, from the start of their handshakes until they are accepted."""

import copy
from collections import deque
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from .._errors import ClosedError, RdmaError
from .._loops import Cancellable
from .runtime import Runtime


class Abortable(Protocol):
    def abort(self) -> None: ...


T = TypeVar("T", bound=Abortable)


class Acceptor(Generic[T]):
    """A listener's backlog. It runs no handshake itself, but times and counts them.

    The listener calls `begin` for each client, and then `finish` or `reject`. Finished connections
    are taken by `accept`, or passed to the callback given to `serve`.

    Attributes:
        error: Why no more connections will come; None while they may.
        on_end: Called once with that error.
    """

    def __init__(self, runtime: Runtime, handshake_seconds: float) -> None:
        self.error: RdmaError | None = None
        self.on_end: Callable[[RdmaError], object] = lambda _: None
        self._runtime = runtime
        self._handshake_seconds = handshake_seconds
        self._handshakes: dict[Abortable, Cancellable] = {}  # each with its deadline's timer
        self._ready: deque[T] = deque()
        self._on_connection: Callable[[T], object] | None = None
        self._arrivals = runtime.wait_queue()

    @property
    def waiting(self) -> int:
        """Handshakes, and connections not yet accepted. The listener enforces the limit."""
        return len(self._handshakes) + len(self._ready)

    def begin(self, handshake: Abortable, on_late: Callable[[], object] | None = None) -> None:
        """Start a handshake's deadline. If that passes, call `on_late` and reject it."""

        def expire() -> None:
            if on_late is not None:
                on_late()
            self.reject(handshake)

        self._handshakes[handshake] = self._runtime.loop.call_later(self._handshake_seconds, expire)

    def is_pending(self, handshake: Abortable) -> bool:
        return handshake in self._handshakes

    def reject(self, handshake: Abortable) -> None:
        """Abort a handshake, unless it is over already."""
        if (timer := self._handshakes.pop(handshake, None)) is not None:
            timer.cancel()
            handshake.abort()

    def finish(self, handshake: Abortable, connection: T) -> None:
        """Replace a pending handshake with the connection that it has made."""
        self._handshakes.pop(handshake).cancel()
        if self._on_connection is not None:
            self._on_connection(connection)
        else:
            self._ready.append(connection)
            self._arrivals.wake_one()

    async def accept(self) -> T:
        """The next connection; after the last, it raises `error`. Cancelling loses none."""
        await self._arrivals.until(lambda: self._ready or self.error)
        if not self._ready:
            assert self.error is not None
            raise copy.copy(self.error)
        return self._ready.popleft()

    def serve(self, on_connection: Callable[[T], object]) -> None:
        """From now on, give each connection to the callback, which must not raise."""
        self._on_connection = on_connection
        while self._ready:
            on_connection(self._ready.popleft())

    def fail(self, error: RdmaError) -> None:
        """Reject the handshakes. Connections that are ready can still be accepted."""
        if self.error is None:
            self.error = error
            for handshake in list(self._handshakes):
                self.reject(handshake)
            self._arrivals.wake_all()
            self.on_end(error)

    def destroy(self) -> None:
        """As `fail`, but also abort the connections that were not accepted."""
        while self._ready:
            self._ready.pop().abort()
        self.fail(ClosedError("the Listener is closed"))
