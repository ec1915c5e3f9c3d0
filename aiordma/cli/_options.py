"""Options that several subcommands share."""

from typing import TYPE_CHECKING, Any

import click

from aiordma._core.options import byte_count

device_option = click.option(
    "--device",
    metavar="NAME",
    help="A NIC, `hardware` (any real one) or `soft` (TCP, not RDMA). By default $AIORDMA_DEVICE.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, not a table.")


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
