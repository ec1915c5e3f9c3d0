"""Calls over RDMA: typed arguments, arrays without a copy, streams, and one-sided transfers."""

from ._client import Client, connect
from ._errors import RemoteError
from ._listener import Listener
from ._server import Server
from ._session import Connection, current_connection
from ._stream import Stream

__all__ = [
    "Client",
    "Connection",
    "Listener",
    "RemoteError",
    "Server",
    "Stream",
    "connect",
    "current_connection",
]

RemoteError.__module__ = __name__  # pickles and tracebacks name the public path
