"""Telling a quiet peer from a dead one."""

import enum

from .._engine import Link
from .._runtime import current_runtime
from .ending import Ending
from .protocol import Protocol

TICKS_PER_KEEPALIVE = 6


class Verdict(enum.Enum):
    ALIVE = enum.auto()
    ASK = enum.auto()
    DEAD = enum.auto()


class Keepalive:
    """Decides when to ping and when to give up, with no I/O.

    It counts timer ticks, not seconds, so that blocking our own loop cannot make a peer seem dead.
    """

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


class KeepaliveTimer:
    """Pings the peer while it is silent, and fails the pipe if it stays so for `seconds`."""

    def __init__(self, link: Link, protocol: Protocol, ending: Ending, seconds: float) -> None:
        self._link, self._protocol, self._ending = link, protocol, ending
        self._seconds = seconds
        # The first tick may come at once, so the handshake's frames count as heard in it.
        self._keepalive = Keepalive(0)
        self._ticker = current_runtime().ticker
        self._ticker.add(seconds / TICKS_PER_KEEPALIVE, self._tick)

    def cancel(self) -> None:
        self._ticker.remove(self._seconds / TICKS_PER_KEEPALIVE, self._tick)

    def _tick(self) -> None:
        self._link.poll()  # an answer may have come while our loop was blocked
        if self._protocol.send_closed:
            return
        verdict = self._keepalive.tick(self._link.counters()["receives"])
        if verdict is Verdict.DEAD:
            self._ending.fail_as_lost(
                f"the peer has not answered within keepalive={self._seconds:g} seconds. "
                "Its process is stopped, its loop is blocked, or its host or the link is down"
            )
        elif verdict is Verdict.ASK:
            self._protocol.send_ping()
