"""Putting large frames together from their pieces, and naming places for the peer to write."""

from collections import deque
from collections.abc import Callable
from contextvars import Context
from io import BytesIO

from .._core import Pin
from .._engine import Gather
from .._errors import RdmaError
from .._pipe import MessagePipe, Violation, new_store
from ._frames import (
    ABANDON,
    ASK,
    ATTACHED,
    FILLED,
    HEADER,
    MAX_ASKS,
    MAX_PLACE_BYTES,
    MAX_TRANSFERS,
    OPEN,
    PLACE,
    SIZE,
    Attachments,
    FrameHandler,
    parse_rest,
    split_header,
)


class Place:
    """What an ASK is for. It ends where `Incoming.left` will be `left_after`."""

    def __init__(self, number: int, piece: memoryview | None, nbytes: int, left_after: int) -> None:
        self.transfer_id, self.piece = number, piece
        self.nbytes, self.left_after = nbytes, left_after
        self.pin: Pin | None = None
        self.is_released = False


class Incoming:
    """A large frame, as far as it has arrived. Its body and each attachment have their own store.

    Attributes:
        left: The bytes that have not been covered.
        parsed: Its body and attachments, once it is whole.
        error: Why there is no memory for it. The rest of its bytes are then dropped.
    """

    def __init__(self, kind: int, call_id: int, size: int) -> None:
        self.kind, self.call_id, self.left = kind & ~ATTACHED, call_id, size
        self.places: deque[Place] = deque()
        self.parsed: tuple[bytes, Attachments] | None = None
        self.error: RdmaError | None = None
        self._parser = parse_rest(kind, size)
        self._store: BytesIO | None = None
        self._offset = self._room = 0
        self._next_store()

    def copy(self, data: Gather) -> None:
        if len(data) > self.left:
            raise Violation("sent more bytes than it had announced")
        while data and self._store is not None:
            nbytes = min(len(data), self._room)
            with self._store.getbuffer() as view:
                data.take_into(view[self._offset : self._offset + nbytes])
            self.advance(nbytes)
        self.left -= len(data)

    def advance(self, nbytes: int) -> None:
        self.left -= nbytes
        self._offset += nbytes
        self._room -= nbytes
        self._next_store()

    def add_place(self, number: int, nbytes: int) -> Place:
        """For the bytes after those that are covered or asked for."""
        ahead = self.left - self.places[-1].left_after if self.places else 0
        room = self.left if self._store is None else self._room
        if not 0 < nbytes <= min(room - ahead, MAX_PLACE_BYTES):
            raise Violation("asked for a place that is empty or too large")
        start = self._offset + ahead
        piece = None if self._store is None else self._store.getbuffer()[start : start + nbytes]
        self.places.append(Place(number, piece, nbytes, self.left - ahead - nbytes))
        return self.places[-1]

    def _next_store(self) -> None:
        try:
            while not self._room:
                wanted = self._parser.send(self._store)  # type: ignore[arg-type]
                # Zeroed, since a peer can say that it has written what it has not.
                self._store, self._offset, self._room = new_store(wanted, zeroed=True), 0, wanted
        except StopIteration as done:
            self._store, self.parsed = None, done.value
        except RdmaError as error:
            self._store, self.error = None, error
            self._parser.close()


class Assembler:
    """Takes the frames of the peer's transfers, and hands on each large frame when it is whole."""

    def __init__(
        self,
        pipe: MessagePipe,
        handler: FrameHandler,
        max_calls: int,
        enqueue: Callable[[bytes], object],
    ) -> None:
        self._pipe, self._handler, self._enqueue = pipe, handler, enqueue
        self._direct = pipe.direct_writes()
        self._most_open = min(max_calls, MAX_TRANSFERS)
        self._open: dict[int, Incoming] = {}
        self._asks = 0
        self._unanswered: deque[Place] = deque()
        self._has_task = False

    def on_frame(self, kind: int, number: int, body: Gather) -> None:
        if kind == ABANDON:
            self._drop(number)  # it may never have been opened, or be whole
            return
        incoming = self._start(number, body) if kind == OPEN else self._open.get(number)
        if incoming is None:
            raise Violation("went on with a transfer that is not open")
        if kind == ASK:
            self._on_ask(number, incoming, _size_in(body))
        elif kind == FILLED:
            self._on_filled(incoming)
        else:
            self._release_places(incoming, incoming.left - len(body))
            incoming.copy(body)
        if not incoming.left:
            self._drop(number)
            if incoming.parsed is not None:
                self._handler.on_frame(incoming.kind, incoming.call_id, *incoming.parsed)
            elif incoming.error is not None:
                self._handler.on_unreadable(incoming.kind, incoming.call_id, incoming.error)

    def on_end(self) -> None:
        for number in list(self._open):
            self._drop(number)

    def _start(self, number: int, body: Gather) -> Incoming:
        if number in self._open or len(self._open) >= self._most_open:
            raise Violation("reused a transfer's id, or opened more than it may")
        size = _size_in(body)
        if not HEADER.size <= size <= self._pipe.own_max_size:
            raise Violation(f"began a frame of {size} bytes, which is too short or past max_size")
        incoming = self._open[number] = Incoming(*split_header(body), size - HEADER.size)
        return incoming

    def _on_ask(self, number: int, incoming: Incoming, nbytes: int) -> None:
        if self._asks == MAX_ASKS:
            raise Violation(f"asked for more than {MAX_ASKS} places at once")
        self._unanswered.append(incoming.add_place(number, nbytes))
        self._asks += 1
        self._start_task()

    def _on_filled(self, incoming: Incoming) -> None:
        place = incoming.places[0] if incoming.places else None
        if place is None or place.pin is None or incoming.left != place.left_after + place.nbytes:
            raise Violation("filled a place that it had not been given")
        self._release_places(incoming, place.left_after)
        self._direct.count_received(place.nbytes)
        incoming.advance(place.nbytes)

    def _release_places(self, incoming: Incoming, left: int) -> None:
        """Unpin those that are covered once only `left` bytes are left."""
        while incoming.places and incoming.places[0].left_after >= left:
            place = incoming.places.popleft()
            place.is_released, place.piece = True, None
            self._asks -= 1
            if place.pin is not None:
                self._direct.unpin(place.pin)
            elif place in self._unanswered:
                self._unanswered.remove(place)

    def _drop(self, number: int) -> None:
        if (incoming := self._open.pop(number, None)) is not None:
            self._release_places(incoming, 0)

    def _start_task(self) -> None:
        loop = self._pipe.runtime.loop
        if self._unanswered and not self._has_task and loop.is_running():
            self._has_task = True
            loop.spawn(self._answer_asks, self._on_task_end, Context())

    async def _answer_asks(self) -> None:
        """A task, as pinning may have to wait for a thread."""
        while self._unanswered:
            place = self._unanswered.popleft()
            pin = None
            if place.piece is not None:
                pin = await self._direct.pin(place.piece, for_peer=True)
            if not place.is_released:
                place.pin = pin
                where = b"" if pin is None else pin.remote.to_bytes()
                self._enqueue(HEADER.pack(PLACE, place.transfer_id) + where)
            elif pin is not None:
                self._direct.unpin(pin)

    def _on_task_end(self) -> None:
        self._has_task = False
        self._start_task()


def _size_in(body: Gather) -> int:
    if len(body) < SIZE.size:
        raise Violation("sent a piece of a transfer that is cut short")
    size: int = SIZE.unpack(body.take(SIZE.size))[0]
    return size
