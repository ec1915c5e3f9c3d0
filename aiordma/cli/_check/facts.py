"""What a report says of each host, and of the device that its connections went through."""

import platform
import re
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import msgspec

import aiordma
from aiordma import QP, RdmaError
from aiordma._drivers import locked_memory_limit

from .._describe import CapabilityTable, DeviceFacts, capability_table, describe
from .._kinds import Kind, kind_of


class HostFacts(msgspec.Struct):
    aiordma: str
    python: str
    system: str
    kernel: str
    libibverbs: str | None
    locked_memory: Annotated[int, msgspec.Meta(ge=0)] | None
    devices: list[DeviceFacts]

    @classmethod
    def gather(cls) -> "HostFacts":
        try:
            devices = [describe(device) for device in aiordma.list_devices()]
        except RdmaError:  # `connect` fails too, and gives the cause
            devices = []
        return cls(
            aiordma=version("aiordma"),
            python=platform.python_version(),
            system=_system(),
            kernel=f"{platform.release()} {platform.machine()}",
            libibverbs=_libibverbs_version(),
            locked_memory=locked_memory_limit(),
            devices=devices,
        )


class Nic(msgspec.Struct):
    """The device that the route picked, and the address on it."""

    name: str
    kind: Kind
    address: str
    path_mtu: int | None
    capabilities: CapabilityTable

    @classmethod
    def of(cls, qp: QP) -> "Nic":
        assert qp.local is not None
        device = qp.device
        table = capability_table(device.capabilities)
        return cls(device.name, kind_of(device.name), qp.local.host, qp.mtu, table)

    @property
    def is_iwarp(self) -> bool:
        return self.capabilities.get("transport") == "iwarp"


def _system() -> str:
    try:
        return platform.freedesktop_os_release()["PRETTY_NAME"]
    except OSError:
        return platform.system()


def _libibverbs_version() -> str | None:
    """From the name of the loaded file. In 1.14.44.0, the 44.0 is rdma-core's release."""
    maps = Path("/proc/self/maps").read_text(errors="replace")
    found = re.search(r"/libibverbs\.so\.([\d.]+)$", maps, re.MULTILINE)
    return found[1] if found else None
