"""The driver for real NICs: libibverbs and librdmacm, loaded at run time."""

from collections.abc import Callable
from pathlib import Path

from ..._loops import Cancellable, Loop
from ..interface import CmChannel, Context
from . import binding
from .binding import (
    BorrowedQp,
    borrow_channel,
    borrow_context,
    borrow_cq,
    borrow_memory,
    borrow_pd,
    cq_fields,
    mr_fields,
    pd_fields,
    qp_fields,
)
from .host import locked_memory_limit, may_exceed_locked_memory_limit
from .removal import RemovalWatch

__all__ = [
    "BorrowedQp",
    "borrow_channel",
    "borrow_context",
    "borrow_cq",
    "borrow_memory",
    "borrow_pd",
    "cq_fields",
    "driver",
    "host_has_rdma",
    "locked_memory_limit",
    "may_exceed_locked_memory_limit",
    "mr_fields",
    "pd_fields",
    "qp_fields",
]


def host_has_rdma() -> bool:
    """Asks the kernel, so that a missing library is never taken for a missing NIC."""
    return any(Path("/sys/class/infiniband").glob("*"))


class VerbsDriver:
    routes_loopback = False
    blocks = True

    def nic_names(self) -> list[str]:
        return binding.nic_names()

    def open(self, name: str, loop: Loop | None) -> Context:
        return binding.open_context(name)

    def create_cm_channel(self, loop: Loop) -> CmChannel:
        return binding.CmChannel()

    def watch_removals(self, loop: Loop, on_removal: Callable[[str], object]) -> Cancellable:
        return RemovalWatch(loop, on_removal)


driver = VerbsDriver()
