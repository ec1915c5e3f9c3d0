"""``aiordma devices``: what this host has."""

from typing import Any

import click

import aiordma
from aiordma import DeviceInfo, GidType, PortInfo

from ._kinds import DESCRIPTIONS, kind_of
from ._options import json_option
from ._output import print_json, print_table


@click.command()
@json_option
def devices(as_json: bool) -> None:
    """List the RDMA devices, their ports and their addresses.

    The soft device, which is always there, comes last.
    """
    found = aiordma.list_devices()
    if as_json:
        print_json({"devices": [_describe(device) for device in found]})
        return
    heading = ("DEVICE", "KIND", "PORT", "STATE", "LINK", "MTU", "ADDRESSES")
    print_table([heading, *(_row(device, port) for device in found for port in device.ports)])
    click.echo()
    for kind in dict.fromkeys(kind_of(device.name) for device in found):
        click.echo(f"{kind}: {DESCRIPTIONS[kind]}")
    if len(found) == 1:
        click.echo("No RDMA device was found. `aiordma doctor` says why.", err=True)


def _link(port: PortInfo) -> str:
    return "ethernet" if port.ethernet else "infiniband"


def _row(device: DeviceInfo, port: PortInfo) -> tuple[str, ...]:
    addresses = dict.fromkeys(
        str(gid.ip)
        for gid in device.gids[port.number]
        if gid.type is not GidType.IB and not gid.ip.is_link_local
    )
    return (
        device.name,
        kind_of(device.name),
        str(port.number),
        "active" if port.active else "down",
        _link(port),
        str(port.mtu),
        (" ".join(addresses) or "none") if port.ethernet else f"LID {port.lid}",
    )


def _describe(device: DeviceInfo) -> dict[str, Any]:
    ports = [
        {
            "number": port.number,
            "active": port.active,
            "link": _link(port),
            "mtu": port.mtu,
            "lid": port.lid,
            "gids": [
                {"index": gid.index, "type": gid.type.name.lower(), "address": str(gid.ip)}
                for gid in device.gids[port.number]
            ],
        }
        for port in device.ports
    ]
    return {"name": device.name, "kind": kind_of(device.name), "ports": ports}
