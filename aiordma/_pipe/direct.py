"""Writing pieces of a value straight into the peer's memory, for a protocol on top of a pipe."""

from .._core import Pin
from .._drivers import Access
from .._engine import Link, RegionSlice, RemoteRegion, Transfer
from .ending import Ending
from .protocol import Protocol

_TO_BE_WRITTEN = Access.LOCAL_WRITE | Access.REMOTE_WRITE


def has_view(part: RegionSlice) -> bool:
    """False for memory that was registered by address, which the CPU may be unable to read."""
    try:
        part.view.release()
    except TypeError:
        return False
    return True


class DirectWrites:
    """Pins the pieces at either end, and posts the writes. They count in the pipe's `counters`.

    A piece stays pinned until the peer acts, so its pin comes from the budget for offers.

    Attributes:
        piece_bytes: The most to pin at a time.
    """

    def __init__(self, link: Link, protocol: Protocol, ending: Ending) -> None:
        self.piece_bytes: int = link.pins.piece_bytes
        self.pinned_bytes = 0
        self._link, self._protocol, self._ending = link, protocol, ending
        self._limit = link.pins.offer_limit
        self._newest: Transfer | None = None

    def source_of(self, part: memoryview | RegionSlice) -> memoryview | RegionSlice:
        """What to write from: a region of another device counts as a plain buffer."""
        if not isinstance(part, RegionSlice) or self._link.can_use(part):
            return part
        if not has_view(part):
            raise ValueError("a region registered by address must be on the connection's device")
        return part.view

    async def pin(self, piece: memoryview, *, for_peer: bool) -> Pin | None:
        """Pin it to be written from, or for the peer to write. None if it must be copied."""
        access = _TO_BE_WRITTEN if for_peer else 0
        pin: Pin | None = await self._link.pins.for_piece(piece, access, self._limit)
        if pin is not None:
            self.pinned_bytes += pin.nbytes
        return pin

    def unpin(self, pin: Pin) -> None:
        self.pinned_bytes -= pin.nbytes
        pin.destroy_now()

    async def wait_for_link(self) -> None:
        """Wait until no write is posted. With one at a time, a send waits for one at most."""
        while self._newest is not None and not self._newest.is_done:
            await self._newest.wait()

    def start(
        self, piece: memoryview | RegionSlice, pin: Pin | None, place: RemoteRegion
    ) -> Transfer | None:
        """Post a write, which takes over `pin`. None if the pipe is ending."""
        if self._protocol.send_closed or self._link.error is not None:
            return None
        self._newest = self._link.start_write(piece, place, pin)
        if pin is not None:
            self.pinned_bytes -= pin.nbytes
        return self._newest

    async def finish(self, write: Transfer | None) -> None:
        """Wait for what `start` gave. Raises the pipe's error if it has failed."""
        while write is not None and not write.is_done:
            await write.wait()
        if write is None or not write.has_succeeded:
            await self._ending.wait()
            raise self._ending.failure()
        self._protocol.bytes_sent += write.nbytes

    def count_received(self, nbytes: int) -> None:
        self._protocol.bytes_received += nbytes
