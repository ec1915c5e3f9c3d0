"""A connection and its counters."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

from .._engine import Pages, RemoteRegion
from .._errors import PeerClosedError
from .._pipe import Lends, MessagePipe
from .._runtime import Resource
from ._sending import SendsAndReceives


@dataclass(frozen=True, kw_only=True, slots=True)
class ConnectionStats:
    """A connection's counters since it was made.

    Attributes:
        reads: RDMA reads: yours, and those that fetched large messages. So too `bytes_read`.
        credit_waits: How often a send had to wait for the peer to take earlier messages.
        slot_waits: Frames and operations that had to wait for room in our own send queue.
        pinned_bytes: The ring, the staging area, and what is pinned for messages under way.
    """

    messages_sent: int
    messages_received: int
    bytes_sent: int
    bytes_received: int
    reads: int
    writes: int
    bytes_read: int
    bytes_written: int
    credit_waits: int
    slot_waits: int
    pinned_bytes: int


class Connection(SendsAndReceives, Lends, Resource):
    """Messages both ways, from `connect` or `Listener.accept`. Any number of tasks may use it.

    Iterating gives messages until the peer closes in good order. `aclose` is such a close: the peer
    gets every message whose `send` has returned, then `PeerClosedError`. After `abort`, or an
    exception that leaves the `async with`, it gets `ConnectionLostError`.

    Attributes:
        device: Where to register memory for `read` and `write`.
        peer: The peer's `(host, port)`.
        local: Our `(host, port)`.
    """

    def __init__(self, pipe: MessagePipe) -> None:
        SendsAndReceives.__init__(self, pipe)
        Resource.__init__(self, pipe.runtime)
        self.device = pipe.device
        self.peer = pipe.peer
        self.local = pipe.local
        self._ownership.wrap(pipe.ownership)

    @property
    def connected(self) -> bool:
        """False once either end has closed it, or it is known to be lost."""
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

        The peer has the bytes before any message that is sent afterwards. It raises as `read`.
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

    def stats(self) -> ConnectionStats:
        """The counters, which are always on."""
        return ConnectionStats(**self._pipe.counters())

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        try:
            return await self._pipe.recv()
        except PeerClosedError:
            raise StopAsyncIteration from None

    def __repr__(self) -> str:
        return repr(self._pipe)
