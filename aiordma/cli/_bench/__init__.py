"""``aiordma bench``: measure a link."""

import functools
import math
import re

import click
from click.core import ParameterSource

from .._kinds import DESCRIPTIONS
from .._options import Size, device_option, json_option
from .._output import print_json, print_table
from .client import Report, measure
from .loops import LOOPS, require, run
from .peer import local_peer
from .server import serve
from .wire import MAX_BULK_SIZE, MAX_SECONDS, MAX_SIZE, Plan

_progress = functools.partial(click.echo, err=True)


def _without_port(
    context: click.Context, parameter: click.Parameter, host: str | None
) -> str | None:
    if match := re.fullmatch(r"([^:]*|\[.*\]):(\d+)", host or ""):
        raise click.BadParameter(
            f"give the port by itself: {match[1] or '0.0.0.0'} --port {match[2]}"
        )
    return host


@click.command(context_settings={"show_default": True})
@click.argument("host", required=False, callback=_without_port)
@click.option(
    "--listen",
    metavar="ADDRESS",
    callback=_without_port,
    help="Be the server, for one client. 0.0.0.0 means every RDMA port.",
)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=7471,
    metavar="PORT",
    help="The server's port. With --listen, 0 picks a free one.",
)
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
    "--seconds",
    type=click.FloatRange(0, MAX_SECONDS, min_open=True),
    default=1.0,
    metavar="SECONDS",
    help="How long to run each of the four tests.",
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
    if listen is not None:
        _refuse(
            ("host", "size", "bulk_size", "seconds", "as_json"), "is for the client, not --listen."
        )
        run(loop, functools.partial(serve, listen, port, device, loop, _announce))
        return
    if math.isnan(seconds):
        raise click.BadParameter("nan is not a duration.", param_hint="'--seconds'")
    plan = Plan(size=size, bulk_size=bulk_size, seconds=seconds)
    client = functools.partial(measure, device=device, loop=loop, plan=plan, progress=_progress)
    if host is None:
        _refuse(("port",), "needs a HOST or --listen.")
        with local_peer(device, loop) as (host, port):
            report = run(loop, functools.partial(client, host, port))
    elif port == 0:
        raise click.BadParameter("give the port that the server printed.", param_hint="'--port'")
    else:
        report = run(loop, functools.partial(client, host, port))
    if as_json:
        print_json(report)
    else:
        _print_report(report)


def _refuse(names: tuple[str, ...], why: str) -> None:
    context = click.get_current_context()
    for parameter in context.command.params:
        name = parameter.name
        if name in names and context.get_parameter_source(name) is ParameterSource.COMMANDLINE:
            raise click.UsageError(f"{parameter.get_error_hint(context)} {why}")


def _announce(host: str, port: int) -> None:
    _progress(f"Waiting for a client on {host} port {port}")


def _print_report(report: Report) -> None:
    from humanfriendly import format_size  # slow to import

    ends = {"client": report.client, "server": report.server}
    for role, end in ends.items():
        click.echo(f"{role}: {end.loop} on {end.device} ({DESCRIPTIONS[end.kind]})")
    small, bulk = (format_size(n, binary=True) for n in (report.size, report.bulk_size))
    click.echo()
    print_table(
        [
            ("round trip, median", small, f"{report.round_trip_median_us:,.1f} us"),
            ("round trip, p99", small, f"{report.round_trip_p99_us:,.1f} us"),
            ("message rate", small, f"{report.messages_per_second:,.0f} messages/s"),
            ("write bandwidth", bulk, _bandwidth(report.write_bytes_per_second)),
            ("read bandwidth", bulk, _bandwidth(report.read_bytes_per_second)),
        ]
    )
    if any(end.kind != "hardware" for end in ends.values()):
        click.echo("\nThese figures measure software. They say nothing about an RDMA NIC.")


def _bandwidth(bytes_per_second: float) -> str:
    return f"{bytes_per_second / 1e6:,.1f} MB/s ({bytes_per_second * 8 / 1e9:,.2f} Gbit/s)"
