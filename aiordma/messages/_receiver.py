"""The receiving half of a connection: moving a long message's bytes to where they are wanted."""

from typing import TYPE_CHECKING

from .._drivers.interface import Access
from .._engine import RegionSlice, RemoteRegion
from .._errors import RdmaError
from ._memory import SMALLEST_PIECE, Pin, new_store
from ._protocol import LongMessage, Protocol

if TYPE_CHECKING:
    from ._connection import Connection

# Into a region nothing needs pinning, but a cancellation at either end waits for one read.
LARGEST_READ = 8 << 20


class Receiver:
    """Its methods give None or False if the message was withdrawn, or the connection ended."""

    def __init__(self, connection: "Connection", protocol: Protocol) -> None:
        self._connection = connection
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
            self._rescue(message, view)
            raise

    def _rescue(self, message: LongMessage, view: memoryview) -> None:
        """The sender has let go of what is in the caller's buffer, so keep it for the next call."""
        if message.taken and not message.is_dropped:
            try:
                message.store = new_store(message.size)
            except RdmaError as error:
                self._connection._lose(str(error))
                self._protocol.drop_inbox()
            else:
                message.store.write(view[: message.taken])

    async def fill(
        self, message: LongMessage, view: memoryview, region: RegionSlice | None = None
    ) -> bool:
        """Fill `view` with the message's next bytes. `region` is that memory, if registered."""
        done = 0
        while done < len(view):
            if message.is_dropped:
                return False
            if not message.parts:
                await self._connection._arrivals.wait()
                continue
            part = message.parts[0]
            nbytes = min(len(part), len(view) - done)
            if isinstance(part, memoryview):
                view[done : done + nbytes] = part[:nbytes]
            elif region is not None:
                nbytes = min(nbytes, LARGEST_READ)
                await self._read(message, region[done : done + nbytes], part)
            else:
                pin = self._pin(view, done, nbytes)
                nbytes = self.pinned_bytes = len(pin.region)
                try:
                    await self._read(message, pin.region, part)
                finally:
                    self.pinned_bytes = 0
                    pin.end()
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
                await self._connection._arrivals.wait()
        return not message.is_dropped

    def _pin(self, view: memoryview, start: int, nbytes: int) -> Pin:
        """As much as the locked-memory limit leaves room for."""
        connection = self._connection
        nbytes = min(nbytes, connection._piece_bytes)
        while True:
            try:
                return Pin(connection.device, view[start : start + nbytes], Access.LOCAL_WRITE)
            except RdmaError:
                if nbytes <= SMALLEST_PIECE:
                    raise
                nbytes //= 2

    async def _read(self, message: LongMessage, local: RegionSlice, part: RemoteRegion) -> None:
        connection = self._connection
        filled: list[int] = []
        message.is_being_read = True
        try:
            await connection._qp._read_noting(
                local, part[: len(local)], lambda: filled.append(len(local))
            )
        except RdmaError:
            if connection._qp._cause is None and not connection._is_closing:
                raise  # the caller's region is closed
            await connection._until_ended()
        except BaseException:
            # Or a caller whose timeout is shorter than one read would never get on. The last byte
            # stays, since taking it would end the message with nobody to give it to.
            if filled and not message.is_dropped:
                self._protocol.take_bytes(message, min(filled[0], message.size - message.taken - 1))
            raise
        finally:
            self._protocol.end_read(message)
