"""Where NICs, GPUs and memory are in the host, by NUMA node and PCI path."""

import ctypes
import enum
import os
import platform
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

SYSFS = Path("/sys")

_PCI_ROOT = re.compile(r"pci[0-9a-f]+:[0-9a-f]{2}")
_PCI_DEVICE = re.compile(r"[0-9a-f]+:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_GPU_VENDORS = ("0x10de", "0x1002")  # NVIDIA and AMD, which leaves out a server's VGA chip
_GPU_CLASSES = ("0x03", "0x12")  # display controllers, and accelerators
_MOVE_PAGES = {"x86_64": 279, "aarch64": 239, "riscv64": 239, "ppc64le": 301}  # libc has no wrapper


class Distance(enum.IntEnum):
    """What lies between memory and a NIC. These numbers are in a `RemoteTensorSet`'s bytes."""

    SWITCH = 0  # one PCI switch
    SWITCHES = 1  # several, but not the CPU
    HOST_BRIDGE = 2  # one PCI root complex
    NODE = 3  # one NUMA node, or nothing is known
    FAR = 4  # the link between NUMA nodes


class Place(NamedTuple):
    """Where a device or some memory is.

    Attributes:
        node: Its NUMA node; None if unknown.
        pci_path: Its root complex, the bridges below that, and itself. Empty for host memory.
    """

    node: int | None = None
    pci_path: tuple[str, ...] = ()

    @property
    def bus_id(self) -> str | None:
        return self.pci_path[-1] if self.pci_path else None


def distance(memory: Place, nic: Place) -> Distance:
    shared = len(set(memory.pci_path) & set(nic.pci_path))  # both are paths from a tree's root
    if shared > 1:  # a root port too. A switch is two bridges: its upstream port, and a downstream
        below = max(len(memory.pci_path), len(nic.pci_path)) - shared
        return Distance.SWITCH if below <= 2 else Distance.SWITCHES
    if None not in (memory.node, nic.node) and memory.node != nic.node:
        return Distance.FAR
    return Distance.HOST_BRIDGE if shared else Distance.NODE


def place_of_nic(name: str) -> Place:
    return _place_of(SYSFS / "class/infiniband" / name / "device")


def place_of_gpu(bus_id: str) -> Place:
    """`bus_id` may be as CUDA gives it: in upper case, or with a longer domain."""
    domain, _, rest = bus_id.lower().partition(":")
    return _place_of(SYSFS / "bus/pci/devices" / f"{domain.lstrip('0'):0>4}:{rest}")


def places_of_gpus() -> list[Place]:
    return [
        _place_of(folder)
        for folder in sorted(SYSFS.glob("bus/pci/devices/*"))
        if _read(folder / "vendor") in _GPU_VENDORS
        and _read(folder / "class").startswith(_GPU_CLASSES)
    ]


def nodes_of(addresses: Sequence[int]) -> list[int | None]:
    """The NUMA node of each address's page. None if it is not resident, or the kernel won't say."""
    count = len(addresses)
    nodes = (ctypes.c_int * count)()
    pages = (ctypes.c_void_p * count)(*addresses)
    number = _MOVE_PAGES.get(platform.machine())
    # With no nodes to move the pages to, the call only reports where they are.
    if number is None or ctypes.CDLL(None).syscall(
        ctypes.c_long(number), 0, ctypes.c_ulong(count), pages, None, nodes, 0
    ):
        return [None] * count
    return [node if node >= 0 else None for node in nodes]


def _place_of(link: Path) -> Place:
    """A device that is not itself on PCI, such as a subfunction, is where its parent is."""
    folder = Path(os.path.realpath(link))
    if not folder.exists():
        return Place()
    while folder.name and not _PCI_DEVICE.fullmatch(folder.name):
        folder = folder.parent
    path = [
        part for part in folder.parts if _PCI_ROOT.fullmatch(part) or _PCI_DEVICE.fullmatch(part)
    ]
    node = _read(folder / "numa_node") if path else ""  # -1 if the firmware does not say
    return Place(int(node) if node.isdecimal() else None, tuple(path))


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
