"""The receiving half of a connection: moving a long message's bytes to where they are wanted."""

import functools
from io import BytesIO

from .._core import SMALLEST_PIECE
from .._engine import Link, RegionSlice, RemoteRegion, WaitQueue
from .._errors import RdmaError
from .ending import Ending
from .protocol import LongMessage, Protocol

# Even a read into a region is split, because a cancellation at either end waits for one read.
LARGEST_READ = 8 << 20


def new_store(nbytes: int) -> BytesIO:
    """A zeroed buffer, mapped lazily. With no view left on it, `getvalue` does not copy."""
    try:
        return BytesIO(bytes(nbytes))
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
        done = smaller_piece = 0
        while done < len(view):
            if message.is_dropped:
                return False
            if not message.parts:
                await self._arrivals.wait()
                continue
            part = message.parts[0]
            nbytes = min(len(part), len(view) - done)
            if isinstance(part, memoryview):
                view[done : done + nbytes] = part[:nbytes]
            elif region is not None:
                nbytes = min(nbytes, LARGEST_READ)
                await self._read(message, region[done : done + nbytes], part)
            else:
                nbytes = self.pinned_bytes = min(nbytes, smaller_piece or self._piece_bytes)
                try:
                    with view[done : done + nbytes] as piece:
                        await self._read(message, piece, part)
                except RdmaError:  # the locked-memory limit may leave room for less
                    if nbytes <= SMALLEST_PIECE:
                        raise
                    smaller_piece = nbytes // 2
                    continue
                finally:
                    self.pinned_bytes = 0
            if message.is_dropped:
                return False
            self._protocol.take_bytes(message, nbytes)
            done += nbytes
        return True

    async def skip(self, message: LongMessage) -> bool:
        """Take the rest of the message without looking at it."""
        while message.taken < message.size and not message.is_dropped:
            if message.parts:
                self._protocol.take_bytes(message, len(message.parts[0]))
            else:
                await self._arrivals.wait()
        return not message.is_dropped

    @functools.cached_property
    def _piece_bytes(self) -> int:
        return int(self._link.pins.piece_bytes)

    async def _read(
        self, message: LongMessage, local: RegionSlice | memoryview, part: RemoteRegion
    ) -> None:
        filled: list[int] = []
        message.is_being_read = True
        try:
            await self._link.read_and_report(
                local, part[: len(local)], lambda: filled.append(len(local))
            )
        except RdmaError:
            if self._link.error is None and not self._ending.is_closing:
                raise  # the caller's region is closed, or its buffer cannot be pinned
            await self._ending.wait()
        except BaseException:
            # Keep what was read, or a timeout shorter than one read would prevent all progress.
            # The last byte stays, since taking it would end the message with nobody to receive it.
            if filled and not message.is_dropped:
                self._protocol.take_bytes(message, min(filled[0], message.size - message.taken - 1))
            raise
        finally:
            self._protocol.end_read(message)
