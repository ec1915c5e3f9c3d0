"""The soft device's round trip between processes, beside asyncio's streams over TCP."""

from contextlib import ExitStack
from functools import partial

from harness.processes import Pair
from harness.report import Report, Row, Target, Test, describe_device, make_parser, select
from harness.rounds import interleave

OURS, THEIRS = Row("round-trip", "qp"), Row("round-trip", "tcp")


def main() -> None:
    parser = make_parser(__doc__, rounds=9, seconds=0.5)
    parser.add_argument("--loop", choices=["asyncio", "uvloop"], default="asyncio")
    arguments = parser.parse_args()
    settings = {
        "host": "127.0.0.1",
        "device": "soft",
        "qp_options": dict(arguments.qp),
        "loop": arguments.loop,
    }
    report = Report(
        f"{describe_device('soft')}, two processes, {arguments.loop}",
        {"round-trip": Test("64 B round trip")},
        select([OURS, THEIRS], arguments.only),
        [Target(OURS, 3, THEIRS)],
    )
    with ExitStack() as stack:
        measures = {
            row: partial(Pair(stack, row.contender, settings).measure, row.test)
            for row in report.rows
        }
        interleave(report, measures, arguments)
    report.finish(arguments)


if __name__ == "__main__":
    main()
