"""Adopted QPs: fitting ours to what the program made, and giving it back."""

import enum
import os
import time
from contextlib import ExitStack, suppress
from typing import Any, NoReturn

from .._core import QP, Pool, QpControl, QPSettings, explained
from .._drivers import Capacity, DriverQp, verbs
from .._engine import Link, qp_of
from .._errors import ClosedError
from .._runtime import Handle, Lane, Runtime
from ._cq import AdoptedCQ, BorrowedCqState, borrow_cq
from ._device import BorrowedDomain, domain_of_pd
from ._loans import Loan
from ._tripwire import Tripwire

_RELIABLE_CONNECTED = 2
_FLUSH_SECONDS = 1.0


class _State(enum.IntEnum):
    INIT = 1
    READY_TO_RECEIVE = 2
    READY_TO_SEND = 3


class _BorrowedControl(QpControl):
    """We may not destroy the QP, yet the NIC must hold none of our buffers after the adoption."""

    domain: BorrowedDomain
    driver_qp: verbs.BorrowedQp
    cqs: list[BorrowedCqState]
    tripwire: Tripwire | None = None

    def was_connected_by_owner(self) -> bool:
        with explained("querying the QP"):
            now = self.driver_qp.query()
        if now["state"] >= _State.READY_TO_SEND:
            self.link.is_connected, qp_of(self.link).mtu = True, now["mtu"]
        return self.link.is_connected

    def disconnect(self) -> bool:
        """Flush what is left from here, where waiting for it does not hold up the loop."""
        self.link.poll()
        if self.link.has_work():
            self.link.fail(ClosedError("the QP's adoption ended with this work under way"))
        return True

    def is_disconnected(self) -> bool:
        return not self.link.has_work()

    def destroy(self, memory: object) -> None:
        with suppress(OSError):  # pyverbs has closed it or the device is gone, which does as well
            self.link.poll()
            if self.link.has_work():
                self._flush()
        super().destroy(memory)

    def _flush(self) -> None:
        self.driver_qp.to_error()
        deadline = time.monotonic() + _FLUSH_SECONDS
        while self.link.has_work():
            if any(cq.error for cq in self.cqs) or time.monotonic() > deadline:
                self.driver_qp.to_reset()
                return
            os.sched_yield()  # some devices flush from a kernel thread
            self.link.poll()


class AdoptedQP(QP):
    """A pyverbs QP on the loop, from `adopt`: a `QP` whose CQs are `AdoptedCQ`s.

    Closing it ends the adoption. With no work of aiordma's left on it, the QP stays usable.
    Otherwise it is moved to the error state, the only way to take posted work back.
    """

    cq: AdoptedCQ
    recv_cq: AdoptedCQ
    _control: _BorrowedControl

    def _destroy(self) -> None:
        super()._destroy()
        self._control.tripwire = None
        self._control.domain.release(self)


class _SendingQP(AdoptedQP):
    """One whose receives come from an SRQ, or that has no room for any."""

    def post_recv(self, local: Any) -> NoReturn:
        raise _no_receive_queue()


def _no_receive_queue() -> ValueError:
    return ValueError(
        "the QP has no receive queue of its own. Post receives to its SRQ through pyverbs, "
        "and take them with `await qp.recv_cq.poll()`"
    )


def adopt_qp(runtime: Runtime, loan: Loan, options: dict[str, Any]) -> AdoptedQP:
    fields = verbs.qp_fields(loan.pointer)
    if fields["qp_type"] != _RELIABLE_CONNECTED:
        raise ValueError(
            "only a reliable-connected (RC) QP can be adopted. "
            "Adopt this one's CQ instead, and go on posting through pyverbs"
        )
    with explained("querying the QP"):
        driver_qp = verbs.BorrowedQp(loan.lender, loan.guard)
        now = driver_qp.query()
    if now["state"] not in list(_State):
        raise ValueError(
            "the QP must be in the INIT, RTR or RTS state. "
            "Call its to_init() or to_rts() first; one that has failed must be reset before that"
        )
    capacity = driver_qp.capacity
    if not (capacity.send_depth and capacity.send_sges):
        raise ValueError("the QP has no send queue. Give it one in its QPCap, or adopt only its CQ")
    receives = not fields["srq"] and capacity.recv_depth and capacity.recv_sges
    if not receives:
        if options.get("recv_size") is not None:
            raise _no_receive_queue()
        capacity = capacity._replace(recv_depth=1)  # the least that the engine takes

    with ExitStack() as undo:
        domain = domain_of_pd(runtime, loan.related(fields["pd"], "PD"), now["port"])
        undo.callback(domain.release)
        domain.check_usable()
        if driver_qp.handle in domain.adapter.links:
            raise ValueError("the QP is adopted already. Use that adoption, or end it first")
        cqs = []
        for name in ("send_cq", "recv_cq"):
            cqs.append(borrow_cq(runtime, loan.related(fields[name], "CQ", "CQEX")))
            undo.callback(cqs[-1].close_if_unused)
        send_cq, recv_cq = cqs
        settings = _fit(domain, capacity, send_cq, recv_cq, options)
        with explained(f"querying {domain.context.name}"):
            port = domain.context.query_port(now["port"])
        pool = Pool(domain, settings)
        undo.callback(pool.pin.destroy_now)
        pool.pin.register()
        undo.pop_all()
    link = Link()
    send_cq.reserve(link, settings.send_depth)
    recv_cq.reserve(link, settings.recv_depth)
    handle = Handle[DriverQp](runtime.workers, Lane.INLINE, "a QP", pool.pin.handle)
    control = _BorrowedControl(domain, link, handle.holding(driver_qp), pool.pin, port)
    control.driver_qp, control.cqs = driver_qp, cqs
    kind = AdoptedQP if receives else _SendingQP
    qp = kind(domain.device, control, settings, pool, send_cq=send_cq.cq, recv_cq=recv_cq.cq)
    control.tripwire = Tripwire(runtime, link.destroy, loan)
    domain.adoptions.add(qp)
    if now["state"] == _State.READY_TO_SEND:
        link.is_connected, qp.mtu = True, now["mtu"]
    return qp


def _fit(
    domain: BorrowedDomain,
    capacity: Capacity,
    send_cq: BorrowedCqState,
    recv_cq: BorrowedCqState,
    options: dict[str, Any],
) -> QPSettings:
    """Programs often make a CQ smaller than its QPs' queues, and we may fill every slot."""
    settings = QPSettings.of({"recv_size": None, **options})
    send_room, recv_room = send_cq.fair_share(), recv_cq.fair_share()
    if send_cq is recv_cq:
        wanted = options.get("send_depth", min(capacity.send_depth, send_room // 2))
        recv_room = options.get("recv_depth", min(capacity.recv_depth, recv_room - wanted))
        send_room -= recv_room
    for name, room in (("send_depth", send_room), ("recv_depth", recv_room)):
        made_with = getattr(capacity, name)
        if name not in options:
            setattr(settings, name, max(min(made_with, room), 1))
        elif options[name] > made_with:
            raise ValueError(f"{name} is {options[name]}, but the QP has only {made_with} slots")
    for cq in {send_cq, recv_cq}:
        entries = (cq is send_cq) * settings.send_depth + (cq is recv_cq) * settings.recv_depth
        cq.check_room(domain, entries)
    return settings
