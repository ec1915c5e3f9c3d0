"""A soft shared receive queue."""

import errno
from collections import deque
from typing import TYPE_CHECKING

from ..hot_path import DriverSrq
from .cq import Slots
from .events import os_error
from .memory import KeyTable, Sges
from .quirks import Quirk

if TYPE_CHECKING:
    from .nic import SoftContext


class SoftSrq(DriverSrq):
    def __init__(self, nic: "SoftContext", keys: KeyTable, depth: int) -> None:
        self._charged = nic.locked.charge(0, 32 * depth, "ibv_create_srq")
        self.handle = nic.new_number()
        self.receives: deque[tuple[int, Sges]] = deque()
        self.slots = Slots(depth)
        self.users = 0
        self._nic = nic
        self._keys = keys

    def post_recv(self, wr_id: int, sges: Sges) -> None:
        if len(sges) > 1:
            raise os_error(errno.EINVAL, "ibv_post_srq_recv")
        self.slots.take("ibv_post_srq_recv")
        if Quirk.INSTANT_REUSE in self._nic.behaviour.quirks:
            self._keys.spoil(sges)
        self.receives.append((wr_id, sges))

    def destroy(self) -> None:
        if self.users:
            raise os_error(errno.EBUSY, "ibv_destroy_srq")
        self._nic.locked.refund(self._charged)
