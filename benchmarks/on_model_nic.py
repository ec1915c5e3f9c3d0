"""Run a command on the model NIC, a stand-in for libibverbs and librdmacm."""

import argparse
import os
import sys

from model_nic import launch


def setting(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    return name, value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gbps", type=float, help="time it, with links of this rate")
    parser.add_argument("--devices", type=int, help="how many, each with a link of its own")
    parser.add_argument(
        "--skip-bulk",
        action="store_true",
        help="copy only the first and last 4 KiB of a read or write, as DMA costs no CPU",
    )
    parser.add_argument("--personality", choices=launch.PERSONALITIES, help="act as this NIC")
    parser.add_argument(
        "--set",
        type=setting,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="any other setting in benchmarks/README.md",
    )
    parser.add_argument("command", nargs="+", metavar="COMMAND", help="after --")
    arguments = parser.parse_args()

    given = {
        "gbps": arguments.gbps,
        "devices": arguments.devices,
        "copy_limit": 8192 if arguments.skip_bulk else None,
    }
    settings = {name: value for name, value in given.items() if value is not None}
    variables = launch.environment(arguments.personality, **settings | dict(arguments.set))
    program = arguments.command[0]
    if program == launch.CHECK:
        program = str(launch.build() / program)
    try:
        os.execvpe(program, arguments.command, variables)
    except OSError as error:
        sys.exit(f"cannot run {program}: {error.strerror}")


if __name__ == "__main__":
    main()
