"""Adopted MRs."""

import sys

from .._core import Region
from .._drivers import Access, verbs
from .._runtime import Runtime
from ._device import BorrowedDomain, domain_of_pd
from ._loans import Loan, is_readable


class _AdoptedRegion(Region):
    _domain: BorrowedDomain

    def _destroy(self) -> None:
        super()._destroy()
        self._domain.release(self)


def adopt_mr(runtime: Runtime, loan: Loan) -> Region:
    fields = verbs.mr_fields(loan.pointer)
    addr, nbytes = fields["addr"], fields["length"]
    if not 0 < nbytes <= sys.maxsize:
        raise ValueError("an empty or implicit MR cannot be adopted. Adopt one that has a length")
    # A NIC's own memory and a dma-buf have no `buf`; a GPU's has one that the CPU cannot read.
    has_view = loan.lender.buf == addr and is_readable(addr, 1)
    domain = domain_of_pd(runtime, loan.related(fields["pd"], "PD"))
    region = _AdoptedRegion(
        domain.device,
        domain,
        addr=addr,
        nbytes=nbytes,
        keys=(fields["lkey"], fields["rkey"]),
        access=Access.LOCAL_WRITE,  # nothing records the real flags; the NIC enforces them
        source=verbs.borrow_memory(loan.lender, addr, nbytes) if has_view else None,
        owner=loan.lender,
        pin=None,
        guard=loan.guard,
    )
    domain.adoptions.add(region)
    return region
