"""Adopted MRs."""

import sys

from .._core.region import Region
from .._core.runtime import Runtime
from .._drivers.interface import Access
from .._drivers.verbs import binding
from ._device import BorrowedDevice, device_of_pd
from ._loans import Loan, is_readable


class _AdoptedRegion(Region):
    device: BorrowedDevice

    def _release(self) -> None:
        super()._release()
        self.device._leave(self)


def adopt_mr(runtime: Runtime, loan: Loan) -> Region:
    fields = binding.mr_fields(loan.pointer)
    addr, nbytes = fields["addr"], fields["length"]
    if not 0 < nbytes <= sys.maxsize:
        raise ValueError("an empty or implicit MR cannot be adopted. Adopt one that has a length")
    # A NIC's own memory and a dma-buf have no `buf`; a GPU's has one that the CPU cannot read.
    has_view = loan.lender.buf == addr and is_readable(addr, 1)
    device = device_of_pd(runtime, loan.related(fields["pd"], "PD"))
    region = _AdoptedRegion(
        device,
        addr=addr,
        nbytes=nbytes,
        access=Access.LOCAL_WRITE,  # nothing records the real flags; the NIC enforces them
        source=binding.borrow_memory(loan.lender, addr, nbytes) if has_view else None,
        keep=loan.lender,
        guard=loan.guard,
    )
    region._open(fields["lkey"], fields["rkey"])
    device._adoptions.add(region)
    return region
