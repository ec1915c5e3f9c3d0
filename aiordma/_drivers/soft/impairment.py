"""Dropping, repeating and reordering the datagrams that one QP sends."""

import random
from collections.abc import Callable

Delivery = Callable[[], object]


class Impairment:
    """The planned faults are keyed by `sent`, the count of datagrams, which starts at 1.

    Attributes:
        copies: How often a datagram is delivered, if not once.
        delays: How many later datagrams overtake it.
        chance: If set, it drops, repeats and reorders the others at `rates`.
    """

    def __init__(self) -> None:
        self.sent = 0
        self.copies: dict[int, int] = {}
        self.delays: dict[int, int] = {}
        self.chance: random.Random | None = None
        self.rates = 0.0, 0.0, 0.0
        self._delayed: dict[int, list[Delivery]] = {}  # by the datagram that they follow

    def carry(self, deliver: Delivery) -> None:
        self.sent += 1
        copies, delay = 1, 0
        if self.chance is not None:
            drops, repeats, reorders = (self.chance.random() < rate for rate in self.rates)
            copies = 0 if drops else 1 + repeats
            delay = self.chance.randint(1, 3) if reorders else 0
        copies, delay = self.copies.pop(self.sent, copies), self.delays.pop(self.sent, delay)
        self._delayed.setdefault(self.sent + delay, [])[:0] = [deliver] * copies
        for due in self._delayed.pop(self.sent, ()):
            due()
