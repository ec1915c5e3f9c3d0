"""Counting calls by method and outcome, and how long they took."""

from bisect import bisect_left
from time import monotonic

# The upper bounds of the latency histogram's buckets, in seconds: 1, 2.5 and 5 in each decade.
BOUNDS = (*(float(f"{step}e{power}") for power in range(-5, 2) for step in (1, 2.5, 5)), 100.0)

# Names and codes may come from a peer or from data, so the rest are counted together.
MAX_METHODS = 1024
MAX_OUTCOMES = 64
OTHER_METHOD = "(other)"


class Tally:
    """One method's counters."""

    def __init__(self) -> None:
        self.outcomes: dict[str, int] = {}
        self.buckets = [0] * (len(BOUNDS) + 1)
        self.seconds = 0.0


class Counters:
    def __init__(self) -> None:
        self.tallies: dict[str, Tally] = {}

    def count(self, method: str, outcome: str, started: float) -> None:
        seconds = monotonic() - started
        tally = self.tallies.get(method)
        if tally is None:
            if len(self.tallies) >= MAX_METHODS:
                method = OTHER_METHOD
            tally = self.tallies.setdefault(method, Tally())
        if outcome not in tally.outcomes and len(tally.outcomes) >= MAX_OUTCOMES:
            outcome = outcome.partition(":")[0]
        tally.outcomes[outcome] = tally.outcomes.get(outcome, 0) + 1
        tally.buckets[bisect_left(BOUNDS, seconds)] += 1
        tally.seconds += seconds
