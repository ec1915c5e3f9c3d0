"""`aiordma.messages`, blocking."""

from .. import messages as _messages
from ._proxy import Closable, Iterating, blocking

__all__ = ["Connection", "Lease", "Listener", "connect", "listen"]


class Connection(Iterating, of=_messages.Connection):
    pass


class Listener(Iterating, of=_messages.Listener):
    pass


class Lease(Closable, of=_messages.Lease):
    pass


connect = blocking(_messages.connect, Connection)
listen = blocking(_messages.listen, Listener)
