"""Memory that the peer has been told to read, until it releases it."""

from collections.abc import Callable

from .._core import Pin
from .._engine import Loan, RegionSlice


class LentOffer:
    """A slice of the caller's region."""

    pinned_bytes = 0
    is_mutable = True

    def __init__(self, part: RegionSlice, on_close: Callable[[], object]) -> None:
        self.remote = part.remote
        self.release = Loan(part, on_close).release


class PinnedOffer:
    """A piece of a buffer, pinned for this offer."""

    def __init__(self, pin: Pin, is_mutable: bool) -> None:
        self.pinned_bytes = pin.nbytes
        self.is_mutable = is_mutable
        self.remote = pin.remote
        self.release = pin.destroy_now


Offer = LentOffer | PinnedOffer
