"""The receiving half of a connection: moving a long message's bytes to where they are wanted."""

from collections import deque
from io import BytesIO

from .._core import SMALLEST_PIECE
from .._engine import (
    Link,
    RegionSlice,
    RemoteRegion,
    Transfer,
    WaitQueue,
    cancel_transfers,
    uninitialized_bytes,
)
from .._errors import RdmaError
from .ending import Ending
from .protocol import LongMessage, Protocol

# Even a read into a region is split, because a cancellation at either end waits for the reads.
LARGEST_READ = 4 << 20
READS_AHEAD = 2  # the NIC works on one while the next is pinned, and the previous one unpinned


def new_store(nbytes: int, *, zeroed: bool = False) -> BytesIO:
    """A buffer to be filled whole. With no view left on it, `getvalue` does not copy."""
    try:
        return BytesIO(bytes(nbytes) if zeroed else uninitialized_bytes(nbytes))
    except (MemoryError, OverflowError):
        raise RdmaError(
            f"cannot allocate {nbytes} bytes for a message. Free some memory, or lower max_size."
        ) from None


class Receiver:
    """Reads long messages. Its methods return None or False for one withdrawn or cut off."""

    def __init__(self, link: Link, protocol: Protocol, ending: Ending, arrivals: WaitQueue) -> None:
        self._link = link
        self._ending = ending
        self._arrivals = arrivals
        self._protocol = protocol
        self._piece_bytes = 0  # asked for on first use
        self.pinned_bytes = 0

    async def take(self, message: LongMessage) -> bytes | None:
        if message.store is None:
            message.store = new_store(message.size)
        with message.store.getbuffer() as view, view[message.taken :] as rest:
            is_whole = await self.fill(message, rest)
        return message.store.getvalue() if is_whole else None

    async def take_into(
        self, message: LongMessage, view: memoryview, region: RegionSlice | None
    ) -> bool:
        if message.store is not None:  # a cancelled call has begun it
            data = await self.take(message)
            if data is not None:
                view[: len(data)] = data
            return data is not None
        try:
            with view[: message.size] as target:
                return await self.fill(message, target, region)
        except BaseException:
            self._save_partial(message, view)
            raise

    def _save_partial(self, message: LongMessage, view: memoryview) -> None:
        """Save a cancelled call's bytes for the next call, as the peer will not resend them."""
        if message.taken and not message.is_dropped:
            try:
                message.store = new_store(message.size)
            except RdmaError as error:
                self._ending.fail_as_lost(str(error))
                self._protocol.drop_inbox()
            else:
                message.store.write(view[: message.taken])

    async def fill(
        self, message: LongMessage, view: memoryview, region: RegionSlice | None = None
    ) -> bool:
        """Fill `view` with the message's next bytes. `region` is that memory, if registered."""
        start = message.taken
        while (done := message.taken - start) < len(view):
            if message.is_dropped:
                return False
            if not message.parts:
                await self._arrivals.wait()
            elif isinstance(part := message.parts[0], memoryview):
                nbytes = min(len(part), len(view) - done)
                view[done : done + nbytes] = part[:nbytes]
                self._protocol.take_bytes(message, nbytes)
            else:
                await self._read_offers(
                    message, view if region is None else region, start, len(view)
                )
        return True

    async def skip(self, message: LongMessage) -> bool:
        """Take the rest of the message without looking at it."""
        while message.taken < message.size and not message.is_dropped:
            if message.parts:
                self._protocol.take_bytes(message, len(message.parts[0]))
            else:
                await self._arrivals.wait()
        return not message.is_dropped

    async def _read_offers(
        self, message: LongMessage, target: RegionSlice | memoryview, start: int, nbytes: int
    ) -> None:
        """Read consecutive offers into `target`, which is for `nbytes` from byte `start` on."""
        is_pinning = isinstance(target, memoryview)
        if is_pinning and not self._piece_bytes:
            self._piece_bytes = self._link.pins.piece_bytes
        most = self._piece_bytes if is_pinning else LARGEST_READ
        reads: deque[Transfer] = deque()
        ahead = 0  # the bytes of `reads`
        message.is_being_read = True
        try:
            while True:
                offset = message.taken - start + ahead
                remote = None
                if len(reads) < READS_AHEAD and offset < nbytes and not message.is_dropped:
                    remote = _offered_after(message, ahead, min(nbytes - offset, most))
                if remote is not None:
                    end = offset + len(remote)
                    if await self._start_read(reads, target[offset:end], remote):
                        ahead += len(remote)
                        self.pinned_bytes = ahead * is_pinning
                        continue
                if reads:
                    while not reads[0].is_done:
                        await reads[0].wait()
                    read = reads.popleft()
                    ahead -= read.nbytes
                    if not read.has_succeeded:
                        await self._ending.wait()
                    elif not message.is_dropped:
                        self._protocol.take_bytes(message, read.nbytes)
                elif remote is None:
                    return
                else:
                    most = len(remote) // 2  # the locked-memory limit may leave room for less
        except (GeneratorExit, KeyboardInterrupt):
            raise
        except BaseException:
            await self._cancel(message, reads)
            raise
        finally:
            for read in reads:
                read.abort()
            self.pinned_bytes = 0
            self._protocol.end_read(message)

    async def _start_read(
        self, reads: deque[Transfer], piece: RegionSlice | memoryview, remote: RemoteRegion
    ) -> bool:
        """Add a read to `reads`. False if it cannot start, but may later or in a smaller piece."""
        try:
            reads.append(await self._link.start_read(piece, remote))
        except RdmaError:
            if reads:
                return False
            if self._link.error is not None or self._ending.is_closing:
                await self._ending.wait()  # which drops the message
            elif isinstance(piece, RegionSlice) or len(piece) <= SMALLEST_PIECE:
                raise  # the caller's region is closed, or there is no memory
            return False
        return True

    async def _cancel(self, message: LongMessage, reads: deque[Transfer]) -> None:
        """Keep what was read, or a timeout shorter than one read would prevent all progress."""
        try:
            await cancel_transfers(reads)
        finally:
            for read in reads:
                read.abort()
                if message.is_dropped or not read.has_succeeded:
                    break
                # The last byte stays, as taking it would end the message with nobody to receive it.
                nbytes = min(read.nbytes, message.size - message.taken - 1)
                self._protocol.take_bytes(message, nbytes)


def _offered_after(message: LongMessage, skip: int, most: int) -> RemoteRegion | None:
    """Up to `most` offered bytes, from `skip` past `message.taken`; None if there are none."""
    for part in message.parts:
        if skip < len(part):
            end = min(skip + most, len(part))
            return part[skip:end] if isinstance(part, RemoteRegion) else None
        skip -= len(part)
    return None
