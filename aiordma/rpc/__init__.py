"""Calls over RDMA: typed arguments, arrays without a copy, streams, and one-sided transfers."""

from .._pipe import Lease
from ._client import Client, connect
from ._context import Call, Interceptor, Proceed, current_call
from ._errors import Error, RemoteError
from ._listener import Listener
from ._server import Server
from ._session import Connection, current_connection
from ._stats import MethodStats, Stats
from ._stream import Stream

__all__ = [
    "Call",
    "Client",
    "Connection",
    "Error",
    "Interceptor",
    "Lease",
    "Listener",
    "MethodStats",
    "Proceed",
    "RemoteError",
    "Server",
    "Stats",
    "Stream",
    "connect",
    "current_call",
    "current_connection",
]

for _public in Error, MethodStats, RemoteError, Stats:
    _public.__module__ = __name__  # pickles and tracebacks name the public path
