"""Sending frames so that large ones do not hold up small ones.

A small frame goes straight to the pipe. Others go one at a time, and only while half of the
credits are spare. A large one is cut into pieces, each of which is copied as one of those, or
written into a place that the peer names. So cancelling never has to wait for the peer's loop.
"""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice

from .._core import Pin
from .._engine import RegionSlice, RemoteRegion, Transfer, WaitQueue, any_on_gpu, cancel_transfers
from .._pipe import Feature, MessagePipe, Violation, too_large
from ._frames import (
    ABANDON,
    ASK,
    FILLED,
    HEADER,
    MAX_PLACE_BYTES,
    MAX_TRANSFERS,
    OPEN,
    PIECE,
    SIZE,
    Frame,
    size_of,
)
from ._permits import Permits

SMALL_BYTES = 16 << 10
COPIED_PIECE_BYTES = (512 + 16) << 10  # an array of the default `copy_limit` goes whole
ASKS_AHEAD = 3  # while one piece is written, both ends pin the next ones

Part = memoryview | RegionSlice
OnSent = Callable[[], object] | None


class _Unwanted(Exception):
    """Ends a transfer between two pieces, when no write is posted."""


class Ask:
    """A piece for which a place has been asked. `place` stays None if the peer has none."""

    def __init__(self, piece: Part) -> None:
        self.piece: Part | None = piece
        self.nbytes = len(piece)
        self.is_answered = False
        self.place: RemoteRegion | None = None
        self.pin: Pin | None = None


class Outgoing:
    """A large frame on its way.

    Its views are kept here and not in variables, as a traceback would keep them exported.

    Attributes:
        parts: What has been neither copied nor asked for.
        left: The bytes that no message has covered yet.
    """

    def __init__(self, number: int, frame: Frame, on_sent: OnSent, changes: WaitQueue) -> None:
        self.id, self.on_sent, self.changes = number, on_sent, changes
        if isinstance(frame, bytes):
            frame = [frame[: HEADER.size], memoryview(frame)[HEADER.size :]]
        self.parts: deque[Part] = deque(
            memoryview(part) if isinstance(part, bytes) else part for part in frame if len(part)
        )
        self.call_id = HEADER.unpack_from(frame[0])[1]
        self.is_wanted, self.has_permit = True, False
        self.size = self.left = size_of(frame)
        self.asks: deque[Ask] = deque()
        self.write: Transfer | None = None

    def take(self, nbytes: int) -> Iterator[Part]:
        while nbytes:
            part = self.parts.popleft()
            if len(part) > nbytes:
                self.parts.appendleft(part[nbytes:])
                part = part[:nbytes]
            nbytes -= len(part)
            yield part

    def next_header(self) -> bytes:
        if self.left == self.size:
            return HEADER.pack(OPEN, self.id) + SIZE.pack(self.size)
        return HEADER.pack(PIECE, self.id)


class FrameSender:
    def __init__(self, pipe: MessagePipe, max_calls: int) -> None:
        self._pipe = pipe
        self._has_pieces = Feature.RPC_PIECES in pipe.features
        self._copied_bytes = min(COPIED_PIECE_BYTES, pipe.max_size - HEADER.size - SIZE.size)
        new_line = pipe.runtime.wait_queue
        self._bulk = Permits(new_line(), 1)
        self._transfers = Permits(new_line(), min(max_calls, MAX_TRANSFERS))
        self._asks = Permits(new_line(), ASKS_AHEAD)
        self._open: dict[int, Outgoing] = {}
        self._last_id = 0

    def try_send(self, frame: Frame) -> bool:
        pipe = self._pipe
        may_go = size_of(frame) <= SMALL_BYTES or (
            self._bulk.is_free() and pipe.has_spare_credits()
        )
        return may_go and pipe.try_send(frame)

    async def send(self, frame: Frame, on_sent: OnSent) -> None:
        """As `MessagePipe.send_in_turn`, but other frames may overtake it."""
        pipe, size = self._pipe, size_of(frame)
        if size > pipe.max_size:
            raise too_large(size, pipe.max_size)
        if isinstance(frame, list) and any_on_gpu(frame):
            frame[:] = await pipe.copied_to_host(frame)
        if not self._has_pieces or self._goes_whole(frame, size):
            await self._send_message(frame, on_sent)
            return
        self._last_id += 1
        out = self._open[self._last_id] = Outgoing(self._last_id, frame, on_sent, pipe.wait_queue())
        try:
            await self._transfers.acquire()
            out.has_permit = True
            for is_copied, nbytes in self._runs_of(out):
                await (self._copy(out, nbytes) if is_copied else self._write(out))
        except _Unwanted:
            return
        except (GeneratorExit, KeyboardInterrupt):
            raise
        except BaseException:
            if out.write is not None:
                await cancel_transfers([out.write])
            raise
        finally:
            self._end(out)

    def give_up(self, call_id: int) -> None:
        """Send no more pieces for a call. Its `send` then returns without calling `on_sent`."""
        for out in self._open.values():
            if out.call_id == call_id:
                out.is_wanted = False

    def on_place(self, number: int, body: bytes) -> None:
        out = self._open.get(number)
        if out is None:
            return  # it has been abandoned
        ask = next((ask for ask in out.asks if not ask.is_answered), None)
        if ask is None:
            raise Violation("named a place that was not asked for")
        if body:
            if len(body) == RemoteRegion.NBYTES:
                ask.place = _region_in(body)
            if ask.place is None or len(ask.place) != ask.nbytes:
                raise Violation("named a place that is malformed, or of the wrong size")
        ask.is_answered = True
        out.changes.wake_all()

    def on_end(self) -> None:
        for out in self._open.values():
            out.changes.wake_all()

    def _goes_whole(self, frame: Frame, size: int) -> bool:
        if size <= SMALL_BYTES and isinstance(frame, bytes):
            return True
        parts = [frame] if isinstance(frame, bytes) else frame
        return size <= COPIED_PIECE_BYTES and all(map(self._pipe.is_worth_copying, parts))

    def _runs_of(self, out: Outgoing) -> list[tuple[bool, int]]:
        """In order: each stretch of parts to copy, and each part to write, with its size."""
        runs = [(True, len(out.parts[0]))]  # OPEN carries the frame's header
        for part in islice(out.parts, 1, None):
            is_copied = self._pipe.is_worth_copying(part)
            joined = runs.pop()[1] if is_copied and runs[-1][0] else 0
            runs.append((is_copied, joined + len(part)))
        return runs

    async def _send_message(self, message: Frame, on_sent: OnSent) -> None:
        pipe = self._pipe
        if size_of(message) <= SMALL_BYTES:
            await pipe.send_in_turn(message, on_sent, self._has_pieces)
            return
        await self._bulk.acquire()
        try:
            if not pipe.has_spare_credits():
                await pipe.wait_for_spare_credits()
            if not pipe.try_send(message):
                await pipe.send_in_turn(message, on_sent, self._has_pieces)
            elif on_sent is not None:
                on_sent()
        finally:
            self._bulk.release()

    async def _cover(self, out: Outgoing, message: Frame, nbytes: int) -> None:
        """Send a message that stands for the frame's next `nbytes`."""
        on_sent = out.on_sent if nbytes == out.left else None
        try:
            if size_of(message) > SMALL_BYTES or not self._pipe.try_send(message):
                await self._send_message(message, on_sent)
            elif on_sent is not None:
                on_sent()
        finally:
            if isinstance(message, list):
                message.clear()
        out.left -= nbytes

    async def _copy(self, out: Outgoing, nbytes: int) -> None:
        while nbytes:
            if not out.is_wanted:
                raise _Unwanted
            step = min(nbytes, self._copied_bytes)
            await self._cover(out, [out.next_header(), *out.take(step)], step)
            nbytes -= step

    async def _write(self, out: Outgoing) -> None:
        """Send the next part, by writing each piece that both ends can pin."""
        pipe, direct = self._pipe, self._pipe.direct_writes()
        out.parts[0] = direct.source_of(out.parts[0])
        unasked = len(out.parts[0])
        while unasked or out.asks:
            if not out.asks:
                await self._asks.acquire()
                unasked -= await self._ask(out, unasked)
            ask = out.asks[0]
            while not ask.is_answered:
                if not pipe.connected:
                    await direct.finish(None)
                await out.changes.wait()
            if not out.is_wanted:
                raise _Unwanted
            assert ask.piece is not None
            if ask.place is None or (ask.pin is None and isinstance(ask.piece, memoryview)):
                out.parts.appendleft(ask.piece)
                await self._copy(out, ask.nbytes)
            else:
                await direct.wait_for_link()
                out.write = direct.start(ask.piece, ask.pin, ask.place)
                if out.write is not None:
                    ask.pin = None
                while unasked and self._asks.try_acquire():
                    unasked -= await self._ask(out, unasked)
                await direct.finish(out.write)
                await self._cover(out, HEADER.pack(FILLED, out.id), ask.nbytes)
            self._release(out.asks.popleft())

    async def _ask(self, out: Outgoing, most: int) -> int:
        """With a permit: ask for a place for the next piece, pin that, and return its size."""
        direct = self._pipe.direct_writes()
        ask = Ask(*out.take(min(most, direct.piece_bytes, MAX_PLACE_BYTES)))
        out.asks.append(ask)
        await self._cover(out, HEADER.pack(ASK, out.id) + SIZE.pack(ask.nbytes), 0)
        if isinstance(ask.piece, memoryview):
            with ask.piece[:] as piece:  # or a traceback would keep it exported
                ask.pin = await direct.pin(piece, for_peer=False)
        return ask.nbytes

    def _release(self, ask: Ask) -> None:
        ask.piece = None
        if ask.pin is not None:
            self._pipe.direct_writes().unpin(ask.pin)
        self._asks.release()

    def _end(self, out: Outgoing) -> None:
        if out.write is not None:
            out.write.abort()
        out.parts.clear()
        if self._pipe.runtime.reactor.forked:
            return
        del self._open[out.id]
        if not out.has_permit:
            return
        if out.left:  # it goes before the ASKs and OPENs of those who take our permits
            self._pipe.enqueue(HEADER.pack(ABANDON, out.id), urgent=False)
        while out.asks:
            self._release(out.asks.popleft())
        self._transfers.release()


def _region_in(body: bytes) -> RemoteRegion | None:
    try:
        return RemoteRegion.from_bytes(body)
    except ValueError:
        return None
