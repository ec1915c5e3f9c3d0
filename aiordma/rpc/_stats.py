"""What a listener or a client has done."""

import itertools
import math
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path

from .._pipe import MessagePipe
from ..messages import ConnectionStats
from ._counters import BOUNDS, Counters, Tally

_SYSFS = Path("/sys/class/infiniband")
# Each vendor names its own counters, so those of trouble are known by these words.
_TROUBLE = re.compile("err|drop|discard|down|timeout|out_of_|duplicate|rnr|nak|retr", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True, slots=True)
class MethodStats:
    """One method's calls and streams that have ended.

    Attributes:
        outcomes: How many ended in each way: `ok`, `error`, `error:CODE` for an `Error`, `refused`,
            `cancelled`, `timeout` or `lost`.
        seconds: Their total duration.
        latency: A cumulative histogram. For each bound in seconds, from 10 µs to infinity, how many
            took no longer.
    """

    outcomes: dict[str, int]
    seconds: float
    latency: dict[float, int] = field(repr=False)

    @property
    def calls(self) -> int:
        """How many there were in all."""
        return self.latency[math.inf]

    def quantile(self, fraction: float) -> float:
        """The histogram's lowest bound within which that fraction of them ended, such as 0.99."""
        if not 0 <= fraction <= 1:
            raise ValueError(f"fraction must be from 0 to 1, not {fraction}")
        wanted = max(1, fraction * self.calls)
        return next(bound for bound, count in self.latency.items() if count >= wanted)


@dataclass(frozen=True, kw_only=True, slots=True)
class Stats(ConnectionStats):
    """From `Listener.stats` or `Client.stats`. The counters add up all its connections so far.

    Attributes:
        connections: Those that are open now.
        connections_made: All that there have been.
        open_calls: Calls and streams that have been sent, and not yet answered.
        methods: By name. Empty unless `count_calls` is on.
        devices: The names of the NICs that its connections have used.
    """

    connections: int
    connections_made: int
    open_calls: int
    methods: dict[str, MethodStats] = field(hash=False)
    devices: tuple[str, ...]

    def port_errors(self) -> dict[tuple[str, int], dict[str, int]]:
        """Read the kernel's error counters for each `(device, port)`, as they are now.

        They count all of the host's traffic. Some NICs take milliseconds to answer, so on a busy
        loop call this in a thread. The soft device has none.
        """
        return {
            (device, int(port.name)): _errors_of(port)
            for device in self.devices
            for port in sorted((_SYSFS / device).glob("ports/*"))
        }


class Ledger:
    """The counts that outlast a connection.

    Attributes:
        counters: Those of calls, or None while they are off.
    """

    def __init__(self, count_calls: bool) -> None:
        self.counters = Counters() if count_calls else None
        self._pipes: dict[MessagePipe, None] = {}
        self._made = 0
        self._ended: Counter[str] = Counter({one.name: 0 for one in fields(ConnectionStats)})
        self._devices: dict[str, None] = {}

    def count_calls(self) -> Counters:
        if self.counters is None:
            self.counters = Counters()
        return self.counters

    def add(self, pipe: MessagePipe) -> None:
        self._pipes[pipe] = self._devices[pipe.device.name] = None
        self._made += 1

    def remove(self, pipe: MessagePipe) -> None:
        """Keep the counts of a pipe that has been closed."""
        if pipe in self._pipes:
            del self._pipes[pipe]
            self._ended.update(pipe.counters())

    def stats(self, open_calls: int, shared_bytes: int = 0) -> Stats:
        """`shared_bytes` are pinned for several connections together."""
        totals = self._ended.copy()
        totals["pinned_bytes"] += shared_bytes
        for pipe in self._pipes:
            totals.update(pipe.counters())
        tallies = {} if self.counters is None else self.counters.tallies
        return Stats(
            **totals,
            connections=sum(pipe.connected for pipe in self._pipes),
            connections_made=self._made,
            open_calls=open_calls,
            methods={name: _stats_of(tally) for name, tally in tallies.items()},
            devices=tuple(self._devices),
        )


def _stats_of(tally: Tally) -> MethodStats:
    latency = dict(zip((*BOUNDS, math.inf), itertools.accumulate(tally.buckets), strict=True))
    return MethodStats(outcomes=dict(tally.outcomes), seconds=tally.seconds, latency=latency)


def _errors_of(port: Path) -> dict[str, int]:
    errors = {}
    for path in sorted((*port.glob("counters/*"), *port.glob("hw_counters/*"))):
        if _TROUBLE.search(path.name):
            with suppress(OSError, ValueError):  # one that the NIC lacks fails, or reads "N/A"
                errors[path.name] = int(path.read_text())
    return errors
