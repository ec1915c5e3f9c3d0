"""A device as the commands report it: what verbs says, and what sysfs adds."""

import dataclasses
from pathlib import Path
from typing import Literal

import msgspec

from aiordma import Capabilities, DeviceInfo, PortInfo

from .._core import Place, place_of_nic
from . import _kinds

CapabilityTable = dict[str, bool | int | str | None]


class GidFacts(msgspec.Struct):
    index: int
    type: str
    address: str


class PortFacts(msgspec.Struct):
    number: int
    active: bool
    link: Literal["ethernet", "infiniband"]
    mtu: int
    lid: int
    gids: list[GidFacts]
    addresses: list[str]
    max_message: int
    rate: str | None


class DeviceFacts(msgspec.Struct):
    name: str
    kind: _kinds.Kind
    ports: list[PortFacts]
    capabilities: CapabilityTable
    driver: str | None
    firmware: str | None
    model: str | None
    numa_node: int | None
    pci_path: list[str]


def describe(device: DeviceInfo) -> DeviceFacts:
    folder = _kinds.SYSFS / device.name
    kind = _kinds.kind_of(device.name)
    # A software device's `device` is the Ethernet card that it borrows.
    is_nic = kind == "hardware"
    place = place_of_nic(device.name) if is_nic else Place()
    return DeviceFacts(
        name=device.name,
        kind=kind,
        ports=[_describe_port(device, port) for port in device.ports],
        capabilities=capability_table(device.capabilities),
        driver=_driver(folder) if is_nic else None,
        firmware=_read(folder / "fw_ver") if is_nic else None,
        model=_model(folder) if is_nic else None,
        numa_node=place.node,
        pci_path=list(place.pci_path),
    )


def capability_table(capabilities: Capabilities) -> CapabilityTable:
    return dataclasses.asdict(capabilities)


def capability_text(value: bool | int | str | None) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "unknown" if value is None else str(value)


def _describe_port(device: DeviceInfo, port: PortInfo) -> PortFacts:
    return PortFacts(
        number=port.number,
        active=port.active,
        link="ethernet" if port.ethernet else "infiniband",
        mtu=port.mtu,
        lid=port.lid,
        gids=[
            GidFacts(gid.index, gid.type.name.lower(), str(gid.ip))
            for gid in device.gids[port.number]
        ],
        addresses=[str(address) for address in device.addresses[port.number]],
        max_message=port.max_message,
        rate=_read(_kinds.SYSFS / device.name / f"ports/{port.number}/rate"),
    )


def _driver(folder: Path) -> str | None:
    """Its name, and its version if it has one, as a vendor's own build does."""
    driver = folder / "device/driver"
    if not driver.exists():
        return None
    return _join(driver.resolve().name, _read(driver / "module/version"))


def _model(folder: Path) -> str | None:
    vendor, product = _read(folder / "device/vendor"), _read(folder / "device/device")
    pci = vendor and product and f"PCI {vendor}:{product}".replace("0x", "")
    return _join(_read(folder / "hca_type"), _read(folder / "board_id"), pci)


def _join(*words: str | None) -> str | None:
    return " ".join(filter(None, words)) or None


def _read(path: Path) -> str | None:
    try:
        return path.read_text(errors="replace").strip() or None
    except OSError:
        return None
