"""Interleaved rounds, so that a machine's drift falls on every contender alike."""

import argparse
import os
import random
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from .report import Report, Row, progress

# Does about that many operations, and returns the seconds that each took.
Measure = Callable[[int], float]


class ContenderError(Exception):
    """A contender could not give a figure. The others go on."""


def calibrate(measure: Measure, seconds: float) -> int:
    """Warm up, and find how many operations last `seconds`."""
    count, each = 1, measure(1)  # cold, so never the last word
    while True:
        count = max(2 * count, int(seconds / 3 / each))
        each = measure(count)
        if each * count >= seconds / 4:
            return max(1, round(seconds / each))


def _busy_seconds() -> float:
    """Of all CPUs, since boot. It includes the kernel's work for TCP or Soft-RoCE."""
    user, nice, system, _, _, irq, softirq = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + irq + softirq) / os.sysconf("SC_CLK_TCK")


def _order(rows: Collection[Row], seed: int) -> list[Row]:
    """A test's contenders run back to back, as a shared host's speed changes within seconds.

    They are shuffled, so that nobody always follows the same neighbour.
    """
    shuffled = random.Random(seed).sample(list(rows), len(rows))
    return sorted(shuffled, key=lambda row: row.test)


def interleave(
    report: Report, measures: Mapping[Row, Measure], arguments: argparse.Namespace
) -> None:
    counts: dict[Row, int] = {}
    for number in range(arguments.rounds + 1):
        progress(f"round {number} of {arguments.rounds}" if number else "warming up")
        for row in _order(measures, seed=number):
            try:
                if row not in counts:
                    counts[row] = calibrate(measures[row], arguments.seconds)
                if number:
                    start, busy = time.perf_counter(), _busy_seconds()
                    each = measures[row](counts[row])
                    cpus = (_busy_seconds() - busy) / (time.perf_counter() - start)
                    report.busy_cpus.setdefault(row, []).append(cpus)
                    report.add(row, each * 1e6)
                    counts[row] = max(1, round(arguments.seconds / each))
            except ContenderError as error:
                progress(f"{row.contender} failed in {row.test}: {error}")
                report.notes[row] = "failed (see standard error)"
