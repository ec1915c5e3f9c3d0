"""Adopted QPs: fitting ours to what the program made, and giving it back."""

import enum
import os
import time
from contextlib import ExitStack, suppress
from typing import Any, NoReturn

from .._core.diagnosis import explained
from .._core.options import Settings
from .._core.qp import QP
from .._core.runtime import Runtime
from .._drivers.hot_path import DriverQp
from .._drivers.interface import Capacity
from .._drivers.verbs import binding
from .._errors import ClosedError
from ._cq import AdoptedCQ
from ._device import BorrowedDevice, device_of_pd
from ._loans import Loan
from ._tripwire import Tripwire

_RELIABLE_CONNECTED = 2
_FLUSH_SECONDS = 1.0


class _State(enum.IntEnum):
    INIT = 1
    READY_TO_RECEIVE = 2
    READY_TO_SEND = 3


class AdoptedQP(QP):
    """A pyverbs QP on the loop, from `adopt`: a `QP` whose CQs are `AdoptedCQ`s.

    Closing it ends the adoption. With no work of aiordma's left on it, the QP stays usable.
    Otherwise it is moved to the error state, the only way to take posted work back.
    """

    device: BorrowedDevice
    cq: AdoptedCQ
    recv_cq: AdoptedCQ
    _port: binding.BorrowedQp
    _tripwire: Tripwire

    def _was_connected_by_owner(self) -> bool:
        with explained("querying the QP"):
            now = self._port.query()
        if now["state"] >= _State.READY_TO_SEND:
            self._connected, self.mtu = True, now["mtu"]
        return self._connected

    async def _wind_down(self) -> None:
        await super()._wind_down()
        self._drain_cqs()
        if self._has_work():  # flush from here, where waiting does not hold up the loop
            self._fail(ClosedError("the QP's adoption ended with this work under way"))
            await self._progress.until(lambda: not self._has_work())

    def _destroy_port(self, port: DriverQp) -> None:
        """We may not destroy it, yet on return the NIC must have let go of every buffer."""
        with suppress(OSError):  # pyverbs has closed it or the device is gone, which does as well
            self._drain_cqs()
            if self._has_work():
                self._flush()
        super()._destroy_port(port)

    def _flush(self) -> None:
        self._port.to_error()
        deadline = time.monotonic() + _FLUSH_SECONDS
        while self._has_work():
            if self.cq._cause or self.recv_cq._cause or time.monotonic() > deadline:
                self._port.to_reset()
                return
            os.sched_yield()  # some devices flush from a kernel thread
            self._drain_cqs()

    def _drain_cqs(self) -> None:
        self.cq._drain()
        self.recv_cq._drain()

    def _release(self) -> None:
        super()._release()
        del self._tripwire
        self.device._leave(self)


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
    fields = binding.qp_fields(loan.pointer)
    if fields["qp_type"] != _RELIABLE_CONNECTED:
        raise ValueError(
            "only a reliable-connected (RC) QP can be adopted. "
            "Adopt this one's CQ instead, and go on posting through pyverbs"
        )
    with explained("querying the QP"):
        port = binding.BorrowedQp(loan.lender, loan.guard)
        now = port.query()
    if now["state"] not in list(_State):
        raise ValueError(
            "the QP must be in the INIT, RTR or RTS state. "
            "Call its to_init() or to_rts() first; one that has failed must be reset before that"
        )
    capacity = port.capacity
    if not (capacity.send_depth and capacity.send_sges):
        raise ValueError("the QP has no send queue. Give it one in its QPCap, or adopt only its CQ")
    receives = not fields["srq"] and capacity.recv_depth and capacity.recv_sges
    if not receives:
        if options.get("recv_size") is not None:
            raise _no_receive_queue()
        capacity = capacity._replace(recv_depth=1)  # the least that the engine takes

    with ExitStack() as undo:
        device = device_of_pd(runtime, loan.related(fields["pd"], "PD"), now["port"])
        undo.callback(device._leave)
        if port.handle in device._adapter.qps:
            raise ValueError("the QP is adopted already. Use that adoption, or end it first")
        cqs = []
        for name in ("send_cq", "recv_cq"):
            cqs.append(AdoptedCQ._of(runtime, loan.related(fields[name], "CQ", "CQEX")))
            undo.callback(cqs[-1]._close_if_unused)
        send_cq, recv_cq = cqs
        settings = _fit(device, capacity, send_cq, recv_cq, options)
        qp = (AdoptedQP if receives else _SendingQP)(
            device, port, settings, send_cq=send_cq, recv_cq=recv_cq, port_number=now["port"]
        )
        qp._tripwire = Tripwire(runtime, qp._destroy, loan)
        device._adoptions.add(qp)
        undo.pop_all()
    if now["state"] == _State.READY_TO_SEND:
        qp._connected, qp.mtu = True, now["mtu"]
    return qp


def _fit(
    device: BorrowedDevice,
    capacity: Capacity,
    send_cq: AdoptedCQ,
    recv_cq: AdoptedCQ,
    options: dict[str, Any],
) -> Settings:
    """Programs often make a CQ smaller than its QPs' queues, and we may fill every slot."""
    settings = Settings.of({"recv_size": None, **options})
    send_room, recv_room = send_cq._fair_share(), recv_cq._fair_share()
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
        cq._check_room(device, entries)
    return settings
