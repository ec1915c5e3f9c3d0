"""One timer for all of a loop's keepalives."""

from .._loops import Callback, Cancellable, Loop

CALLS_PER_TURN = 32  # so that a tick of thousands of connections does not stall the loop


class Ticker:
    """Calls each of its callbacks once a period. Those of one period share one timer.

    A callback's first call comes within a period. After that, calls are at least a period apart,
    however long the loop was blocked. With no callbacks there is no timer.
    """

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._groups: dict[float, _Group] = {}

    def add(self, period: float, callback: Callback) -> None:
        if period not in self._groups:
            self._groups[period] = _Group(self._loop, period)
        self._groups[period].callbacks[callback] = None

    def remove(self, period: float, callback: Callback) -> None:
        """It is not called again. Removing it twice does nothing."""
        if (group := self._groups.get(period)) is not None:
            group.callbacks.pop(callback, None)
            if not group.callbacks:
                self._groups.pop(period).timer.cancel()


class _Group:
    def __init__(self, loop: Loop, period: float) -> None:
        self.callbacks: dict[Callback, None] = {}
        self.timer: Cancellable = loop.call_later(period, self._tick)
        self._loop = loop
        self._period = period
        self._due: list[Callback] = []

    def _tick(self) -> None:
        self._due = list(reversed(self.callbacks))
        self._call_some()

    def _call_some(self) -> None:
        try:
            for _ in range(min(CALLS_PER_TURN, len(self._due))):
                if (callback := self._due.pop()) in self.callbacks:
                    callback()
        finally:  # one that raises must not stop the others
            if self.callbacks and self._due:
                self._loop.call_soon(self._call_some)
            elif self.callbacks:
                self.timer = self._loop.call_later(self._period, self._tick)
