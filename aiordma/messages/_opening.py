"""From a QP to a connection: the handshake, run from the loop's callbacks."""

from collections.abc import Callable

from .._core.qp import QP
from .._errors import RdmaError
from ._connection import Connection
from ._handshake import Handshake, Refused
from ._options import Settings


class Opener:
    """Calls `on_change` when `connection` or `failure` is set, and when the QP has ended."""

    def __init__(
        self,
        qp: QP,
        settings: Settings,
        on_change: "Callable[[Opener], object]",
        *,
        is_client: bool,
    ) -> None:
        self.qp = qp
        self.connection: Connection | None = None
        self.failure: str | None = None
        self.has_ended = False
        self._settings = settings
        self._on_change = on_change
        self._handshake = Handshake(
            qp._push,
            settings.terms,
            settings.secret,
            is_client=is_client,
            least_size=settings.least_size,
        )
        qp._origin = None
        qp._deliver_to(self._on_frame, self._on_end)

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
            self.connection = Connection(self.qp, self._settings, theirs)
        self._on_change(self)

    def _on_end(self, error: RdmaError) -> None:
        self.failure = self.failure or f"it ended during the handshake: {error}".rstrip(".")
        self.has_ended = True
        self._on_change(self)
