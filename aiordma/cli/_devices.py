"""``aiordma devices``: what this host has."""

import click

import aiordma

from .._core import Place, distance, places_of_gpus
from ._describe import DeviceFacts, PortFacts, capability_text, describe
from ._kinds import DESCRIPTIONS
from ._options import json_option
from ._output import print_json, print_table


@click.command()
@json_option
def devices(as_json: bool) -> None:
    """List the RDMA devices, their ports and addresses, what each can do, and where it is.

    The soft device, which is always there, comes last.
    """
    found = [describe(device) for device in aiordma.list_devices()]
    nics = {one.name: Place(one.numa_node, tuple(one.pci_path)) for one in found if one.pci_path}
    gpus = places_of_gpus() if nics else []
    if as_json:
        print_json({"devices": found, "gpus": [_gpu_facts(gpu, nics) for gpu in gpus]})
        return
    heading = ("DEVICE", "KIND", "PORT", "STATE", "LINK", "MTU", "ADDRESSES")
    print_table([heading, *(_row(device, port) for device in found for port in device.ports)])
    click.echo()
    print_table(_capability_rows(found))
    click.echo()
    if nics:
        print_table(_topology_rows(nics, gpus))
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


def _nearest(gpu: Place, nics: dict[str, Place]) -> tuple[list[str], str]:
    """The NICs that rails use for its memory, and what lies between."""
    least = min(distance(gpu, nic) for nic in nics.values())
    return [name for name, nic in nics.items() if distance(gpu, nic) == least], least.name.lower()


def _gpu_facts(gpu: Place, nics: dict[str, Place]) -> dict[str, object]:
    nearest, way = _nearest(gpu, nics)
    return {"numa_node": gpu.node, "pci_path": gpu.pci_path, "nearest": nearest, "distance": way}


def _topology_rows(nics: dict[str, Place], gpus: list[Place]) -> list[tuple[str, ...]]:
    def row(name: str, place: Place, nearest: str) -> tuple[str, ...]:
        node = "unknown" if place.node is None else str(place.node)
        return name, str(place.bus_id), node, place.pci_path[0], nearest

    rows = [row(name, nic, "") for name, nic in nics.items()]
    for gpu in gpus:
        nearest, way = _nearest(gpu, nics)
        rows.append(row("GPU", gpu, f"{','.join(nearest)} ({way})"))
    return [("TOPOLOGY", "PCI", "NUMA NODE", "ROOT", "NEAREST NICS" if gpus else ""), *rows]
