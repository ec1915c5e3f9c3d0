"""Await what pyverbs has made: `async with aiordma.pyverbs.adopt(qp) as qp`."""

from ._adopt import adopt
from ._cq import AdoptedCQ
from ._qp import AdoptedQP

__all__ = ["AdoptedCQ", "AdoptedQP", "adopt"]
