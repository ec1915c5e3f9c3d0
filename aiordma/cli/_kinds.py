"""Whether a device is hardware, so that no command passes software off as a NIC."""

from pathlib import Path
from typing import Literal

SYSFS = Path("/sys/class/infiniband")

Kind = Literal["hardware", "software", "tcp"]
DESCRIPTIONS: dict[Kind, str] = {
    "hardware": "an RDMA NIC",
    "software": "RDMA in software, such as Soft-RoCE; not a NIC",
    "tcp": "aiordma's stand-in over TCP; not RDMA",
}


def is_soft(name: str) -> bool:
    """Whether it names the soft device, plain or with a profile."""
    return name.partition(":")[0] == "soft"


def kind_of(name: str) -> Kind:
    if is_soft(name):
        return "tcp"
    # Older kernels hang rxe and siw on the Ethernet card that they borrow, so a bus device alone
    # proves nothing. Users can rename a device, but rxe keeps its `parent`.
    folder = SYSFS / name
    borrows = name.startswith(("rxe", "siw")) or (folder / "parent").exists()
    return "hardware" if (folder / "device").exists() and not borrows else "software"
