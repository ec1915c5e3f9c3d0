"""Devices over a pyverbs context, which last for as long as something adopted needs them."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NoReturn

from .._core import Adapter, Device, Domain, explained
from .._drivers import CompChannel, Context, Pd, verbs, verbs_driver
from .._errors import RdmaError
from .._runtime import Handle, Lane, Runtime, ownership_of
from ._loans import Loan
from ._tripwire import Tripwire

# By the guard of their channel. Each event reaches one reader, so one loop has a channel.
_by_channel: dict[int, "BorrowedDomain"] = {}
_channels_lock = threading.Lock()


class BorrowedDomain(Domain):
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
        handle = Handle[Pd](adapter.runtime.workers, Lane.INLINE, "a PD", adapter.context_handle)
        super().__init__(adapter, handle.holding(pd))
        self.context_loan = context
        self.adoptions: set[object] = set()
        self.device = _BorrowedDevice(self, port, self._forget)
        ownership = ownership_of(self.device)
        ownership.give_to_library()
        self._registry, self._key = registry, key.guard
        self._tripwire = Tripwire(self.runtime, ownership.fail, context, key)
        registry[key.guard] = self

    def release(self, adoption: object = None) -> None:
        """The device is closed with its last adoption."""
        self.adoptions.discard(adoption)
        if not self.adoptions:
            self.device.abort()

    def _forget(self) -> None:
        del self._registry[self._key], self._tripwire


class _BorrowedDevice(Device):
    def __init__(self, domain: Domain, port: int, on_closed: Callable[[], object]) -> None:
        super().__init__(domain, port)
        self._on_closed = on_closed

    def _destroy(self) -> None:
        super()._destroy()
        self._on_closed()


class _NoPd:
    def register(self, *_: object) -> NoReturn:
        raise ValueError(
            "an adopted CQ's device has no protection domain. Use the device of an adopted QP or MR"
        )

    create_qp = create_datagram_qp = create_ah = create_srq = register_dmabuf = register

    def destroy(self) -> None:
        """There is nothing to free."""


def domain_of_pd(runtime: Runtime, pd: Loan, port: int | None = None) -> BorrowedDomain:
    """Add an adoption to it or release it, or it leaks."""
    domain: BorrowedDomain | None = runtime.shared.get(pd.guard)
    if domain is not None:
        return domain
    loan = pd.related(verbs.pd_fields(pd.pointer)["context"], "Context")
    with explained("borrowing a protection domain"):
        context = verbs.borrow_context(loan.lender, loan.guard)
        port = port or _first_active_port(context)
        adapter = _adapter(runtime, context, context.create_channel())
    borrowed = verbs.borrow_pd(pd.lender, pd.guard)
    return BorrowedDomain(adapter, borrowed, port, context=loan, registry=runtime.shared, key=pd)


def domain_of_cq(runtime: Runtime, cq: Loan) -> BorrowedDomain:
    """Add an adoption to it or release it, or it leaks."""
    fields = verbs.cq_fields(cq.pointer)
    loan = cq.related(fields["context"], "Context")
    if not fields["channel"]:
        raise ValueError(
            "the CQ has no completion channel, so nothing could wake the loop. "
            "Make it with one: CQ(context, size, None, CompChannel(context))"
        )
    channel = cq.related(fields["channel"], "CompChannel")
    with _channels_lock, explained("borrowing a completion channel"):
        domain = _by_channel.get(channel.guard)
        if domain is None:
            context = verbs.borrow_context(loan.lender, loan.guard)
            port = _first_active_port(context)
            borrowed = verbs.borrow_channel(channel.lender, channel.guard)
            adapter = _adapter(runtime, context, borrowed)
            domain = BorrowedDomain(
                adapter, _NoPd(), port, context=loan, registry=_by_channel, key=channel
            )
    if domain.runtime is not runtime:
        raise RdmaError(
            "a CQ on this completion channel is adopted on another event loop. "
            "End that adoption first, or give each loop a CompChannel of its own."
        )
    return domain


def _adapter(runtime: Runtime, context: Context, channel: CompChannel) -> Adapter:
    with ExitStack() as undo:
        undo.callback(channel.destroy)
        # Inline, since pyverbs may free the context as soon as an adoption has ended.
        ours = Handle[Context](runtime.workers, Lane.INLINE, "a context").holding(context)
        events = Handle[CompChannel](runtime.workers, Lane.INLINE, "a completion channel", ours)
        adapter = Adapter(runtime, verbs_driver, Lane.INLINE, ours, events.holding(channel))
        undo.pop_all()
    return adapter


def _first_active_port(context: Context) -> int:
    numbers = range(1, context.capabilities.ports + 1)
    return next((number for number in numbers if context.query_port(number).active), 1)
