"""CQs and their channel: one-shot arming, overruns, and the counting of acks."""

import errno
from collections import deque
from typing import TYPE_CHECKING

from ..hot_path import DriverCq
from ..interface import AsyncEvent
from .events import EventQueue, os_error
from .quirks import Quirk

if TYPE_CHECKING:
    from .nic import SoftContext
    from .qp import SoftQp

Origin = tuple[int, int, bool]
WorkCompletion = tuple[int, int, int, int, int | None, int, Origin | None]


class Slots:
    """A work queue's room. A slot is free only once its completion, or a later one, is polled."""

    def __init__(self, depth: int) -> None:
        self.free = depth

    def take(self, verb: str) -> None:
        if not self.free:
            raise os_error(errno.ENOMEM, verb)
        self.free -= 1


Entry = tuple[WorkCompletion, Slots, int]  # and how many slots polling it frees


class SoftChannel(EventQueue["SoftCq"]):
    def get_event(self) -> "SoftCq | None":
        cq = self.get()
        if cq is not None:
            # Only this call lets the next arm count; reading the fd does not.
            cq.event_is_on_its_way = False
            cq.unacked += 1
        return cq


class SoftCq(DriverCq):
    def __init__(self, nic: "SoftContext", size: int, channel: SoftChannel) -> None:
        self._charged = nic.locked.charge(0, 64 * size, "ibv_create_cq")
        self.handle = nic.new_number()
        self.size = size
        self.qps: set[SoftQp] = set()
        self.entries: deque[Entry] = deque()
        self.unacked = 0
        self.event_is_on_its_way = False
        self.is_armed = False
        self.has_advanced = True  # an entry has been taken since the last arm
        self._nic = nic
        self._behaviour = nic.behaviour
        self._channel = channel
        self._arm_is_deferred = False
        self._was_ever_armed = False
        self._is_dead = False

    def add(self, entry: Entry, *, quietly: bool = False) -> None:
        if self._is_dead:
            return
        if len(self.entries) >= self.size:
            self.overrun()
            return
        self.entries.append(entry)
        if self.is_armed and not quietly:
            self.fire()

    def overrun(self) -> None:
        self._is_dead = True
        self._nic.events.put((AsyncEvent.CQ_ERR, self.handle))
        for qp in list(self.qps):
            qp.break_down(AsyncEvent.QP_FATAL)

    def fire(self) -> None:
        self.is_armed = False
        self.event_is_on_its_way = True
        if Quirk.LATE_EVENT in self._behaviour.quirks:
            self._behaviour.after_turns(3, self._raise_event)
        else:
            self._behaviour.sooner_or_later(self._raise_event)

    def _raise_event(self) -> None:
        if not self._is_dead:
            self._channel.put(self)

    def arm(self) -> None:
        quirks = self._behaviour.quirks
        if Quirk.FAILING_ARM in quirks:
            raise os_error(errno.EIO, "ibv_req_notify_cq")
        if self.is_armed or self._arm_is_deferred:
            raise os_error(errno.EALREADY, "ibv_req_notify_cq")  # faults on some NICs
        if self.event_is_on_its_way:
            return
        if self._nic.profile.must_poll_between_arms and not self.has_advanced:
            raise os_error(errno.EALREADY, "ibv_req_notify_cq")
        self.has_advanced = False
        if Quirk.DEFERRED_ARM in quirks and self._was_ever_armed:
            self._arm_is_deferred = True
        else:
            self._arm_now()

    def _arm_now(self) -> None:
        self.is_armed = self._was_ever_armed = True
        self._arm_is_deferred = False
        if self.entries and self._behaviour.quirks & {Quirk.EVENT_FOR_UNREAD, Quirk.DEFERRED_ARM}:
            self.fire()

    def poll(self, count: int) -> list[WorkCompletion]:
        polled: list[WorkCompletion] = []
        while self.entries and len(polled) < count:
            completion, slots, freed = self.entries.popleft()
            slots.free += freed
            polled.append(completion)
            self.has_advanced = True
        if self._arm_is_deferred:
            self._arm_now()
        return polled

    def ack_event(self) -> None:
        self.unacked -= 1

    def destroy(self) -> None:
        if self.qps:
            raise os_error(errno.EBUSY, "ibv_destroy_cq")
        if self.unacked:  # libibverbs would wait for ever, for too many acks as for too few
            self._nic.would_have_hung.append(f"a CQ with {self.unacked} unacked events")
            raise os_error(errno.EDEADLK, f"destroying {self._nic.would_have_hung[-1]}")
        self._is_dead = True
        # Its unfetched events go; the fd may stay readable, which promises nothing.
        self._channel.events = deque(cq for cq in self._channel.events if cq is not self)
        self._nic.locked.refund(self._charged)
