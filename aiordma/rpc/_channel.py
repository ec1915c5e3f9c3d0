"""RPC frames on a connection: each is handed on as it arrives, from the loop's own callback."""

import typing

from .._errors import RdmaError
from ..messages._connection import Connection
from ..messages._memory import new_store
from ..messages._protocol import LongMessage
from ..messages._wire import Violation
from ._frames import ATTACHED, HEADER, Attachments, parse_rest, split_rest

_HEADER_BYTES = HEADER.size


class End(typing.Protocol):
    """A client or a server's session. All but the last may raise `Violation`."""

    def _on_frame(self, kind: int, call_id: int, body: bytes, attachments: Attachments) -> None: ...

    def _on_unreadable(self, kind: int, call_id: int, error: RdmaError) -> None: ...

    def _on_end(self) -> None: ...


class Channel:
    """It always takes what arrives, so that a cancellation never waits behind a call."""

    def __init__(self, connection: Connection, end: End, max_calls: int) -> None:
        self.max_calls = max_calls
        self._connection = connection
        self._protocol = connection._protocol
        self._end = end
        self._on_frame = end._on_frame
        self._is_fetching = False
        self._has_ended = False

    def start(self) -> None:
        self._protocol.on_arrival = self._drain
        self._drain()

    def post(self, frame: bytes, *, urgent: bool = False) -> None:
        """Send a short frame with nobody waiting."""
        sender = self._connection._sender
        # A call queues at most three control frames; more means that the peer is not reading.
        if sender.posted > 4 * self.max_calls:
            self._drop(Violation("goes on with its calls, and takes no answers"))
        elif not self._protocol.is_mute:
            sender.post(frame, urgent=urgent)

    def _drain(self) -> None:
        connection, protocol = self._connection, self._protocol
        if self._is_fetching:
            connection._arrivals.wake_all()
            if not connection._is_closed:
                return
        inbox = protocol.inbox
        try:
            while inbox and not connection._is_closed:
                if type(inbox[0]) is not bytes:
                    self._is_fetching = True
                    protocol.taker = None
                    connection._runtime.loop.spawn(self._fetch, self._after_fetch)
                    return
                self._hand_on(protocol.take_whole())
            protocol.taker = self._hand_on
        except Violation as violation:
            self._drop(violation)
        if connection._error is not None and not self._has_ended:
            self._has_ended = True
            self._end._on_end()

    def _hand_on(self, message: bytes) -> None:
        frame, size = message, len(message)
        if size < _HEADER_BYTES:
            raise Violation("sent a call or a reply with no header")
        kind, call_id = frame[0], 0
        for i in range(1, _HEADER_BYTES):  # compiled, this is far faster than `HEADER.unpack`
            call_id = call_id << 8 | frame[i]
        rest = frame[_HEADER_BYTES:size]
        if kind & ATTACHED:
            self._on_frame(kind ^ ATTACHED, call_id, *split_rest(kind, rest))
        else:
            self._on_frame(kind, call_id, rest, ())

    def _drop(self, violation: Violation) -> None:
        self._protocol.drop_inbox()
        self._connection._on_protocol_end(violation)

    async def _fetch(self) -> None:
        """A long message needs a task, to wait for its parts and to read them."""
        inbox = self._protocol.inbox
        try:
            if inbox and isinstance(inbox[0], LongMessage):
                await self._fetch_frame(inbox[0])
        except Violation as violation:
            self._drop(violation)
        except BaseException as error:  # no memory even for a header, or the loop is ending
            self._protocol.drop_inbox()
            self._connection._lose(f"a message could not be received: {error!r}")
            if not isinstance(error, RdmaError):
                raise

    def _after_fetch(self) -> None:
        self._is_fetching = False
        if self._connection._runtime.loop.is_running():
            self._drain()

    async def _fetch_frame(self, message: LongMessage) -> None:
        receiver = self._connection._receiver
        if message.size < _HEADER_BYTES:
            raise Violation("sent a call or a reply with no header")
        header = bytearray(_HEADER_BYTES)
        if not await receiver.fill(message, memoryview(header)):
            return
        kind, call_id = HEADER.unpack(header)
        parser = parse_rest(kind, message.size - _HEADER_BYTES)
        try:
            wanted = next(parser)
            while True:
                store = new_store(wanted)
                with store.getbuffer() as view:
                    if not await receiver.fill(message, view):
                        return
                wanted = parser.send(store)
        except StopIteration as done:
            self._on_frame(kind & ~ATTACHED, call_id, *done.value)
        except RdmaError as error:
            if await receiver.skip(message):
                self._end._on_unreadable(kind & ~ATTACHED, call_id, error)
