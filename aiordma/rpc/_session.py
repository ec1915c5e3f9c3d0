"""One client, as the server and its handlers see it."""

import logging
from typing import TYPE_CHECKING

from .._errors import ConnectionLostError, RdmaError
from ..messages._connection import Connection as Messages
from ._dispatcher import Dispatcher, current
from ._frames import HEADER, WELCOME
from ._peer import Peer

if TYPE_CHECKING:
    from ._listener import Listener

logger = logging.getLogger("aiordma")


def current_connection() -> "Connection":
    """The connection whose call this handler, or a task that it started, is serving.

    Raises:
        RdmaError: This is no handler.
    """
    try:
        connection: Connection = current.get()[0]
    except LookupError:
        raise RdmaError("current_connection() works only inside an RPC handler") from None
    return connection


class Connection(Dispatcher, Peer):
    """A client, from `current_connection`. It is one object for all its calls, and can be a key.

    Attributes:
        device: Where to register memory for `read` and `write`.
        peer: The client's `(host, port)`.
        local: Our `(host, port)`.
    """

    def __init__(self, connection: Messages, listener: "Listener") -> None:
        Dispatcher.__init__(self, connection, listener._handlers, listener._max_calls)
        Peer.__init__(self, connection)
        self._listener = listener

    @property
    def closed(self) -> bool:
        """Whether the connection has ended."""
        return self._has_ended

    def abort(self) -> None:
        """Drop the client, and cancel its handlers, the calling one too."""
        self._connection.abort()

    def __repr__(self) -> str:
        return f"<RPC connection from {self._connection._where}>"

    def _start(self) -> None:
        self._channel.post(HEADER.pack(WELCOME, self._channel.max_calls))
        self._channel.start()

    async def _dismiss(self) -> None:
        """An orderly close tells the client that the calls with no answer never ran."""
        self._is_dismissed = True
        await self._connection._until_sent()
        if self._unanswered or not self._connection._sender.is_idle():
            self.abort()
        await self._connection.aclose()

    def _on_end(self) -> None:
        if isinstance(self._connection._error, ConnectionLostError):
            logger.info("%s", self._connection._error)
        super()._on_end()

    def _on_idle(self) -> None:
        listener = self._listener
        if self._has_ended:
            context = self._handlers.context.copy()
            context.run(current.set, [self])
            context.run(self._clean_up)
            listener._connections.pop(self, None)
            if not listener._connections:
                self._handlers.drop_spare()
        listener._note_done(self)
