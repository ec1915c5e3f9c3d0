"""A rail on a message pipe."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress

from ..._core import id_of
from ..._engine import Gather
from ..._errors import RdmaError
from ..._pipe import LongReader, MessagePipe, Violation
from .schedule import Rail
from .session import Session
from .wire import WINDOW

MOST_UNSENT = 4 * WINDOW  # above both streams' windows, with their acknowledgements


class PipeRail(Rail):
    """It takes the pipe over, and is its `Consumer`.

    Args:
        on_gone: Called after the session has been told that it is destroyed.
    """

    def __init__(
        self,
        number: int,
        pipe: MessagePipe,
        session: Session,
        on_gone: "Callable[[PipeRail], object]",
    ) -> None:
        super().__init__(number, id_of(pipe.device))
        self.device, self.peer = pipe.device, pipe.peer
        self.link = pipe.lending.link
        self._pipe, self._session, self._on_gone = pipe, session, on_gone
        self._unsent: deque[bytes] = deque()
        self._is_gone = False

    def start(self) -> None:
        self._session.attach(self)
        self._pipe.deliver_to(self)

    def send(self, frame: bytes) -> None:
        if self._pipe.send_closed or (not self._unsent and self._pipe.try_send(frame)):
            return
        self._unsent.append(frame)
        if len(self._unsent) == 1:
            self._pipe.runtime.loop.spawn(self._send_unsent, self._session.on_sent)
        elif len(self._unsent) > MOST_UNSENT:
            self._session.on_violation(Violation("asks for frames that it does not receive"))

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent)

    async def _send_unsent(self) -> None:
        with suppress(RdmaError):  # `on_end` follows
            while self._unsent:
                await self._pipe.send(self._unsent[0])
                self._unsent.popleft()

    def destroy(self) -> None:
        self._pipe.lending.fail_as_lost(str(self.cause))

    def abort(self, cause: str) -> None:
        """Destroy the QP and tell the session, both now. Never call this from the session."""
        if not self._is_gone:
            self._is_gone = True
            self._pipe.abort()
            self._session.on_destroyed(self, cause)
            self._on_gone(self)

    def on_message(self, message: bytes) -> None:
        self._session.receive(self, message)

    def on_copied_message(self, message: Gather) -> None:
        self.on_message(message.take(len(message)))

    async def on_long_message(self, reader: LongReader) -> None:
        frame = bytearray(reader.size)  # the pipe's `max_size` bounds it
        if await reader.fill(memoryview(frame)):
            self.on_message(bytes(frame))

    def on_end(self) -> None:
        self.is_failing = True
        cause = str(self._pipe.error)
        # From the loop, as the session itself may have ended the pipe.
        self._pipe.runtime.loop.call_soon(lambda: self.abort(cause))
