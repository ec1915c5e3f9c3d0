"""Adopted CQs, which keep the completions of the program's own work for `poll`."""

import copy
import struct
from collections import deque
from typing import Any
from weakref import WeakKeyDictionary

from .._arguments import whole_number
from .._core import CQ, CqState, Domain, SrqState
from .._drivers import DriverCq, verbs
from .._engine import Link
from .._errors import RdmaError
from .._runtime import Handle, Lane, Runtime, ownership_of
from ._device import BorrowedDomain, domain_of_cq
from ._loans import Loan, kind_of, neighbours
from ._tripwire import Tripwire

# `struct ibv_wc`, under the names that pyverbs' `WC` takes.
_WC_LAYOUT = struct.Struct("Qii6IHHBB")
_WC_FIELDS = (
    *("wr_id", "status", "opcode", "vendor_err", "byte_len", "imm_data", "qp_num", "src_qp"),
    *("wc_flags", "pkey_index", "slid", "sl", "dlid_path_bits"),
)

# An entry cannot be put back, so what one adoption leaves waits for the next.
_unclaimed: WeakKeyDictionary[object, deque[bytes]] = WeakKeyDictionary()


class BorrowedCqState(CqState):
    """It stays adopted while QPs use it, or while the user holds `cq` in its own right."""

    domain: BorrowedDomain

    def __init__(self, domain: BorrowedDomain, loan: Loan) -> None:
        adapter = domain.adapter
        driver_cq = verbs.borrow_cq(loan.lender, loan.guard, adapter.channel)
        handle = Handle[DriverCq](
            domain.runtime.workers, Lane.INLINE, "a CQ", adapter.channel_handle
        )
        self.entries = _unclaimed.setdefault(loan.lender, deque())
        self.pollers = domain.runtime.wait_queue()
        self._loan = loan
        super().__init__(domain, handle.holding(driver_cq), driver_cq.size)
        self.cq = AdoptedCQ(domain.device, self)
        self.ownership = ownership_of(self.cq)
        self.ownership.give_to_library()
        self.tripwire: Tripwire | None = Tripwire(domain.runtime, self.destroy, loan)
        domain.adoptions.add(self)

    def on_foreign(self, entry: bytes) -> None:
        self.entries.append(entry)
        self.pollers.wake_one()

    def fail(self, error: RdmaError) -> None:
        super().fail(error)
        self.pollers.wake_all()

    def fair_share(self) -> int:
        """The entries that one more QP may take, leaving as many for pyverbs' other QPs here."""
        qps = sum(1 for other in neighbours(self._loan.lender) if kind_of(other, "QP"))
        return min(max(self.size // max(qps, 1), 2), self.unreserved)

    def check_room(self, domain: Domain, entries: int, srq: SrqState | None = None) -> None:
        """A CQ belongs to a context, so it serves the QPs of all the PDs there."""
        is_same_context = (
            isinstance(domain, BorrowedDomain)
            and domain.context_loan.pointer == self.domain.context_loan.pointer
        )
        super().check_room(self.domain if is_same_context else domain, entries, srq)

    def release(self, link: Link) -> None:
        super().release(link)
        self.close_if_unused()

    def close_if_unused(self) -> None:
        if self.ownership.origin is None and not self.reservations:
            self.cq.abort()


def borrow_cq(runtime: Runtime, loan: Loan) -> BorrowedCqState:
    domain = domain_of_cq(runtime, loan)
    state = domain.adapter.cqs.get(loan.guard)
    return state if isinstance(state, BorrowedCqState) else BorrowedCqState(domain, loan)


class AdoptedCQ(CQ):
    """A pyverbs CQ on the loop, from `adopt` or as an adopted QP's `cq` and `recv_cq`.

    Closing it ends the adoption, and that of the QPs that use it.
    """

    _state: BorrowedCqState

    async def poll(self, *, max_entries: int | None = None) -> list[Any]:
        """Wait for completions of work that aiordma did not post: at least one, oldest first.

        They are pyverbs' own `WC` objects, as its `CQ.poll` gives them: a failure is a `status`,
        not an exception. Cancelling loses nothing. Once the adoption has ended, this gives what
        had been taken from the CQ, and then raises.

        Raises:
            ClosedError: The adoption has ended.
            ConnectionLostError: The CQ has failed, or pyverbs has closed it.
        """
        from pyverbs.cq import WC

        if max_entries is not None:
            max_entries = whole_number("max_entries", max_entries, 1, 1 << 31)
        self._runtime.reactor.check()
        state = self._state
        if not state.entries:
            state.drain()
        await state.pollers.until(lambda: state.entries or state.error)
        if not state.entries:
            assert state.error is not None
            raise copy.copy(state.error)
        count = min(max_entries or len(state.entries), len(state.entries))
        rows = [_WC_LAYOUT.unpack_from(state.entries.popleft()) for _ in range(count)]
        if state.entries:
            state.pollers.wake_one()
        return [WC(**dict(zip(_WC_FIELDS, row, strict=True))) for row in rows]

    def _destroy(self) -> None:
        super()._destroy()
        self._state.tripwire = None
        self._state.domain.release(self._state)
