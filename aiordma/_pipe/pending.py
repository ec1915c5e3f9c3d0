"""From a QP to a pipe: the handshake, run from the loop's callbacks."""

from collections.abc import Callable

from .._engine import Link
from .._errors import RdmaError
from .handshake import Handshake, Refused
from .options import MessageSettings
from .pipe import MessagePipe


class PendingConnection:
    """A QP in its handshake. Calls `on_change` on setting `pipe`, `failure` or `has_ended`."""

    def __init__(
        self,
        link: Link,
        settings: MessageSettings,
        on_change: "Callable[[PendingConnection], object]",
        *,
        is_client: bool,
    ) -> None:
        self.peer = link.peer
        self.pipe: MessagePipe | None = None
        self.failure: str | None = None
        self.has_ended = False
        self._link = link
        self._settings = settings
        self._on_change = on_change
        self._handshake = Handshake(
            link.push,
            settings.limits._replace(slot_bytes=link.recv_size),  # an SRQ's may be wide
            settings.secret,
            is_client=is_client,
            least_size=settings.least_size,
        )
        link.ownership.give_to_library()
        link.deliver_to(self._on_frame, self._on_end)

    def abort(self) -> None:
        self._link.ownership.abort()

    def _on_frame(self, frame: bytes) -> None:
        if self.failure is not None:
            return
        try:
            theirs = self._handshake.receive(frame)
        except Refused as refusal:
            self.failure = str(refusal)
        else:
            if theirs is None:
                return
            self.pipe = MessagePipe(self._link, self._settings, theirs, self._handshake.hellos)
        self._on_change(self)

    def _on_end(self, error: RdmaError) -> None:
        self.failure = self.failure or f"it ended during the handshake: {error}".rstrip(".")
        self.has_ended = True
        self._on_change(self)
