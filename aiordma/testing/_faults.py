"""Making the soft device misbehave."""

import random
import secrets
from collections.abc import Iterator
from contextlib import contextmanager

from .._arguments import byte_count, whole_number
from .._core import QP, Device, control_of, domain_of, state_of
from .._drivers import AsyncEvent
from .._drivers.soft.cq import SoftCq
from .._drivers.soft.nic import SoftContext
from .._drivers.soft.qp import SoftQp
from .._drivers.soft.quirks import Quirk
from .._engine import qp_of
from .._errors import Status
from .._pipe import MessagePipe


def _qp_under(connection: object) -> QP:
    inner = getattr(connection, "transport", connection)
    if isinstance(pipe := getattr(inner, "_pipe", None), MessagePipe):  # what each layer calls it
        inner = qp_of(pipe._link)  # noqa: SLF001 (hidden from the layers on a pipe)
    if not isinstance(inner, QP):
        raise TypeError(f"expected a QP or one of aiordma's connections, not {connection!r}")
    return inner


class Faults:
    """The controls of the soft NIC under a `Device`.

    All soft devices of one name on a loop share that NIC, and its faults last until the last of
    them closes.

    Each `qp` is a `QP`, or what runs on one: a `messages.Connection`, an RPC client or
    `rpc.current_connection()`, or a stream, transport or `StreamWriter` from `aiordma.streams`.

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

    def _soft(self, qp: object) -> SoftQp:
        soft = control_of(_qp_under(qp)).handle.target
        if not isinstance(soft, SoftQp) or self._nic.qps.get(soft.qp_num) is not soft:
            raise ValueError(f"{qp!r} is closed, or not on this NIC")
        return soft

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
        self._soft(qp).is_holding = True

    def held(self, qp: object) -> int:
        """How many completions are being kept back."""
        return self._soft(qp).withheld

    def release(self, qp: object, count: int | None = None) -> None:
        """Let the oldest `count` held completions through; by default all, and stop holding."""
        soft = self._soft(qp)
        if count is None:
            soft.is_holding = False
            count = soft.withheld
        soft.release(whole_number("count", count, 0, 1 << 62))

    @contextmanager
    def holding(self, qp: object) -> Iterator[None]:
        """`hold` for the length of a `with` block."""
        soft = self._soft(qp)
        soft.is_holding = True
        try:
            yield
        finally:
            soft.is_holding = False
            soft.release(soft.withheld)

    def fail(self, qp: object, status: Status, *, nth: int = 1) -> None:
        """Fail the QP's `nth` send, write, read or atomic from now, which breaks the QP.

        Each pair of a `write_many` or `read_many` counts as one.
        """
        status = Status(whole_number("status", status, min(Status).value, max(Status).value))
        if status is Status.SUCCESS:
            raise ValueError("a failure's status cannot be SUCCESS")
        soft = self._soft(qp)
        soft.planned_failures[soft.requests_posted + whole_number("nth", nth, 1, 1 << 62)] = status

    def cut(self, qp: object) -> None:
        """End the connection so that both ends notice, as when a process crashes."""
        for link in self._soft(qp).links:
            link.cut()

    def silence(self, qp: object) -> None:
        """Lose everything both ways, as when a host loses power. Only a sender notices."""
        for link in self._soft(qp).links:
            link.silence()

    def overrun(self, qp: object) -> None:
        """Overrun the QP's CQ, which kills every QP on it."""
        self._soft(qp)
        soft = state_of(_qp_under(qp).cq).handle.target
        assert isinstance(soft, SoftCq)
        soft.overrun()

    def remove_device(self) -> None:
        """Unplug the NIC. A device opened after that has been noticed gets a new one.

        A listener with no `Device` goes on, as one on a wildcard address does on real verbs.
        """
        self._nic.events.put((AsyncEvent.DEVICE_FATAL, 0))

    def limit_locked_memory(self, nbytes: int | str | None) -> None:
        """Refuse regions, CQs and QPs beyond `nbytes` in all. None lifts the limit."""
        self._nic.locked.limit = None if nbytes is None else byte_count("nbytes", nbytes)

    def limit_message_size(self, nbytes: int | str) -> None:
        """Lower the port's message limit, for QPs made from now on."""
        self._nic.max_message = byte_count("nbytes", nbytes, 8, self._nic.profile.max_message)
