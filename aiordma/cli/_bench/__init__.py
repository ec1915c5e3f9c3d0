"""``aiordma bench``: measure a link."""

import functools

import click

from .._child import child_server
from .._kinds import DESCRIPTIONS
from .._options import (
    Seconds,
    Size,
    check_ends,
    device_option,
    json_option,
    port_option,
    without_port,
)
from .._output import announce, print_json, print_table, printable
from .client import Report, measure
from .figures import SOFTWARE_NOTE, figures
from .loops import LOOPS, require, run
from .server import run_server
from .wire import MAX_BULK_SIZE, MAX_SIZE, Plan

_progress = functools.partial(click.echo, err=True)


@click.command(context_settings={"show_default": True})
@click.argument("host", required=False, callback=without_port())
@click.option(
    "--listen",
    metavar="ADDRESS",
    callback=without_port(),
    help="Be the server, for one client. 0.0.0.0 means every RDMA port.",
)
@port_option(7471)
@device_option
@click.option("--loop", type=click.Choice(LOOPS), default="asyncio", help="The event loop.")
@click.option("--size", type=Size(MAX_SIZE), default="64", help="Of each message, up to 4k.")
@click.option(
    "--bulk-size",
    type=Size(MAX_BULK_SIZE),
    default="1MiB",
    help="Of each write and read, up to 1GiB. Each end pins this much.",
)
@click.option(
    "--seconds", type=Seconds(), default=1.0, help="How long to run each of the four tests."
)
@json_option
def bench(
    host: str | None,
    listen: str | None,
    port: int,
    device: str | None,
    loop: str,
    size: int,
    bulk_size: int,
    seconds: float,
    as_json: bool,
) -> None:
    """Measure round trip, message rate and bandwidth.

    With no HOST and no --listen, it starts both ends on this host, in two processes.

    \b
    Examples:
      aiordma bench
      aiordma bench --listen 0.0.0.0     on node1
      aiordma bench node1 --json         on node2
    """
    require(loop)
    check_ends(host, listen, port, client_only=("size", "bulk_size", "seconds", "as_json"))
    if listen is not None:
        run_server(listen, port, announce, device, loop)
        return
    plan = Plan(size=size, bulk_size=bulk_size, seconds=seconds)
    client = functools.partial(measure, device=device, loop=loop, plan=plan, progress=_progress)
    if host is None:
        with child_server(run_server, device, loop) as (host, port):
            report = run(loop, functools.partial(client, host, port))
    else:
        report = run(loop, functools.partial(client, host, port))
    if as_json:
        print_json(report)
    else:
        _print_report(report)


def _print_report(report: Report) -> None:
    ends = {"client": report.client, "server": report.server}
    for role, end in ends.items():
        click.echo(printable(f"{role}: {end.loop} on {end.device} ({DESCRIPTIONS[end.kind]})"))
    click.echo()
    print_table(figures(report))
    if any(end.kind != "hardware" for end in ends.values()):
        click.echo(f"\n{SOFTWARE_NOTE}")
