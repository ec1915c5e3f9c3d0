"""Messages of any size, whole and in order, with back-pressure, keepalive and an orderly close."""

from .._pipe import ConnectionOptions, Lease
from ._connect import connect
from ._connection import Connection, ConnectionStats
from ._listen import Listener, listen

__all__ = [
    "Connection",
    "ConnectionOptions",
    "ConnectionStats",
    "Lease",
    "Listener",
    "connect",
    "listen",
]
