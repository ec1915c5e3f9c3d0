"""What both ends of an RPC connection can do besides calls."""

import inspect
import logging
from collections.abc import Callable, Iterable
from typing import Any

from .._engine import Pages, RemoteRegion
from ..messages._connection import Connection, ConnectionStats

logger = logging.getLogger("aiordma")


class Peer:
    def __init__(self, connection: Connection) -> None:
        self.device = connection.device
        self.peer = connection.peer
        self.local = connection.local
        self._connection = connection
        self._clean_ups: list[Callable[[], object]] | None = []

    @property
    def connected(self) -> bool:
        """False once either end has closed the connection, or it is known to be lost."""
        return self._connection.connected

    async def read(self, local: Any, remote: RemoteRegion) -> None:
        """As `QP.read`. A failure ends the connection."""
        await self._connection.read(local, remote)

    async def write(self, local: Any, remote: RemoteRegion) -> None:
        """As `QP.write`. The peer has the bytes before any call or reply sent afterwards."""
        await self._connection.write(local, remote)

    async def read_many(self, pairs: Iterable[tuple[Any, RemoteRegion]] | Pages) -> None:
        """As `QP.read_many`."""
        await self._connection.read_many(pairs)

    async def write_many(self, pairs: Iterable[tuple[Any, RemoteRegion]] | Pages) -> None:
        """As `QP.write_many`."""
        await self._connection.write_many(pairs)

    def on_close(self, callback: Callable[[], object]) -> None:
        """Have a plain function called once the connection has ended, however it ends.

        By then the peer can reach no memory, and on a server its handlers have ended. The newest
        is called first; one that comes too late, at once. An exception is logged.
        """
        if not callable(callback) or inspect.iscoroutinefunction(callback):
            raise TypeError("on_close takes a plain function; resources have abort() for this")
        if self._clean_ups is None:
            self._call(callback)
        else:
            self._clean_ups.append(callback)

    def stats(self) -> ConnectionStats:
        """The counters of the messages that carry the calls."""
        return self._connection.stats()

    def _clean_up(self) -> None:
        callbacks, self._clean_ups = self._clean_ups, None
        for callback in reversed(callbacks or ()):
            self._call(callback)

    def _call(self, callback: Callable[[], object]) -> None:
        try:
            callback()
        except Exception:
            logger.exception("an on_close callback of %r failed", self)
