"""Adopted CQs, which keep the completions of the program's own work for `poll`."""

import copy
import struct
from collections import deque
from typing import Any
from weakref import WeakKeyDictionary

from .._core.cq import CQ
from .._core.device import Device
from .._core.options import whole_number
from .._core.qp import QP
from .._core.runtime import Runtime
from .._drivers.verbs import binding
from .._errors import RdmaError
from ._device import BorrowedDevice, device_of_cq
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


class AdoptedCQ(CQ):
    """A pyverbs CQ on the loop, from `adopt` or as an adopted QP's `cq` and `recv_cq`.

    Closing it ends the adoption, and that of the QPs that use it.
    """

    device: BorrowedDevice

    def __init__(self, device: BorrowedDevice, loan: Loan) -> None:
        port = binding.borrow_cq(loan.lender, loan.guard, device._adapter.channel)
        self._loan = loan
        self._entries = _unclaimed.setdefault(loan.lender, deque())
        self._pollers = device._runtime.wait_queue()
        super().__init__(device, port, port.size)
        self._origin = None  # until it is adopted in its own right, its QPs close it
        self._tripwire = Tripwire(self._runtime, self._let_go, loan)
        device._adoptions.add(self)

    @classmethod
    def _of(cls, runtime: Runtime, loan: Loan) -> "AdoptedCQ":
        device = device_of_cq(runtime, loan)
        cq = device._adapter.cqs.get(loan.guard)
        return cq if isinstance(cq, cls) else cls(device, loan)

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
        if not self._entries:
            self._drain()
        await self._pollers.until(lambda: self._entries or self._cause)
        if not self._entries:
            assert self._cause is not None
            raise copy.copy(self._cause)
        count = min(max_entries or len(self._entries), len(self._entries))
        rows = [_WC_LAYOUT.unpack_from(self._entries.popleft()) for _ in range(count)]
        if self._entries:
            self._pollers.wake_one()
        return [WC(**dict(zip(_WC_FIELDS, row, strict=True))) for row in rows]

    def _on_foreign(self, entry: bytes) -> None:
        self._entries.append(entry)
        self._pollers.wake_one()

    def _fail(self, error: RdmaError) -> None:
        super()._fail(error)
        self._pollers.wake_all()

    def _fair_share(self) -> int:
        """The entries that one more QP may take, leaving as many for pyverbs' other QPs here."""
        qps = sum(1 for other in neighbours(self._loan.lender) if kind_of(other, "QP"))
        return min(max(self.size // max(qps, 1), 2), self.size - self._reserved)

    def _check_room(self, device: Device, entries: int) -> None:
        """A CQ belongs to a context, so it serves the QPs of all the PDs there."""
        is_same_context = (
            isinstance(device, BorrowedDevice)
            and device._context_loan.pointer == self.device._context_loan.pointer
        )
        super()._check_room(self.device if is_same_context else device, entries)

    def _unreserve(self, qp: QP) -> None:
        super()._unreserve(qp)
        self._close_if_unused()

    def _close_if_unused(self) -> None:
        if self._origin is None and not self._reservations:
            self.abort()

    def _release(self) -> None:
        super()._release()
        del self._tripwire
        self.device._leave(self)
