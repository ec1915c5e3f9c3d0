"""Options that several subcommands share."""

import math
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click
from click.core import ParameterSource

from aiordma._arguments import byte_count

F = TypeVar("F", bound=Callable[..., Any])
MAX_SECONDS = 3600

device_option = click.option(
    "--device",
    metavar="NAME",
    help="A NIC, `hardware` (any real one) or `soft` (TCP, not RDMA). By default $AIORDMA_DEVICE.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, not a table.")


def port_option(default: int, kind: str = "port") -> Callable[[F], F]:
    return click.option(
        "--port",
        type=click.IntRange(0, 65535),
        default=default,
        metavar="PORT",
        help=f"The server's {kind}. With --listen, 0 picks a free one.",
    )


def without_port(
    usage: str = "{host} --port {port}",
) -> Callable[[click.Context, click.Parameter, str | None], str | None]:
    """A callback that answers `HOST:PORT` with the right `usage`."""

    def check(context: click.Context, parameter: click.Parameter, host: str | None) -> str | None:
        if match := re.fullmatch(r"([^:]*|\[.*\]):(\d+)", host or ""):
            right = usage.format(host=match[1] or "0.0.0.0", port=match[2])
            raise click.BadParameter(f"give the port by itself: {right}")
        return host

    return check


def check_ends(
    host: str | None, listen: str | None, port: int, *, client_only: tuple[str, ...]
) -> None:
    """For a command that is a client, a server or both: refuse what is not for that role."""
    if listen is not None:
        _refuse(("host", *client_only), "is for the client, not --listen.")
    elif host is None:
        _refuse(("port",), "needs a HOST or --listen.")
    elif port == 0:
        raise click.BadParameter("give the port that the server printed.", param_hint="'--port'")


def _refuse(names: tuple[str, ...], why: str) -> None:
    context = click.get_current_context()
    for parameter in context.command.params:
        name = parameter.name
        if name in names and context.get_parameter_source(name) is ParameterSource.COMMANDLINE:
            raise click.UsageError(f"{parameter.get_error_hint(context)} {why}")


if TYPE_CHECKING:
    _IntegerType = click.ParamType[int]
else:
    _IntegerType = click.ParamType  # which is not generic in click 8.2


class Size(_IntegerType):
    """A number of bytes, or text such as `64k` or `1MiB`."""

    name = "size"

    def __init__(self, largest: int) -> None:
        self._largest = largest

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        try:
            return byte_count("it", value, 1, self._largest)
        except ValueError as error:
            self.fail(str(error), param, ctx)


class Seconds(click.FloatRange):
    """A duration of up to an hour."""

    name = "seconds"

    def __init__(self, *, zero: bool = False) -> None:
        super().__init__(0, MAX_SECONDS, min_open=not zero)

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        seconds: float = super().convert(value, param, ctx)
        if math.isnan(seconds):
            self.fail("nan is not a duration.", param, ctx)
        return seconds
