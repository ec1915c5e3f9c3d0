"""``aiordma check``: try everything that two devices claim."""

import sys

import click

from .._child import child_server
from .._options import (
    Seconds,
    check_ends,
    device_option,
    json_option,
    port_option,
    without_port,
)
from .._output import announce, print_json
from .catalogue import CHECKS
from .control import Plan
from .report import Result, print_report, progress_line
from .runner import run_client, run_server

_NAMES = [each.name for each in CHECKS]


@click.command(context_settings={"show_default": True})
@click.argument("host", required=False, callback=without_port())
@click.option(
    "--listen",
    is_flag=False,
    flag_value="::",
    metavar="[ADDRESS]",
    callback=without_port(),
    help="Be the server, for one client. With no ADDRESS, on every address.",
)
@port_option(7472, "TCP port")
@device_option
@click.option(
    "--only",
    type=click.Choice(_NAMES),
    metavar="CHECK",
    multiple=True,
    help=f"Run `connect` and this check alone. May be repeated. One of: {', '.join(_NAMES)}.",
)
@click.option(
    "--timeout", type=Seconds(), default=30.0, help="The deadline of each check, in each direction."
)
@json_option
def check(
    host: str | None,
    listen: str | None,
    port: int,
    device: str | None,
    only: tuple[str, ...],
    timeout: float,
    as_json: bool,
) -> None:
    """Try everything that two devices claim, and verify the data.

    It runs each operation at each size boundary, cancellation, closing, the completion rules under
    load, messages and RPC, all in both directions, and measures the speed. Both ends print a
    report that can go into a bug report as it is.

    HOST must be an address of the other host's RDMA port. With no HOST and no --listen, it starts
    both ends on this host, in two processes. The exit status is 1 if any check failed.

    \b
    Examples:
      aiordma check
      aiordma check --listen      on node1
      aiordma check node1         on node2
    """
    check_ends(host, listen, port, client_only=("only", "timeout"))
    plan = Plan([_NAMES[0], *(only or _NAMES)], timeout)
    if listen is not None:
        report = run_server(listen, port, announce, device, _progress)
    elif host is not None:
        report = run_client(host, port, device, plan, _progress)
    else:
        with child_server(run_server, device) as (host, port):
            report = run_client(host, port, device, plan, _progress)
    if as_json:
        print_json(report)
    else:
        print_report(report)
    sys.exit(0 if report.passed else 1)


def _progress(result: Result) -> None:
    click.echo(progress_line(result), err=True)
