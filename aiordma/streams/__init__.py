"""Byte streams and datagram endpoints, so that code written for sockets runs on RDMA."""

from typing import TYPE_CHECKING

from ._asyncio import create_connection, create_server, open_connection, start_server
from ._datagrams import create_datagram_endpoint
from ._server import Server

__all__ = [
    "Listener",
    "Server",
    "Stream",
    "connect",
    "create_connection",
    "create_datagram_endpoint",
    "create_server",
    "listen",
    "open_connection",
    "start_server",
]

if TYPE_CHECKING:
    from ._anyio import Listener, Stream, connect, listen
else:

    def __getattr__(name: str) -> object:
        """anyio is needed only by those who use these."""
        if name in ("Listener", "Stream", "connect", "listen"):
            from . import _anyio

            return getattr(_anyio, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
