"""Devices over a pyverbs context, which last for as long as something adopted needs them."""

import threading
from contextlib import ExitStack
from typing import Any, NoReturn

from .._core.adapter import Adapter
from .._core.device import Device
from .._core.diagnosis import explained
from .._core.runtime import Runtime
from .._drivers import verbs_driver
from .._drivers.interface import CompChannel, Context, Pd
from .._drivers.verbs import binding
from .._errors import RdmaError
from ._loans import Loan
from ._tripwire import Tripwire

# By the guard of their channel. Each event reaches one reader, so one loop has a channel.
_by_channel: dict[int, "BorrowedDevice"] = {}
_channels_lock = threading.Lock()


class BorrowedDevice(Device):
    """All that is adopted on one PD has one of these, and so have all CQs on one channel."""

    def __init__(
        self,
        adapter: Adapter,
        pd: Pd,
        port: int,
        *,
        context: Loan,
        registry: dict[Any, Any],
        key: Loan,
    ) -> None:
        super().__init__(adapter, pd, port)
        self._origin = None
        self._context_loan = context
        self._adoptions: set[object] = set()
        self._registry, self._key = registry, key.guard
        self._tripwire = Tripwire(self._runtime, self._let_go, context, key)
        registry[key.guard] = self

    def _leave(self, adoption: object = None) -> None:
        self._adoptions.discard(adoption)
        if not self._adoptions:
            self.abort()

    def _release(self) -> None:
        super()._release()
        del self._registry[self._key], self._tripwire


class _NoPd:
    def register(self, *_: object) -> NoReturn:
        raise ValueError(
            "an adopted CQ's device has no protection domain. Use the device of an adopted QP or MR"
        )

    create_qp = register

    def destroy(self) -> None:
        """There is nothing to free."""


def device_of_pd(runtime: Runtime, pd: Loan, port: int | None = None) -> BorrowedDevice:
    """The caller must join its `_adoptions`, or `_leave` at once."""
    device: BorrowedDevice | None = runtime.shared.get(pd.guard)
    if device is not None:
        return device
    loan = pd.related(binding.pd_fields(pd.pointer)["context"], "Context")
    with explained("borrowing a protection domain"):
        context = binding.borrow_context(loan.lender, loan.guard)
        port = port or _first_active_port(context)
        adapter = _adapter(runtime, context, context.create_channel())
    borrowed = binding.borrow_pd(pd.lender, pd.guard)
    return BorrowedDevice(adapter, borrowed, port, context=loan, registry=runtime.shared, key=pd)


def device_of_cq(runtime: Runtime, cq: Loan) -> BorrowedDevice:
    """The caller must join its `_adoptions`, or `_leave` at once."""
    fields = binding.cq_fields(cq.pointer)
    loan = cq.related(fields["context"], "Context")
    if not fields["channel"]:
        raise ValueError(
            "the CQ has no completion channel, so nothing could wake the loop. "
            "Make it with one: CQ(context, size, None, CompChannel(context))"
        )
    channel = cq.related(fields["channel"], "CompChannel")
    with _channels_lock, explained("borrowing a completion channel"):
        device = _by_channel.get(channel.guard)
        if device is None:
            context = binding.borrow_context(loan.lender, loan.guard)
            port = _first_active_port(context)
            borrowed = binding.borrow_channel(channel.lender, channel.guard)
            adapter = _adapter(runtime, context, borrowed)
            device = BorrowedDevice(
                adapter, _NoPd(), port, context=loan, registry=_by_channel, key=channel
            )
    if device._runtime is not runtime:
        raise RdmaError(
            "a CQ on this completion channel is adopted on another event loop. "
            "End that adoption first, or give each loop a CompChannel of its own."
        )
    return device


def _adapter(runtime: Runtime, context: Context, channel: CompChannel) -> Adapter:
    with ExitStack() as undo:
        undo.callback(channel.destroy)
        adapter = Adapter(runtime, verbs_driver, context, channel)
        undo.pop_all()
    return adapter


def _first_active_port(context: Context) -> int:
    numbers = range(1, context.capabilities.ports + 1)
    return next((number for number in numbers if context.query_port(number).active), 1)
