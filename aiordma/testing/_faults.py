"""Making the soft device misbehave."""

import asyncio
import numbers
import random
import secrets
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Any, TypeVar

from .._arguments import byte_count, whole_number
from .._core import QP, DatagramQP, Device, domain_of, state_of
from .._drivers import AsyncEvent
from .._drivers.soft.cq import SoftCq
from .._drivers.soft.datagrams import SoftDatagramQp
from .._drivers.soft.impairment import Impairment
from .._drivers.soft.nic import SoftContext
from .._drivers.soft.qp import SoftQp
from .._drivers.soft.quirks import Quirk
from .._engine import qp_of
from .._errors import Status
from .._pipe import MessagePipe
from .._runtime import Resource, Runtime

T = TypeVar("T")
AnyQP = QP | DatagramQP


def _is_listener(target: object) -> bool:
    return isinstance(target, Resource) and hasattr(target, "host") and hasattr(target, "port")


def _qp_under(connection: object) -> AnyQP:
    inner = getattr(connection, "transport", connection)
    if isinstance(inner, asyncio.DatagramTransport):
        inner = inner.get_extra_info("qp")
    if isinstance(pipe := getattr(inner, "_pipe", None), MessagePipe):  # what each layer calls it
        inner = qp_of(pipe._link)  # noqa: SLF001 (hidden from the layers on a pipe)
    if not isinstance(inner, AnyQP):
        raise TypeError(
            f"expected a QP, or one of aiordma's connections or listeners, not {connection!r}"
        )
    return inner


def _runtime_of(target: Any) -> Runtime:
    resource = target if _is_listener(target) else _qp_under(target)
    runtime: Runtime = resource._runtime  # noqa: SLF001 (a plain name would be public)
    return runtime


def _target_of(qp: AnyQP) -> object:
    return qp._control.handle.target  # noqa: SLF001 (a plain name would be public)


def _is_open(qp: AnyQP) -> bool:
    soft = _target_of(qp)
    return isinstance(soft, SoftQp) and _nic_of(qp).qps.get(soft.qp_num) is soft


def _nic_of(qp: AnyQP) -> Any:
    return domain_of(qp.device).context


def _accepted_by(listener: Any) -> list[AnyQP]:
    """A listener does not know the connections that it has handed over, but they have its port."""
    qps = [one for one in _runtime_of(listener).resources if isinstance(one, QP)]
    return [qp for qp in qps if qp.local and qp.local.port == listener.port and _is_open(qp)]


def _soft(qp: AnyQP) -> SoftQp:
    soft = _target_of(qp)
    assert isinstance(soft, SoftQp)
    return soft


def _impairment(qp: AnyQP) -> Impairment:
    if not isinstance(soft := _soft(qp), SoftDatagramQp):
        raise TypeError("only a DatagramQP drops, repeats and reorders; a connection is reliable")
    return soft.impairment


def _rate(name: str, value: float) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a probability, not {type(value).__name__}")
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must be from 0 to 1, not {value}")
    return value


def _on_its_loop(runtime: Runtime, action: Callable[[], T]) -> T:
    """The soft device is for one thread, so have its loop act, and block until it has."""
    loop = runtime.loop
    if loop.is_current() or not loop.is_running():
        return action()
    outcome: Future[T] = Future()

    def act() -> None:
        try:
            outcome.set_result(action())
        except Exception as error:
            outcome.set_exception(error)

    loop.call_soon_threadsafe(act)
    while not wait([outcome], 0.1).done:  # a loop that stops tells nobody
        if not (loop.is_running() or outcome.done()):
            raise ValueError("its event loop has stopped")
    return outcome.result()


def _release(soft: SoftQp, count: int | None = None) -> None:
    if count is None:
        soft.is_holding = False
        count = soft.withheld
    soft.release(count)


class Faults:
    """The controls of the soft NIC under a `Device`.

    All soft devices of one name on a loop share that NIC, and its faults last until the last of
    them closes.

    Each `qp` is a `QP`, or what runs on one: a `messages.Connection`, an RPC client or
    `rpc.current_connection()`, or a stream, transport or `StreamWriter` from `aiordma.streams`.
    It can also be any of their listeners, for all the connections that it has now; or a
    `DatagramQP`, or its transport. It may be on another loop, in another thread: the method then
    blocks until that loop has carried it out.

    Raises:
        ValueError: The device is a real one.
    """

    def __init__(self, device: Device) -> None:
        if not isinstance(device, Device):
            raise TypeError(f"expected a Device, not {type(device).__name__}")
        context = domain_of(device).context
        if not isinstance(context, SoftContext):
            raise ValueError(f"faults need the soft device, and this is {device.name}")
        self._nic = context
        self._runtime = domain_of(device).runtime

    def _apply(self, target: object, action: Callable[[AnyQP], T]) -> list[T]:
        """Call `action` for each of the target's QPs, on their loop."""
        runtime = _runtime_of(target)

        def apply() -> list[T]:
            if not _is_listener(target):
                qps = [_qp_under(target)]
            elif not (qps := _accepted_by(target)):
                raise ValueError(f"{target!r} has no connection on the soft device")
            for qp in qps:
                if not _is_open(qp) or (runtime is self._runtime and _nic_of(qp) is not self._nic):
                    raise ValueError(f"{target!r} is closed, or not on this NIC")
            return [action(qp) for qp in qps]

        return _on_its_loop(runtime, apply)

    def set_quirks(self, *quirks: Quirk) -> None:
        """Have exactly these quirks from now on, beside those of the device's profile."""
        for quirk in quirks:
            if not isinstance(quirk, Quirk):
                raise TypeError(f"expected a Quirk, not {quirk!r}")
        self._nic.behaviour.quirks = self._nic.profile.quirks.union(*quirks)

    def vary_timing(self, seed: int | None = None) -> int:
        """Delay completions and events by some loop turns, as `seed` decides. Prints the seed."""
        seed = secrets.randbits(32) if seed is None else seed
        print(f"aiordma: the soft device varies its timing with seed {seed}")
        self._nic.behaviour.chance = random.Random(seed)
        return seed

    def hold(self, qp: object) -> None:
        """Keep the QP's completions from its CQ. The work itself goes on."""
        self._hold(qp)

    def _hold(self, target: object) -> list[SoftQp]:
        def hold(qp: AnyQP) -> SoftQp:
            _soft(qp).is_holding = True
            return _soft(qp)

        return self._apply(target, hold)

    def held(self, qp: object) -> int:
        """How many completions are being kept back."""
        return sum(self._apply(qp, lambda one: _soft(one).withheld))

    def release(self, qp: object, count: int | None = None) -> None:
        """Let the oldest `count` held completions through; by default all, and stop holding."""
        count = None if count is None else whole_number("count", count, 0, 1 << 62)
        self._apply(qp, lambda one: _release(_soft(one), count))

    @contextmanager
    def holding(self, qp: object) -> Iterator[None]:
        """`hold` for the length of a `with` block."""
        held, runtime = self._hold(qp), _runtime_of(qp)
        try:
            yield
        finally:
            _on_its_loop(runtime, lambda: list(map(_release, held)))

    def fail(self, qp: object, status: Status, *, nth: int = 1) -> None:
        """Fail the QP's `nth` send, write, read or atomic from now, which breaks the QP.

        Each pair of a `write_many` or `read_many` counts as one.
        """
        status = Status(whole_number("status", status, min(Status).value, max(Status).value))
        if status is Status.SUCCESS:
            raise ValueError("a failure's status cannot be SUCCESS")
        nth = whole_number("nth", nth, 1, 1 << 62)

        def plan(qp: AnyQP) -> None:
            _soft(qp).planned_failures[_soft(qp).requests_posted + nth] = status

        self._apply(qp, plan)

    def cut(self, qp: object) -> None:
        """End the connection so that both ends notice, as when a process crashes."""

        def cut(qp: AnyQP) -> None:
            if isinstance(qp, DatagramQP):
                raise TypeError("a DatagramQP has no connection to cut; use silence()")
            for link in _soft(qp).links:
                link.cut()

        self._apply(qp, cut)

    def silence(self, qp: object) -> None:
        """Lose everything both ways, as when a host loses power. Only a sender notices."""

        def silence(qp: AnyQP) -> None:
            if isinstance(soft := _soft(qp), SoftDatagramQp):
                soft.is_silent = True
            for link in soft.links:
                link.silence()

        self._apply(qp, silence)

    def drop(self, qp: object, *, nth: int = 1) -> None:
        """Lose the `nth` datagram that the QP sends from now."""
        self._plan(qp, nth, lambda impairment: impairment.copies, 0)

    def repeat(self, qp: object, *, nth: int = 1) -> None:
        """Deliver the QP's `nth` datagram from now twice."""
        self._plan(qp, nth, lambda impairment: impairment.copies, 2)

    def reorder(self, qp: object, *, nth: int = 1, by: int = 1) -> None:
        """Keep the QP's `nth` datagram from now back until it has sent `by` more."""
        by = whole_number("by", by, 1, 1 << 62)
        self._plan(qp, nth, lambda impairment: impairment.delays, by)

    def _plan(
        self, target: object, nth: int, table: Callable[[Impairment], dict[int, int]], value: int
    ) -> None:
        nth = whole_number("nth", nth, 1, 1 << 62)

        def plan(qp: AnyQP) -> None:
            table(_impairment(qp))[_impairment(qp).sent + nth] = value

        self._apply(target, plan)

    def impair(
        self,
        qp: object,
        *,
        drop: float = 0,
        repeat: float = 0,
        reorder: float = 0,
        seed: int | None = None,
    ) -> int:
        """Do those to each datagram that the QP sends, with these probabilities. Prints the seed.

        A reordered one is kept back until the QP has sent one to three more.
        """
        rates = _rate("drop", drop), _rate("repeat", repeat), _rate("reorder", reorder)
        seed = secrets.randbits(32) if seed is None else seed

        def impair(qp: AnyQP) -> None:
            _impairment(qp).chance, _impairment(qp).rates = random.Random(seed), rates

        self._apply(qp, impair)
        print(f"aiordma: the soft device impairs datagrams with seed {seed}")
        return seed

    def overrun(self, qp: object) -> None:
        """Overrun the QP's CQ, which kills every QP on it."""

        def overrun(qp: AnyQP) -> None:
            soft = state_of(qp.cq).handle.target
            assert isinstance(soft, SoftCq)
            soft.overrun()

        self._apply(qp, overrun)

    def remove_device(self) -> None:
        """Unplug the NIC. A device opened after that has been noticed gets a new one.

        A listener with no `Device` goes on, as one on a wildcard address does on real verbs.
        """
        _on_its_loop(self._runtime, lambda: self._nic.events.put((AsyncEvent.DEVICE_FATAL, 0)))

    def limit_locked_memory(self, nbytes: int | str | None) -> None:
        """Refuse regions, CQs and QPs beyond `nbytes` in all. None lifts the limit."""
        self._nic.locked.limit = None if nbytes is None else byte_count("nbytes", nbytes)

    def limit_message_size(self, nbytes: int | str) -> None:
        """Lower the port's message limit, for QPs made from now on."""
        self._nic.max_message = byte_count("nbytes", nbytes, 8, self._nic.profile.max_message)
