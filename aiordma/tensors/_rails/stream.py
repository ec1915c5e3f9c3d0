"""Items that arrive once and in order, over rails that may die under them. No I/O.

An end sends on one rail at a time, and keeps each item until it is acknowledged. On another rail it
starts again from the oldest of those. So a receiver sees repeats, but never a gap.
"""

from collections import deque
from collections.abc import Callable

from ..._pipe import Violation
from .wire import ACK, ACK_FRAME, ITEM, ITEM_HEADER, WINDOW

ACK_EVERY = WINDOW // 4

Item = tuple[int, bytes | memoryview]  # its kind and its body


class Stream:
    """One stream, both ways.

    Attributes:
        waiting: Items that the peer's window has no room for yet.
        unacknowledged: The frames that were sent, and may have to be sent again.
        inbox: Items that have arrived, for `take`.
    """

    def __init__(self, number: int, send: Callable[[bytes], object]) -> None:
        self.waiting: deque[Item] = deque()
        self.unacknowledged: deque[bytes] = deque()
        self.inbox: deque[Item] = deque()
        self.sent = 0
        self._number = number
        self._send = send
        self._peer_took = 0
        self._received = self._taken = 0
        self._told_received = self._told_taken = 0

    def put(self, kind: int, body: bytes | memoryview) -> None:
        self.waiting.append((kind, body))
        self._send_waiting()

    def take(self) -> Item:
        self._taken += 1
        if self._taken - self._told_taken >= ACK_EVERY:
            self.acknowledge()
        return self.inbox.popleft()

    def acknowledge(self) -> None:
        self._told_received, self._told_taken = self._received, self._taken
        self._send(ACK_FRAME.pack(ACK, self._number, self._received, self._taken))

    def send_again(self) -> None:
        """`send` now goes to another rail, and the last may have lost anything."""
        if self._received:
            self.acknowledge()
        for frame in self.unacknowledged:
            self._send(frame)

    def on_item(self, place: int, kind: int, body: memoryview) -> bool:
        """Put it in the inbox and return True, unless it is a repeat."""
        if place < self._received:
            return False
        if place > self._received or place >= self._told_taken + WINDOW:
            raise Violation("sent an item out of order, or past the window")
        self._received += 1
        self.inbox.append((kind, body))
        if self._received - self._told_received >= ACK_EVERY:
            self.acknowledge()
        return True

    def on_ack(self, received: int, taken: int) -> None:
        """One from a dead rail may come after a newer one."""
        if not taken <= received <= self.sent:
            raise Violation("acknowledged items that it had not been sent")
        while len(self.unacknowledged) > self.sent - received:
            self.unacknowledged.popleft()
        self._peer_took = max(self._peer_took, taken)
        self._send_waiting()

    def _send_waiting(self) -> None:
        while self.waiting and self.sent < self._peer_took + WINDOW:
            kind, body = self.waiting.popleft()
            frame = ITEM_HEADER.pack(ITEM, self._number, self.sent, kind) + body
            self.sent += 1
            self.unacknowledged.append(frame)
            self._send(frame)
