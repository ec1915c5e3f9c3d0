"""The ``aiordma`` command. Each subcommand has a module of its own."""

import click

from aiordma.cli._lab import lab


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="aiordma")
def main() -> None:
    """RDMA for Python's event loops."""


main.add_command(lab)
