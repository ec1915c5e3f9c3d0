"""``aiordma devices``: what this host has."""

import click

import aiordma

from ._describe import DeviceFacts, PortFacts, capability_text, describe
from ._kinds import DESCRIPTIONS
from ._options import json_option
from ._output import print_json, print_table


@click.command()
@json_option
def devices(as_json: bool) -> None:
    """List the RDMA devices, their ports and addresses, and what each can do.

    The soft device, which is always there, comes last.
    """
    found = [describe(device) for device in aiordma.list_devices()]
    if as_json:
        print_json({"devices": found})
        return
    heading = ("DEVICE", "KIND", "PORT", "STATE", "LINK", "MTU", "ADDRESSES")
    print_table([heading, *(_row(device, port) for device in found for port in device.ports)])
    click.echo()
    print_table(_capability_rows(found))
    click.echo()
    for kind in dict.fromkeys(device.kind for device in found):
        click.echo(f"{kind}: {DESCRIPTIONS[kind]}")
    if all(device.kind == "tcp" for device in found):
        click.echo("No RDMA device was found. `aiordma doctor` says why.", err=True)


def _row(device: DeviceFacts, port: PortFacts) -> tuple[str, ...]:
    lid = [f"LID {port.lid}"] if port.link == "infiniband" else []
    return (
        device.name,
        device.kind,
        str(port.number),
        "active" if port.active else "down",
        port.link,
        str(port.mtu),
        " ".join(lid + port.addresses) or "none",
    )


def _capability_rows(found: list[DeviceFacts]) -> list[list[str]]:
    """A host often has eight NICs of one kind, so those that are alike share a column."""
    columns: dict[tuple[str, ...], list[str]] = {}
    for device in found:
        values = tuple(map(capability_text, device.capabilities.values()))
        columns.setdefault(values, []).append(device.name)
    rows = zip(found[0].capabilities, *columns, strict=True)
    return [["CAPABILITY", *map(",".join, columns.values())], *map(list, rows)]
