"""Telling a quiet peer from a dead one, with no I/O and no clock."""

import enum

TICKS_PER_KEEPALIVE = 6


class Verdict(enum.Enum):
    ALIVE = enum.auto()
    ASK = enum.auto()
    DEAD = enum.auto()


class Keepalive:
    """It counts ticks, not seconds: however long our own loop was blocked, that is one tick."""

    def __init__(self, frames_heard: int) -> None:
        self._frames_heard = frames_heard
        self._silent_ticks = 0

    def tick(self, frames_heard: int) -> Verdict:
        if frames_heard != self._frames_heard:
            self._frames_heard, self._silent_ticks = frames_heard, 0
            return Verdict.ALIVE
        self._silent_ticks += 1
        # The silence began up to one tick before the first silent one.
        return Verdict.DEAD if self._silent_ticks >= TICKS_PER_KEEPALIVE - 1 else Verdict.ASK
