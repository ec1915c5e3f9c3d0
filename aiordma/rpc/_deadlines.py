"""One timer for the timeouts of all a listener's calls."""

import math
from time import monotonic
from typing import Protocol

from .._loops import Cancellable, Loop

# The client's own cancellation should usually come first. This also bounds how often it sweeps.
SLACK_SECONDS = 0.05


class Expiring(Protocol):
    def expire(self) -> None: ...


class Deadlines:
    """Cancels calls whose clients have not done so in time, being blocked or cut off.

    A timer for each call would cost more than the call, and nearly all end in time.

    Attributes:
        expiries: When each call times out. A call that ends removes itself.
    """

    def __init__(self, loop: Loop) -> None:
        self.expiries: dict[Expiring, float] = {}
        self._loop = loop
        self._timer: Cancellable | None = None
        self._earliest = math.inf  # the expiry for which the timer is set

    def add(self, call: Expiring, expiry: float) -> None:
        self.expiries[call] = expiry
        if expiry < self._earliest:
            self._set_timer(expiry)

    def cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer, self._earliest = None, math.inf

    def _set_timer(self, expiry: float) -> None:
        self.cancel_timer()
        seconds = max(0.0, expiry - monotonic()) + SLACK_SECONDS
        self._timer, self._earliest = self._loop.call_later(seconds, self._sweep), expiry

    def _sweep(self) -> None:
        self.cancel_timer()
        now = monotonic()
        for call in [call for call, expiry in self.expiries.items() if expiry <= now]:
            del self.expiries[call]
            call.expire()
        if self.expiries:
            self._set_timer(min(self.expiries.values()))
