"""Cutting transfers into slices for the rails that have room, and posting lost ones again. No I/O.

A slice is *settled* once nothing more of it can reach memory:

- A read, when it completes, or our QP is destroyed.
- A write, when it has completed and the peer has answered a FLUSH that followed it; or when both
  ends' QPs are destroyed. Completing is not enough: on iWARP the bytes may still be in flight, and
  on any NIC they are not ordered against another NIC's.

A lost slice is posted again only when it is settled, and a transfer ends only when all its slices
are. So no write of a dead rail can land after that.
"""

from collections import deque
from collections.abc import Callable, Sequence

from ..._errors import LeaseEndedError, RdmaError
from ..._pipe import Violation
from .wire import FLUSH, MAX_RAILS

SMALLEST_SLICE = 256 << 10
EFFICIENT_SLICE = 4 << 20  # its time at 400 Gb/s is about what the loop needs to serve 8 rails
LARGEST_SLICE = 32 << 20
SLICES_AHEAD = 2  # the NIC works on one while the loop replaces the other
MOST_SLICES_AHEAD = 64  # of small transfers
SLICES_PER_FLUSH = 16  # bounds what a rail's death loses

_FLUSH_FRAME = bytes([FLUSH])
_LEASE_ENDED = (
    "the peer has ended the lease on this memory, most often because its call was cancelled or "
    "timed out. Give up the transfer; the rails still work."
)


class Rail:
    """One connection of a link. A subclass does the I/O.

    Attributes:
        is_up: The peer has it too, so it may carry slices and streams.
        is_failing: It takes no more slices, and will be destroyed.
        is_fenced: The peer has destroyed its end.
        cause: Why it is failing, or gone.
        share: Its part of what the link moved while its last slice was posted.
        pushed, pulled: The bytes of its slices that have completed.
    """

    def __init__(self, number: int, device_id: int) -> None:
        self.number = number
        self.slot = number % MAX_RAILS
        self.device_id = device_id
        self.their_device_id = 0
        self.is_up = self.is_failing = self.is_fenced = False
        self.cause: str | None = None
        self.share = 1 / MAX_RAILS
        self.pushed = self.pulled = 0
        self.posted: dict[Slice, None] = {}
        self.posted_bytes = 0
        self.unconfirmed: deque[Slice] = deque()  # writes, in the order of posting
        self.flushing = 0  # how many of those the unanswered FLUSH follows
        self.wants_flush = False

    def send(self, frame: bytes) -> None:
        """Send it after all that was sent or posted so far. It never waits or raises."""
        raise NotImplementedError

    @property
    def has_unsent(self) -> bool:
        """Whether frames given to `send` have yet to reach the NIC."""
        return False

    def destroy(self) -> None:
        """Start destroying the QP. `Session.on_destroyed` follows, but not within this call."""
        raise NotImplementedError


class Part:
    """Those tensors of a transfer that are equally near to each rail. A subclass does the I/O.

    Attributes:
        ranges: What is yet to be posted, as `[start, stop]`.
        keeps_near: Only the nearest rails may move it. Else the others help once they are idle.
    """

    def __init__(self, nbytes: int, keeps_near: bool) -> None:
        self.ranges: deque[list[int]] = deque([[0, nbytes]] if nbytes else [])
        self.keeps_near = keeps_near

    def distance(self, rail: Rail) -> int | None:
        """None if either end has not registered it on the rail's device."""
        raise NotImplementedError

    def post(self, piece: "Slice", most: int) -> int:
        """Post up to `most` bytes from `piece.start`, and return how many; 0 if the QP has failed.

        `piece.on_done` follows, but not within this call.
        """
        raise NotImplementedError


class Transfer:
    """One `pull` or `push`.

    Attributes:
        lease: The slot and the serial of the peer's lease, if any.
        error: Why no more of it is posted.
        left: Its bytes that are yet to be posted.
        posted, unsettled: How many of its slices are.
        is_over: It will post nothing more, and its slices are settled.
        on_change: Called when it is over; and after an error, whenever a slice ends.
    """

    def __init__(
        self,
        parts: Sequence[Part],
        is_push: bool,
        lease: tuple[int, int] | None,
        on_change: Callable[[], object],
    ) -> None:
        self.parts, self.is_push, self.lease, self.on_change = parts, is_push, lease, on_change
        self.nbytes = self.left = sum(stop for part in parts for _, stop in part.ranges)
        self.error: RdmaError | None = None
        self.posted = self.unsettled = 0
        self.is_over = False
        self.choices: dict[Rail, list[Part]] = {}  # nearest first, for the rails that have any


class Slice:
    __slots__ = (
        "is_confirmed", "link_moved", "nbytes", "part", "rail", "rail_moved", "scheduler", "start",
        "transfer",
    )  # fmt: skip

    def __init__(self, scheduler: "Scheduler", transfer: Transfer, part: Part, rail: Rail) -> None:
        self.scheduler, self.transfer, self.part, self.rail = scheduler, transfer, part, rail
        self.start, self.nbytes = part.ranges[0][0], 0
        self.is_confirmed = not transfer.is_push
        self.link_moved, self.rail_moved = scheduler.moved, rail.pushed + rail.pulled

    def on_done(self, has_moved: bool, error: RdmaError | None = None) -> None:
        """If it has not moved, either its rail has failed, or a read could not be pinned."""
        self.scheduler.on_done(self, has_moved, error)


class Scheduler:
    """One end's transfers.

    Args:
        no_rail: Makes the error for a transfer that none of the rails that are up can carry.
        on_quiet: Called when `stragglers` becomes empty.

    Attributes:
        stragglers: Pushes that were given up, and whose writes may still land. Nothing that must
            follow them may start.
    """

    def __init__(self, no_rail: Callable[[], RdmaError], on_quiet: Callable[[], object]) -> None:
        self.rails: list[Rail] = []  # those that are up
        self.stragglers: set[Transfer] = set()
        self.moved = 0
        self._no_rail, self._on_quiet = no_rail, on_quiet
        self._transfers: dict[Transfer, None] = {}
        self._line: deque[Transfer] = deque()  # those with bytes to post, which take turns
        self._ended: dict[int, int] = {}  # by slot, the serial of the newest lease that has ended
        self._draining: set[Transfer] = set()
        self._on_drained: Callable[[], object] = lambda: None

    # Transfers.

    def start(self, transfer: Transfer) -> None:
        if self._has_lost_lease(transfer):
            raise LeaseEndedError(_LEASE_ENDED)
        self._transfers[transfer] = None
        if transfer.left:
            self._line.append(transfer)
            self._route(transfer)
        self._review(transfer)
        self._fill_all()

    def stop(self, transfer: Transfer, error: RdmaError) -> None:
        """Post no more of it. It is over once its slices are settled."""
        if transfer.is_over or transfer.error is not None:
            return
        transfer.error = error
        if transfer.left:
            self._line.remove(transfer)
        if transfer.is_push:
            self.stragglers.add(transfer)
            self._flush_all()
        self._review(transfer)

    def end_leases(self, leases: list[tuple[int, int]], on_drained: Callable[[], object]) -> None:
        """As `Borrowed.end`. A transfer that is all posted still succeeds, unless a rail dies."""
        for slot, serial in leases:
            self._ended[slot] = max(serial, self._ended.get(slot, 0))
        self._draining = set(filter(self._has_lost_lease, self._transfers))
        self._on_drained = on_drained
        if not self._draining:
            on_drained()
        for transfer in [one for one in self._draining if one.left]:
            self.stop(transfer, LeaseEndedError(_LEASE_ENDED))

    def end(self, make_error: Callable[[], RdmaError]) -> None:
        """Every QP of ours is destroyed, so nothing that is unsettled will ever be confirmed."""
        self._line.clear()
        self._draining.clear()
        for transfer in list(self._transfers):
            transfer.error = transfer.error or make_error()
            transfer.unsettled = 0
            self._review(transfer)

    # Rails.

    def add(self, rail: Rail) -> None:
        self.rails.append(rail)
        self._reroute()

    def remove(self, rail: Rail) -> None:
        """Our end is destroyed. Its reads are settled, and its writes wait for `on_fenced`."""
        self.rails.remove(rail)
        posted, rail.posted = rail.posted, {}
        for piece in posted:
            piece.transfer.posted -= 1
            if piece.is_confirmed:
                self._settle(piece, has_moved=piece.transfer.is_push)
            elif piece.transfer.error is not None:
                piece.transfer.on_change()
        self._reroute()

    def on_fenced(self, rail: Rail) -> None:
        """Both ends are destroyed."""
        while rail.unconfirmed:
            self._settle(rail.unconfirmed.popleft(), has_moved=False)
        self._reroute()

    def on_done(self, piece: Slice, has_moved: bool, error: RdmaError | None) -> None:
        rail, transfer = piece.rail, piece.transfer
        if piece not in rail.posted:
            return
        if error is not None:
            self.stop(transfer, error)
        elif not has_moved:
            rail.is_failing = True  # `remove` takes the slice, when the QP is destroyed
            return
        elif transfer.is_push:
            rail.pushed += piece.nbytes
        else:
            rail.pulled += piece.nbytes
        del rail.posted[piece]
        rail.posted_bytes -= piece.nbytes
        transfer.posted -= 1
        self.moved += piece.nbytes
        rail.share = (rail.pushed + rail.pulled - piece.rail_moved) / (
            self.moved - piece.link_moved
        )
        while self._feed(rail):
            pass
        if piece.is_confirmed:
            self._settle(piece, has_moved=True)
        elif transfer.error is not None:
            transfer.on_change()

    def on_flushed(self, rail: Rail) -> None:
        if not rail.flushing:
            raise Violation("answered a flush that it had not been sent")
        landed = [rail.unconfirmed.popleft() for _ in range(rail.flushing)]
        wants_flush, rail.wants_flush, rail.flushing = rail.wants_flush, False, 0
        if wants_flush:
            self._flush(rail)
        for piece in landed:
            piece.is_confirmed = True
            if piece not in rail.posted:
                self._settle(piece, has_moved=True)

    # Posting.

    def _reroute(self) -> None:
        for transfer in list(self._line):
            self._route(transfer)
        self._fill_all()

    def _route(self, transfer: Transfer) -> None:
        ranked: list[tuple[int, Rail, Part]] = []
        for part in transfer.parts if self.rails else ():  # with none, the link is about to end
            found = [(far, rail) for rail in self.rails if (far := part.distance(rail)) is not None]
            if not found:
                self.stop(transfer, self._no_rail())
                return
            least = min([far for far, _ in found])
            ranked += [
                (far - least, rail, part)
                for far, rail in found
                if far == least or not part.keeps_near
            ]
        transfer.choices = {}
        for _, rail, part in sorted(ranked, key=lambda one: (one[0], one[1].posted_bytes)):
            transfer.choices.setdefault(rail, []).append(part)

    def _fill_all(self) -> None:
        """Give out a slice at a time, and first to the rails nearest to the newest transfer."""
        rails = list({**self._line[-1].choices, **dict.fromkeys(self.rails)}) if self._line else []
        while rails := [rail for rail in rails if self._feed(rail)]:
            pass

    def _feed(self, rail: Rail) -> bool:
        """Post one slice on the rail, if it has room and there is one for it."""
        ahead, line = len(rail.posted), self._line
        if rail.is_failing or (
            ahead >= SLICES_AHEAD
            and (ahead == MOST_SLICES_AHEAD or rail.posted_bytes >= SLICES_AHEAD * SMALLEST_SLICE)
        ):
            return False
        for _ in range(len(line)):
            transfer = line[0]
            line.rotate(-1)
            for part in transfer.choices.get(rail, ()):
                if part.ranges:
                    self._post(Slice(self, transfer, part, rail))
                    return True
        return False

    def _size_for(self, rail: Rail, transfer: Transfer) -> int:
        """Slices shrink towards a transfer's end, and on a slow rail, so that all end together."""
        count = len(transfer.choices)
        if count == 1:
            return LARGEST_SLICE
        for_all = max(transfer.left // 3, min(transfer.nbytes // 2, count * EFFICIENT_SLICE))
        size = int(for_all * min(rail.share, 1 / count)) & -4096
        return max(SMALLEST_SLICE, min(size, LARGEST_SLICE))

    def _post(self, piece: Slice) -> None:
        transfer, part, rail = piece.transfer, piece.part, piece.rail
        rest = part.ranges[0]
        try:
            nbytes = part.post(piece, min(self._size_for(rail, transfer), rest[1] - rest[0]))
        except RdmaError as error:  # the set is closed
            self.stop(transfer, error)
            return
        if not nbytes:
            rail.is_failing = True
            return
        piece.nbytes = nbytes
        rest[0] += nbytes
        if rest[0] == rest[1]:
            part.ranges.popleft()
        rail.posted[piece] = None
        rail.posted_bytes += nbytes
        transfer.left -= nbytes
        transfer.posted += 1
        transfer.unsettled += 1
        if not transfer.left:
            self._line.pop()  # its turn has just put it last
        if transfer.is_push:
            rail.unconfirmed.append(piece)
            if not transfer.left:
                self._flush_all()
            elif len(rail.unconfirmed) - rail.flushing >= SLICES_PER_FLUSH:
                self._flush(rail)

    def _flush_all(self) -> None:
        for rail in self.rails:
            self._flush(rail)

    def _flush(self, rail: Rail) -> None:
        if len(rail.unconfirmed) == rail.flushing:
            return
        if rail.flushing:
            rail.wants_flush = True
        else:
            rail.flushing = len(rail.unconfirmed)
            rail.send(_FLUSH_FRAME)

    # Ending.

    def _settle(self, piece: Slice, *, has_moved: bool) -> None:
        transfer = piece.transfer
        if not has_moved and self._has_lost_lease(transfer):
            self.stop(transfer, LeaseEndedError(_LEASE_ENDED))
        if not has_moved and transfer.error is None:
            if not transfer.left:
                self._line.append(transfer)
            piece.part.ranges.append([piece.start, piece.start + piece.nbytes])
            transfer.left += piece.nbytes
        transfer.unsettled -= 1
        self._review(transfer)

    def _review(self, transfer: Transfer) -> None:
        if transfer.is_over or transfer.unsettled or (transfer.left and transfer.error is None):
            if transfer.error is not None:
                transfer.on_change()
            return
        transfer.is_over = True
        del self._transfers[transfer]
        transfer.on_change()
        if transfer in self.stragglers:
            self.stragglers.remove(transfer)
            if not self.stragglers:
                self._on_quiet()
        if transfer in self._draining:
            self._draining.remove(transfer)
            if not self._draining:
                self._on_drained()

    def _has_lost_lease(self, transfer: Transfer) -> bool:
        lease = transfer.lease
        return lease is not None and lease[1] <= self._ended.get(lease[0], 0)
