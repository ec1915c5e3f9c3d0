"""The public face of a link."""

from dataclasses import dataclass
from typing import Any, Self, TypeVar

from ..._arguments import time_limit
from ..._core import Device, RegionSet
from ..._drivers import Endpoint
from ..._engine import Lock, RegionSlice, flattened, plain_view
from ..._errors import ClosedError, PeerClosedError, RdmaError
from ..._pipe import MAX_LEASES, Lease, Lendable, parts_of, too_large, wait_for_kernels
from ..._runtime import Opening, Resource, ownership_of
from .bond import Bond

R = TypeVar("R")


@dataclass(frozen=True, kw_only=True, slots=True)
class RailStats:
    """One rail of a link, over all the times that it has joined.

    Attributes:
        device: The name of its NIC at this end.
        peer: The `(host, port)` at the other end.
        up: Whether it carries work now.
        error: Why it is down; None if it is up or joining.
        joins: How often it has connected.
        bytes_pushed: What this end has written over it.
        bytes_pulled: What this end has read over it.
    """

    device: str
    peer: Endpoint
    up: bool
    error: str | None
    joins: int
    bytes_pushed: int
    bytes_pulled: int


class Rails(Resource):
    """One link over several NICs, from `connect_rails` or `RailsListener.accept`.

    Give it to `TensorSet.pull` and `push` as their connection. Any number of tasks may use it, and
    iterating gives messages until the peer closes. After `aclose`, the peer gets every message
    whose `send` has returned, then `PeerClosedError`; after `abort` or an exception,
    `ConnectionLostError`. Closing also closes its own devices, and what is registered on them.
    """

    def __init__(self, bond: Bond) -> None:
        super().__init__(bond.runtime)
        self._bond, self._session = bond, bond.session
        self._sending, self._receiving = Lock(bond.runtime.reactor), Lock(bond.runtime.reactor)
        self._ownership.wrap(ownership_of(bond))

    @property
    def devices(self) -> tuple[Device, ...]:
        """Where to register tensors: one for each NIC. A device drops out if closed or removed."""
        return self._bond.devices

    @property
    def connected(self) -> bool:
        """False once either end has closed it, or every rail is known to be lost."""
        return self._session.error is None

    async def send(self, data: Any) -> None:
        """Send one message: a buffer, a region slice, or a list of them, joined. It is copied.

        It arrives once and in order, whichever rails die, and after the bytes of every `push` that
        has ended. This waits while the peer has 128 messages or 4 MiB that it has not received,
        and until a NIC has the message. If cancelled, the message goes whole or not at all.

        Raises:
            ValueError: It is larger than the peer's `max_size`.
            PeerClosedError, ConnectionLostError, ClosedError: The link has ended.
        """
        bond, session = self._bond, self._session
        bond.check_usable()
        message = data if type(data) is bytes else _joined(data, session.max_size)
        if len(message) > session.max_size:
            raise too_large(len(message), session.max_size)
        if (turn := self._sending.acquire()) is not None:
            await turn
        try:
            stream, stragglers = session.messages, session.scheduler.stragglers
            await bond.wait_for(lambda: not (stream.waiting or stragglers))
            end = session.send(message)
            if not session.has_sent(end):
                await bond.changes.until(
                    lambda: session.has_sent(end) or session.error or session.is_closing
                )
            if not session.has_sent(end):
                bond.check_usable()
        finally:
            self._sending.release()

    async def recv(self) -> bytes:
        """Wait for the next message. Cancelling loses nothing.

        Raises:
            PeerClosedError: The peer closed in good order, and all its messages have been taken.
            ConnectionLostError: Every rail is down. It gives each one's cause.
            ClosedError: You closed it.
        """
        session = self._session
        self._check_open()
        if (turn := self._receiving.acquire()) is not None:
            await turn
        try:
            while True:
                await self._bond.changes.until(lambda: session.messages.inbox or session.error)
                if self._is_closed:
                    raise ClosedError("the rails are closed")
                if (message := session.take()) is not None:
                    return message
                if session.error is not None:
                    raise session.failure()
        finally:
            self._receiving.release()

    def lend(self, tensors: Lendable[R], *, grace: float | None = None) -> Opening[Lease[R]]:
        """Lend a `TensorSet` or a view for an `async with` block. Give the peer `lease.remote`.

        However the block ends, none of the peer's rails, dead or alive, can then touch the memory,
        and the link goes on. Cancelling the beginning leaves nothing behind.

        Args:
            tensors: Registered on `devices`, with the `access=` that the peer needs.
            grace: Seconds to wait for the peer at the end, before aborting the link instead. By
                default, until the keepalive finds the peer lost.

        Raises:
            TypeError, ValueError: It is no `TensorSet` on this link's devices.
            RdmaError: 65,536 leases are open on this link already.
            PeerClosedError, ConnectionLostError, ClosedError: The link or the set has ended.
        """
        return Opening(self._lend(tensors, time_limit("grace", grace)))

    async def _lend(self, tensors: Lendable[R], grace: float | None) -> Lease[R]:
        if not isinstance(tensors, Lendable):
            raise TypeError(
                f"rails lend a TensorSet, not {type(tensors).__name__}. "
                "Make one with tensors.register(rails.devices, ...)"
            )
        bond, lender = self._bond, self._session.lender
        bond.check_usable()
        await wait_for_kernels(bond.runtime, tensors)
        await bond.wait_for(lambda: True)
        parts, make_remote = parts_of(tensors)
        devices = bond.devices
        ours = [part for part in parts if isinstance(part, RegionSet) and part.device in devices]
        if not ours:
            raise ValueError("the set belongs to other Devices. Register it on rails.devices")
        if lender.is_full:
            raise RdmaError(f"{MAX_LEASES} leases are open on these rails. End some first.")
        return Lease(bond.runtime, bond, lender, ours, make_remote, grace)

    def stats(self) -> list[RailStats]:
        """Each rail's state and counters, in the order of the client's rails."""
        return [
            RailStats(
                device=slot.device,
                peer=slot.peer,
                up=slot.rail is not None and slot.rail.is_up and slot.cause is None,
                error=slot.cause,
                joins=slot.joins,
                bytes_pushed=slot.pushed + (slot.rail.pushed if slot.rail else 0),
                bytes_pulled=slot.pulled + (slot.rail.pulled if slot.rail else 0),
            )
            for _, slot in sorted(self._bond.slots.items())
        ]

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        try:
            return await self.recv()
        except PeerClosedError:
            raise StopAsyncIteration from None

    def __repr__(self) -> str:
        return repr(self._bond)


def bond_of(rails: Rails) -> Bond:
    return rails._bond  # noqa: SLF001 (a plain name would be public)


def _joined(data: Any, max_size: int) -> bytes:
    parts = data if isinstance(data, list | tuple) else [data]
    views = [plain_view(part.view if isinstance(part, RegionSlice) else part) for part in parts]
    if (size := sum([view.nbytes for view in views])) > max_size:
        raise too_large(size, max_size)
    return b"".join([flattened(view, True) for view in views])
