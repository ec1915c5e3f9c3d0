"""Counts the soft device's live objects, as the kernel counts a NIC's."""

import functools

from aiordma._drivers.soft.cm import SoftCmId
from aiordma._drivers.soft.cq import SoftCq
from aiordma._drivers.soft.memory import SoftMr
from aiordma._drivers.soft.nic import SoftPd
from aiordma._drivers.soft.qp import SoftQp
from aiordma._drivers.soft.srq import SoftSrq


def _tracked(kind):
    """A token for each instance that is not destroyed, even if it has been collected."""
    live, create, destroy = set(), kind.__init__, kind.destroy

    @functools.wraps(create)
    def created(self, *args, **kwargs):
        create(self, *args, **kwargs)
        self.census_token = object()
        live.add(self.census_token)

    @functools.wraps(destroy)
    def destroyed(self):
        destroy(self)
        live.discard(getattr(self, "census_token", None))

    kind.__init__, kind.destroy = created, destroyed
    return live


_KINDS = {"pd": SoftPd, "qp": SoftQp, "cq": SoftCq, "mr": SoftMr, "cm_id": SoftCmId, "srq": SoftSrq}
_LIVE = {name: _tracked(kind) for name, kind in _KINDS.items()}


def soft_objects():
    return {name: len(live) for name, live in _LIVE.items()}
