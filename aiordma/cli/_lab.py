"""``aiordma lab``: run a command on Soft-RoCE or Soft-iWARP."""

import signal
import sys
from pathlib import Path
from typing import Literal

import click

from aiordma._arguments import byte_count

_MIN_MEMORY_MIB = 256


def _mebibytes(context: click.Context, parameter: click.Parameter, text: str) -> int:
    try:
        size = byte_count("it", text) >> 20
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a size such as 512M or 2G.") from None
    if size < _MIN_MEMORY_MIB:
        raise click.BadParameter(f"a guest needs at least {_MIN_MEMORY_MIB}M.")
    return size


@click.command(context_settings={"allow_interspersed_args": False, "show_default": True})
@click.option(
    "--device",
    type=click.Choice(["rxe", "siw"]),
    default="rxe",
    help="The guests' RDMA device: Soft-RoCE as rxe0, or Soft-iWARP as siw0. "
    "If the kernel lacks siw, it is built once and cached.",
)
@click.option(
    "--hosts",
    type=click.IntRange(1, 2),
    default=1,
    help="Guests to boot. With 2, `lab-peer COMMAND` runs a command on the second.",
)
@click.option(
    "--timeout",
    type=click.IntRange(0, 10**9),
    default=1800,
    metavar="SECONDS",
    help="Stop the guests after this long, boot included; 0 for no limit.",
)
@click.option("--cpus", type=click.IntRange(1, 255), default=2, help="CPUs of each guest.")
@click.option(
    "--memory", default="2G", callback=_mebibytes, metavar="SIZE", help="Memory of each guest."
)
@click.option(
    "--kernel",
    type=click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path),
    help="A boot/vmlinuz-RELEASE to boot, with its lib/modules/RELEASE under the same root. "
    "By default an installed kernel is used, or Debian's newest is fetched and cached.",
)
@click.option(
    "--writable",
    type=click.Path(exists=True, file_okay=False, writable=True, resolve_path=True, path_type=Path),
    multiple=True,
    help="Let writes under this directory reach the host. May be repeated.",
)
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def lab(
    device: Literal["rxe", "siw"],
    hosts: int,
    timeout: int,
    cpus: int,
    memory: int,
    kernel: Path | None,
    writable: tuple[Path, ...],
    command: tuple[str, ...],
) -> None:
    """Run COMMAND on Soft-RoCE or Soft-iWARP, with no RDMA NIC.

    COMMAND runs as root in a QEMU guest that has one RDMA device and no network to the outside.
    It gets your files, working directory, environment and standard streams. What it writes to
    files is discarded, except under --writable. The device's name is in $AIORDMA_LAB_DEVICE, and
    its addresses are in $AIORDMA_LAB_ADDRESS and $AIORDMA_LAB_ADDRESS6.

    The exit status is COMMAND's, or 124 at the time limit, or 125 if the lab itself fails.

    \b
    Examples:
      aiordma lab -- ibv_devinfo
      aiordma lab --writable reports -- pytest --junitxml reports/junit.xml
      aiordma lab --device siw --hosts 2 -- lab-peer rdma link
    """
    # Imported here, so that the other subcommands do not pay for it.
    from aiordma.testing._lab import LabError, Options, run

    # As exceptions, these signals stop the guests and remove the run's files on the way out.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda received, frame: sys.exit(128 + received))

    options = Options(
        device=device,
        hosts=hosts,
        timeout=timeout or None,
        cpus=cpus,
        memory_mib=memory,
        kernel=kernel,
        writable=writable,
    )
    try:
        sys.exit(run(command, options))
    except LabError as error:
        click.echo(f"aiordma lab: {error}", err=True)
        sys.exit(error.status)
