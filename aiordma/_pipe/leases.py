"""The lease protocol, with no I/O. docs/protocol.md specifies it.

Lending sends nothing: the lease's slot and serial travel with the address. To end leases, the
lender sends one RECALL, and the borrower answers RETURNED once its NIC has finished with them. Only
one RECALL is unanswered at a time, so leases that end meanwhile share the next.
"""

import struct
from collections import deque
from collections.abc import Callable

from .wire import RECALL, RETURNED, Violation

MAX_LEASES = 1 << 16  # open at once, in each direction. It bounds what a borrower must remember
ENTRY = struct.Struct("!IQ")  # a slot and a serial

Send = Callable[[int, bytes], object]
Leases = list[tuple[int, int]]


class Lender:
    """A lease is open from `begin`, recalled from `recall`, and over when its callback is called.

    Args:
        send: Send a frame of this kind and body.
        body_bytes: The most that a frame's body may hold.
    """

    def __init__(self, send: Send, body_bytes: int) -> None:
        self._send = send
        self._batch = body_bytes // ENTRY.size
        self._last_serial = 0
        self._open: dict[int, tuple[int, Callable[[], object]]] = {}  # by slot
        self._free: list[int] = []
        self._due: deque[int] | None = None  # made on first use, as an empty one is large
        self._asked: list[int] = []  # the slots in the unanswered RECALL

    @property
    def is_full(self) -> bool:
        return len(self._open) == MAX_LEASES

    def begin(self, on_over: Callable[[], object]) -> tuple[int, int]:
        """Open a lease, and return its slot and serial."""
        slot = self._free.pop() if self._free else len(self._open)
        self._last_serial += 1
        self._open[slot] = self._last_serial, on_over
        return slot, self._last_serial

    def recall(self, slot: int) -> None:
        """Call this once for a lease, and only before it is over."""
        if self._due is None:
            self._due = deque()
        self._due.append(slot)
        self._ask()

    def on_returned(self, body: bytes) -> None:
        if not self._asked:
            raise Violation("returned leases that had not been recalled")
        returned, self._asked = self._asked, []
        callbacks = [self._open.pop(slot)[1] for slot in returned]
        self._free += returned
        self._ask()
        for on_over in callbacks:
            on_over()

    def on_end(self) -> None:
        """The QP is destroyed, so the peer can reach nothing, and every lease is over."""
        leases, self._open = self._open, {}
        self._due, self._asked = None, []
        for _, on_over in leases.values():
            on_over()

    def _ask(self) -> None:
        if self._due and not self._asked:
            self._asked = [self._due.popleft() for _ in range(min(len(self._due), self._batch))]
            entries = [ENTRY.pack(slot, self._open[slot][0]) for slot in self._asked]
            self._send(RECALL, b"".join(entries))


class Borrower:
    """Answers RECALLs.

    Args:
        send: As for `Lender`.
        drain: End these leases, and call back once none of their work is posted.
    """

    def __init__(self, send: Send, drain: Callable[[Leases, Callable[[], None]], object]) -> None:
        self._send = send
        self._drain = drain
        self._owes_answer = False

    def on_recall(self, body: bytes) -> None:
        if self._owes_answer:
            raise Violation("recalled leases before its last recall was answered")
        if not body or len(body) % ENTRY.size:
            raise Violation("sent a malformed recall")
        leases = list(ENTRY.iter_unpack(body))
        if max(leases)[0] >= MAX_LEASES:
            raise Violation(f"recalled a lease beyond the {MAX_LEASES} that may be open")
        self._owes_answer = True
        self._drain(leases, self._answer)

    def _answer(self) -> None:
        self._owes_answer = False
        self._send(RETURNED, b"")
