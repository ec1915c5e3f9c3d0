"""A benchmark's common options, its samples, and their tables."""

import argparse
import ast
import json
import platform
import shlex
import statistics
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import humanfriendly

from aiordma._core import QPSettings
from aiordma.cli._kinds import DESCRIPTIONS, kind_of


class Row(NamedTuple):
    test: str
    contender: str


class Test(NamedTuple):
    title: str
    unit: str = "µs"


class Target(NamedTuple):
    """`row` is at most, or at least, `limit` times `base`; with no `base`, `limit` itself."""

    row: Row
    limit: float
    base: Row | None = None
    at_least: bool = False


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def describe_device(name: str) -> str:
    return f"{name} ({DESCRIPTIONS[kind_of(name)]})"


def _qp_option(text: str) -> tuple[str, Any]:
    name, _, literal = text.partition("=")
    try:
        value = ast.literal_eval(literal)
        QPSettings.of({name: value})
    except (SyntaxError, TypeError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"{text}: {error}") from None
    return name, value


def output_file(text: str) -> Path:
    """Tried now, so that a long run is not lost at its end."""
    try:
        Path(text).touch()
    except OSError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return Path(text)


def make_parser(doc: str | None, *, rounds: int, seconds: float) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=doc)
    add = parser.add_argument
    add("--rounds", type=int, default=rounds, help=f"samples of each figure ({rounds})")
    add("--seconds", type=float, default=seconds, help=f"length of a sample ({seconds})")
    add("--only", default="", metavar="NAMES", help="tests and contenders, with commas between")
    add("--json", type=output_file, metavar="PATH", help="save every sample here")
    add(
        "--qp",
        type=_qp_option,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a QP option for aiordma, such as busy_poll=0; may be repeated",
    )
    return parser


def add_sizes_option(parser: argparse.ArgumentParser, default: str) -> None:
    """`arguments.sizes` then has each size in bytes, by its name as given."""

    def sizes(text: str) -> dict[str, int]:
        return {name: humanfriendly.parse_size(name) for name in text.split(",")}

    parser.add_argument("--sizes", type=sizes, default=default, help="with commas between")


def select(rows: Sequence[Row], only: str) -> list[Row]:
    """Named tests narrow the tests, and named contenders the contenders."""
    names = set(filter(None, only.split(",")))
    tests, contenders = {row.test for row in rows}, {row.contender for row in rows}
    chosen = [
        row
        for row in rows
        if row.test in (names & tests or tests)
        and row.contender in (names & contenders or contenders)
    ]
    if names - tests - contenders or not chosen:
        sys.exit(f"--only takes tests from {sorted(tests)}, contenders from {sorted(contenders)}")
    return chosen


@dataclass
class Report:
    setting: str
    tests: dict[str, Test]
    rows: list[Row]
    targets: Sequence[Target]
    samples: dict[Row, list[float]] = field(default_factory=dict)
    notes: dict[Row, str] = field(default_factory=dict)
    busy_cpus: dict[Row, list[float]] = field(default_factory=dict)

    def add(self, row: Row, value: float) -> None:
        if row in self.rows:
            self.samples.setdefault(row, []).append(value)

    def finish(self, arguments: argparse.Namespace) -> None:
        """Print, save, and exit with 1 if a contender failed. A missed target is no failure."""
        options = ", ".join(f"{name}={value}" for name, value in arguments.qp)
        setting = self.setting + (f", QP options {options}" if options else "")
        print(f"{setting}. Python {platform.python_version()}, Linux {platform.release()}.\n")
        heading = "test", "contender", "median", "min to max", "busy CPUs", "rounds"
        print_table(heading, self._figures())
        if verdicts := list(self._verdicts()):
            print()
            print_table(("what", "target", "measured", ""), verdicts)
        if arguments.json:
            results = [
                {
                    **row._asdict(),
                    **self.tests[row.test]._asdict(),
                    "samples": self.samples.get(row, []),
                    "note": self.notes.get(row),
                }
                for row in self.rows
            ]
            saved = {"command": shlex.join(sys.argv), "setting": setting, "results": results}
            arguments.json.write_text(json.dumps(saved, indent=1))
        sys.exit(any(note.startswith("failed") for note in self.notes.values()))

    def _figures(self) -> Iterable[Sequence[str]]:
        for row in self.rows:
            title, unit = self.tests[row.test]
            values, note = self.samples.get(row), self.notes.get(row, "")
            if values:
                median = f"{_number(statistics.median(values))} {unit}".strip()
                spread = f"{_number(min(values))} to {_number(max(values))}"
                busy = self.busy_cpus.get(row)
                cpus = f"{statistics.mean(busy):.1f}" if busy else ""
                yield title, row.contender, median, spread, cpus, f"{len(values)} {note}".strip()
            else:
                yield title, row.contender, note or "not run", "", "", ""

    def _verdicts(self) -> Iterable[Sequence[str]]:
        for row, limit, base, at_least in self.targets:
            if row not in self.rows or (base and base not in self.rows):
                continue
            what, unit = f"{row.test}: {row.contender}", self.tests[row.test].unit
            if base:
                other = base.contender if base.test == row.test else " of ".join(base)
                what, unit = f"{what} / {other}", "times"
            goal = f"at {'least' if at_least else 'most'} {limit:g} {unit}".strip()
            ours = self.samples.get(row)
            theirs = self.samples.get(base) if base else [1.0]
            if not ours or not theirs or statistics.median(theirs) <= 0:
                yield what, goal, "not run", ""
                continue
            value = statistics.median(ours) / statistics.median(theirs)
            is_met = value >= limit if at_least else value <= limit
            yield what, goal, _number(value), "met" if is_met else "**missed**"


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def print_table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    lines = [heading, ["---"] * len(heading), *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("|", " | ".join(map(str.ljust, line, widths)), "|")
