"""What the commands print."""

import json
from collections.abc import Sequence

import click
import msgspec


def print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())


def print_json(value: object) -> None:
    click.echo(json.dumps(msgspec.to_builtins(value), indent=2))


def printable(text: str) -> str:
    """Escape control characters, so that a peer's text cannot forge lines or drive a terminal."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def announce(host: str, port: int) -> None:
    click.echo(f"Waiting for a client on {host} port {port}", err=True)
