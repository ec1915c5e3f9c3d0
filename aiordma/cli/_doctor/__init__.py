"""``aiordma doctor``: why RDMA does not work here, and what to do."""

import os
import shutil
import sys
import textwrap
from collections.abc import Iterator

import click

from .._kinds import is_soft
from .._options import device_option
from .finding import Finding, Verdict
from .gpus import check_gpus
from .host import check_device_files, check_kernel, check_libraries, check_locked_memory
from .ports import check_ports
from .transfer import check_transfer

_COLOURS = {Verdict.OK: "green", Verdict.WARN: "yellow", Verdict.FAIL: "red"}


@click.command()
@device_option
def doctor(device: str | None) -> None:
    """Check that RDMA works here, and say how to cure what does not.

    It looks at the libraries, the devices and their files, each port's state, addresses, GIDs and
    MTU, and the locked-memory limit. Then it moves data through each usable device, within this
    host, and finds by which path each would reach each GPU's memory.

    The exit status is 0 if nothing failed, and 1 otherwise. A host with no RDMA device fails,
    unless the soft device is asked for.
    """
    failures = 0
    for finding in _examine(device or os.environ.get("AIORDMA_DEVICE") or "hardware"):
        _print(finding)
        failures += finding.verdict is Verdict.FAIL
    if failures:
        click.echo(f"\n{failures} failed. Start with the first: the others may follow from it.")
        sys.exit(1)
    click.echo("\nNothing failed. To try the link to another host, run `aiordma check`.")


def _examine(device: str) -> Iterator[Finding]:
    if is_soft(device):
        yield Finding(
            Verdict.WARN,
            "devices",
            "the soft device is selected. It runs over TCP, and is not RDMA.",
            "To check RDMA, run `aiordma doctor --device hardware`.",
        )
        yield check_transfer(device)
        yield from check_gpus([device])
        return
    can_load = yield from check_libraries()
    nics = yield from check_kernel(None if device == "hardware" else device)
    nics = yield from check_device_files(nics)
    nics = yield from check_ports(nics if can_load else [])
    yield check_locked_memory()
    yield from map(check_transfer, nics)
    yield from check_gpus(nics)


def _print(finding: Finding) -> None:
    verdict = click.style(f"{finding.verdict.value:<6}", fg=_COLOURS[finding.verdict])
    width = shutil.get_terminal_size().columns - 21 if sys.stdout.isatty() else sys.maxsize
    paragraphs = [finding.detail, f"Cure: {finding.cure}"] if finding.cure else [finding.detail]
    lines = [
        line
        for paragraph in paragraphs
        for line in textwrap.wrap(paragraph, max(width, 30), break_on_hyphens=False)
    ]
    click.echo(f"{verdict}{finding.check:<15}" + f"\n{'':21}".join(lines))
