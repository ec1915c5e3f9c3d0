"""What both ends of an RPC connection can do besides calls."""

import inspect
import logging
from collections.abc import Callable, Iterable
from typing import Any

from .._engine import Pages, RemoteRegion
from .._pipe import Lends, MessagePipe
from ..messages import ConnectionStats

logger = logging.getLogger("aiordma")


class CleanUps:
    """The callbacks given to `on_close`."""

    def __init__(self, pipe: MessagePipe) -> None:
        self._where = pipe.where
        self._callbacks: list[Callable[[], object]] | None = []

    def add(self, callback: Callable[[], object]) -> None:
        if self._callbacks is None:
            self._call(callback)
        else:
            self._callbacks.append(callback)

    def run(self) -> None:
        callbacks, self._callbacks = self._callbacks, None
        for callback in reversed(callbacks or ()):
            self._call(callback)

    def _call(self, callback: Callable[[], object]) -> None:
        try:
            callback()
        except Exception:
            logger.exception("an on_close callback of the connection to %s failed", self._where)


class Peer(Lends):
    def __init__(self, pipe: MessagePipe, clean_ups: CleanUps) -> None:
        self.device = pipe.device
        self.peer = pipe.peer
        self.local = pipe.local
        self._pipe = pipe
        self._clean_ups = clean_ups

    @property
    def connected(self) -> bool:
        """False once either end has closed the connection, or it is known to be lost."""
        return self._pipe.connected

    async def read(self, local: Any, remote: RemoteRegion) -> None:
        """Fill `local` from the peer's memory at `remote`, as `QP.read` does.

        Cancelling waits until the NIC has stopped filling `local`, and after `cancel_grace` aborts
        the connection.

        Raises:
            ValueError: The lengths differ, or `local` is read-only. Nothing was posted.
            LeaseEndedError: The peer has ended the lease on `remote`. The connection goes on.
            CompletionError: The NIC failed it, as for a wrong rkey. That ends the connection.
            PeerClosedError, ConnectionLostError, ClosedError: The connection has ended.
        """
        await self._pipe.read(local, remote)

    async def write(self, local: Any, remote: RemoteRegion) -> None:
        """Copy `local` to the peer's memory at `remote`, as `QP.write` does.

        The peer has the bytes before any call or reply sent afterwards. It raises as `read`.
        Cancelling waits until the NIC has stopped reading `local`; any part may have been written.
        """
        await self._pipe.write(local, remote)

    async def read_many(self, pairs: Iterable[tuple[Any, RemoteRegion]] | Pages) -> None:
        """`read` many `(local, remote)` pairs, or `Pages`, as `QP.read_many` does.

        After an error or a cancellation, some may have been read.
        """
        await self._pipe.read_many(pairs)

    async def write_many(self, pairs: Iterable[tuple[Any, RemoteRegion]] | Pages) -> None:
        """`write` many `(local, remote)` pairs, or `Pages`, as `QP.write_many` does.

        After an error or a cancellation, some may have been written.
        """
        await self._pipe.write_many(pairs)

    def on_close(self, callback: Callable[[], object]) -> None:
        """Have a plain function called once the connection has ended, however it ends.

        By then the peer can reach no memory, and on a server its handlers have ended. The newest
        is called first, and one added after the end is called at once. Its exception is logged.
        For a client that reconnects, the end is when it is closed.

        Raises:
            TypeError: It is not callable, or is an `async def`.
        """
        if not callable(callback) or inspect.iscoroutinefunction(callback):
            raise TypeError("on_close takes a plain function; resources have abort() for this")
        self._clean_ups.add(callback)

    def stats(self) -> ConnectionStats:
        """The counters of the messages that carry the calls."""
        return ConnectionStats(**self._pipe.counters())
