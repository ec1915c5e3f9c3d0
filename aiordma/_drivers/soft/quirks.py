"""How a soft NIC misbehaves, within what real ones do."""

import enum
import random

from ..._loops import Loop
from ..._loops.interface import Callback


class Quirk(enum.Flag):
    """Legal behaviours of real NICs that have hung real programs. All are off by default.

    Attributes:
        LATE_EVENT: An entry can be polled before its event is raised, and an arm in between does
            nothing.
        EVENT_FOR_UNREAD: Arming raises an event for entries already there. It hides stranding.
        DEFERRED_ARM: Each arm but the first waits for the next poll. Implies `EVENT_FOR_UNREAD`.
        JUNK_IN_FAILURES: A failed completion's opcode and length are those of the other queue.
        INSTANT_REUSE: The NIC overwrites a buffer that it is to fill the moment it is posted.
        EVENT_AT_DESTROY: Destroying a QP leaves an event queued for each armed CQ of its.
        FAILING_ARM: Arming fails.
    """

    LATE_EVENT = enum.auto()
    EVENT_FOR_UNREAD = enum.auto()
    DEFERRED_ARM = enum.auto()
    JUNK_IN_FAILURES = enum.auto()
    INSTANT_REUSE = enum.auto()
    EVENT_AT_DESTROY = enum.auto()
    FAILING_ARM = enum.auto()


class Behaviour:
    """The quirks and the timing of one soft NIC."""

    def __init__(self, loop: Loop, quirks: frozenset[Quirk]) -> None:
        self.loop = loop
        self.quirks = quirks  # a set, as a Flag is slow to test
        self.chance: random.Random | None = None

    def after_turns(self, turns: int, callback: Callback) -> None:
        if turns:
            self.loop.call_soon(lambda: self.after_turns(turns - 1, callback))
        else:
            callback()

    def sooner_or_later(self, callback: Callback) -> None:
        self.after_turns(self.chance.choice((0, 0, 1, 2, 5)) if self.chance else 0, callback)
