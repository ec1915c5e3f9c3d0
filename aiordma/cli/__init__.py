"""The ``aiordma`` command. Each subcommand has a module of its own."""

import signal
import sys
from typing import Any

import click

from aiordma import RdmaError
from aiordma.cli._bench import bench
from aiordma.cli._check import check
from aiordma.cli._devices import devices
from aiordma.cli._doctor import doctor
from aiordma.cli._lab import lab
from aiordma.cli._ping import ping


class _Group(click.Group):
    """Gives every subcommand the same exit statuses, and no traceback for what is not a bug."""

    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except RdmaError as error:
            raise click.ClickException(str(error)) from None
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)


@click.group(cls=_Group, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="aiordma", prog_name="aiordma")
def main() -> None:
    """RDMA for Python's event loops.

    Start with `aiordma doctor`, which says whether RDMA works here and what to do if not.
    """


for _command in (bench, check, devices, doctor, lab, ping):
    main.add_command(_command)
