"""One client, as the server and its handlers see it."""

from .._errors import RdmaError
from ._context import current
from ._dispatcher import Dispatcher
from ._peer import CleanUps, Peer


def current_connection() -> "Connection":
    """The connection whose call this handler, or a task that it started, is serving.

    Raises:
        RdmaError: It was not called from a handler.
    """
    try:
        connection: Connection = current.get().connection
    except LookupError:
        raise RdmaError("current_connection() works only inside an RPC handler") from None
    return connection


class Connection(Peer):
    """A client, from `current_connection`. It is one object for all its calls, and can be a key.

    Attributes:
        device: Where to register memory for `read` and `write`.
        peer: The client's `(host, port)`.
        local: Our `(host, port)`.
    """

    def __init__(self, dispatcher: Dispatcher, clean_ups: CleanUps) -> None:
        super().__init__(dispatcher.pipe, clean_ups)
        self._dispatcher = dispatcher

    @property
    def closed(self) -> bool:
        """Whether the connection has ended."""
        return self._dispatcher.has_ended

    def abort(self) -> None:
        """Drop the client, and cancel its handlers, the calling one too."""
        self._pipe.abort()

    def evict(self, message: str = "") -> None:
        """As `abort`, but first tell the client, whose errors then have `Reason.EVICTED`.

        It returns at once. The connection ends when the client has been told, or after twice
        `cancel_grace`. Up to 200 bytes of `message` appear in the client's errors.
        """
        if not isinstance(message, str):
            raise TypeError(f"message must be a string, not {type(message).__name__}")
        self._pipe.runtime.reactor.check()
        self._dispatcher.evict(message)

    def __repr__(self) -> str:
        return f"<RPC connection from {self._pipe.where}>"
