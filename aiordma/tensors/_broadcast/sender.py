"""The end that has the tensors."""

import copy
import functools
import secrets
from collections import deque
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, Unpack

from ..._arguments import Port, time_limit, whole_number
from ..._cm import addresses_by_nic, resolve
from ..._core import Device, open_device
from ..._drivers import Access, select_driver
from ..._engine import Lock, byte_view
from ..._errors import RdmaError
from ..._pipe import ConnectionOptions, MessagePipe, PipeListener, bind, wait_for_kernels
from ..._runtime import Resource, current_runtime, factory, ownership_of
from .._sets import TensorSet
from . import wire
from .pieces import cut, piece_size
from .relay import Feed, Relay
from .tasks import together


@dataclass(frozen=True, kw_only=True, slots=True)
class BroadcastResult:
    """What became of each receiver that had joined when `send` began.

    Attributes:
        received: The names of those that have all the tensors.
        failed: For each of the others, by name, why not. That may be a receiver's own text.
    """

    received: tuple[str, ...]
    failed: dict[str, str]


class _Round:
    """One `send`.

    Attributes:
        pending: The receivers that have yet to report, and whether each has begun.
        chain: The addresses of those that are receiving and can relay, the first to begin first.
    """

    def __init__(self, number: int, names: list[str]) -> None:
        self.number = number
        self.pending = dict.fromkeys(names, False)
        self.chain: dict[str, wire.Address] = {}
        self.failed: dict[str, str] = {}

    def begin(self, name: str, address: wire.Address | None) -> list[wire.Address]:
        """The relays for that receiver to try, nearest first."""
        self.pending[name] = True
        relays = list(reversed(deque(self.chain.values(), wire.MAX_SOURCES)))
        if address is not None:
            self.chain[name] = address
        return relays

    def end(self, name: str, failure: str | None) -> None:
        if self.pending.pop(name, None) is not None and failure is not None:
            self.failed[name] = failure
        self.chain.pop(name, None)


class BroadcastSender(Resource):
    """Sends tensors to all who have joined, from `listen_broadcast`.

    When it closes in good order, its receivers get `PeerClosedError`.

    Attributes:
        host: The address that it is bound to.
        port: The port that it is bound to.
        device: Where to register the tensors.
    """

    def __init__(self, listener: PipeListener, device: Device, owns_device: bool) -> None:
        super().__init__(current_runtime())
        self.host, self.port, self.device = listener.host, listener.port, device
        self._acceptor = listener.acceptor
        self._pipes: set[MessagePipe] = set()
        self._members: dict[str, MessagePipe] = {}
        self._round = _Round(-1, [])
        self._relay = Relay()
        self._sending = Lock(self._runtime.reactor)
        self._changes = self._runtime.wait_queue()
        self._ownership.wrap(ownership_of(listener))
        if owns_device:
            self._ownership.own(ownership_of(device))
        self._acceptor.on_end = lambda _: self._changes.wake_all()
        self._acceptor.serve(self._on_connection)

    @property
    def receivers(self) -> tuple[str, ...]:
        """The names of those that have joined, and are not known to have gone."""
        return tuple(self._members)

    async def wait_for_receivers(self, count: int) -> None:
        """Wait until there are at least that many. Cancelling loses none.

        Raises:
            ClosedError: It is closed.
            ConnectionLostError: Its device was removed.
        """
        count = whole_number("count", count, 0, 1 << 20)
        self._check_usable()
        await self._changes.until(lambda: len(self._members) >= count or self._acceptor.error)
        self._check_usable()

    async def send(
        self, tensors: TensorSet, *, note: Any = b"", timeout: float | None = None
    ) -> BroadcastResult:
        """Send to all the receivers, and wait until each has the tensors, has failed or has gone.

        A receiver's failure is no error here: see the result. Cancelling withdraws the tensors, and
        those still receiving raise `RdmaError`. However it ends, nobody reads the memory after it.

        Args:
            tensors: A set or a view, registered on `device` with `Access.REMOTE_READ`.
            note: Up to 16 MiB of bytes that go with them, such as a step's number.
            timeout: Seconds, from the offer, after which the tensors are withdrawn. Receivers that
                do not have them by then are in the result's `failed`.

        Raises:
            TypeError, ValueError: It is no such set, or the note is too long. Nothing was sent.
            UnsupportedError: The set is in GPU memory that a peer cannot reach.
            ClosedError: This or the set is closed.
            ConnectionLostError: The device was removed.
        """
        self._check_usable()
        check_tensors(tensors, self.device, "sender")
        if Access.REMOTE_READ not in tensors.access:
            raise ValueError("register the tensors with access=Access.REMOTE_READ")
        note, seconds = byte_view(note, True), time_limit("timeout", timeout)
        if len(note) > wire.MAX_NOTE:
            raise ValueError(f"a note has at most {wire.MAX_NOTE} bytes, not {len(note)}")
        if (turn := self._sending.acquire()) is not None:
            await turn
        try:
            return await self._send(tensors, bytes(note), seconds)
        finally:
            self._sending.release()

    def __repr__(self) -> str:
        return f"<BroadcastSender on {self.host} port {self.port}>"

    async def _send(
        self, tensors: TensorSet, note: bytes, seconds: float | None
    ) -> BroadcastResult:
        await wait_for_kernels(self._runtime, tensors)
        description = tensors.remote.to_bytes()
        members = dict(self._members)
        piece_bytes = piece_size(tensors.nbytes, max(len(members), 1))
        # Random, since a stale address may by now be that of another sender's receiver.
        number = secrets.randbits(63)
        offer = wire.encode(wire.Offer(number, description, piece_bytes, note))
        feed = Feed(self._runtime, number, description, len(cut(tensors, piece_bytes)))
        feed.advance(feed.total)
        round = _Round(number, list(members))
        self._round, self._relay.feed = round, feed

        async def offer_to(pipe: MessagePipe) -> None:
            with suppress(RdmaError):  # `_serve_member` sees it too
                await pipe.send(offer)

        try:
            offers = [functools.partial(offer_to, pipe) for pipe in members.values()]
            async with self._runtime.loop.timeout(seconds):
                await together(self._runtime, offers)
                await self._changes.until(lambda: not round.pending)
                await feed.wait_for_followers()
        except TimeoutError:
            for name, has_begun in round.pending.items():
                step = "finish" if has_begun else "call recv"
                round.failed[name] = f"it did not {step} within {seconds:g} s"
        finally:
            for name in round.pending:
                wire.post(members[name], wire.End(number))
            round.pending.clear()
            feed.withdraw()
        self._check_usable()
        received = tuple(name for name in members if name not in round.failed)
        return BroadcastResult(received=received, failed=round.failed)

    def _check_usable(self) -> None:
        self._check_open()
        if self._acceptor.error is not None:
            raise copy.copy(self._acceptor.error)

    def _on_connection(self, pipe: MessagePipe) -> None:
        def then() -> None:
            self._pipes.discard(pipe)
            pipe.abort()

        self._pipes.add(pipe)
        self._runtime.loop.spawn(functools.partial(self._serve, pipe), then)

    async def _serve(self, pipe: MessagePipe) -> None:
        with suppress(RdmaError):
            first = await wire.receive(pipe, wire.Join, wire.Ask)
            if isinstance(first, wire.Ask):
                await self._relay.serve(pipe, first)
            elif isinstance(first, wire.Join):
                is_accepted = first.name not in self._members
                wire.post(pipe, wire.Joined(is_accepted))
                if is_accepted:
                    await self._serve_member(pipe, first.name, (pipe.peer.host, first.port))
        await pipe.aclose()

    async def _serve_member(self, pipe: MessagePipe, name: str, address: wire.Address) -> None:
        self._members[name] = pipe
        self._changes.wake_all()
        try:
            while True:
                message = await wire.receive(pipe, wire.Ready, wire.Outcome)
                self._on_message(pipe, name, address, message)
        finally:
            del self._members[name]
            self._round.end(name, str(pipe.error))
            self._changes.wake_all()

    def _on_message(
        self, pipe: MessagePipe, name: str, address: wire.Address, message: wire.Message
    ) -> None:
        round = self._round
        match message:
            case wire.Ready(round.number, can_relay) if round.pending.get(name) is False:
                relays = round.begin(name, address if can_relay else None)
                wire.post(pipe, wire.Sources(round.number, relays))
            case wire.Outcome(round.number, failure) if name in round.pending:
                round.end(name, failure)
                wire.post(pipe, wire.End(round.number))
                self._changes.wake_all()

    async def _flush(self, after_error: bool) -> None:
        if not after_error:
            await together(self._runtime, [pipe.aclose for pipe in self._pipes])
        await super()._flush(after_error)

    def _destroy(self) -> None:
        while self._pipes:
            self._pipes.pop().abort()


def check_tensors(tensors: object, device: Device, owner: str) -> None:
    if not isinstance(tensors, TensorSet):
        raise TypeError(
            f"expected a TensorSet, not {type(tensors).__name__}. "
            f"Make one with tensors.register({owner}.device, ..., access=Access.REMOTE_READ)"
        )
    if tensors.devices != (device,):
        raise ValueError(f"the tensors belong to another Device. Register them on {owner}.device")


async def _nic_at(host: str | None, wanted: str | None) -> str | None:
    """The NIC that has that address, unless one is named."""
    runtime, (driver, nic) = current_runtime(), select_driver(wanted)
    if nic is not None or not host:
        return wanted
    address, *_ = await resolve(runtime, host, RdmaError)
    nics = await addresses_by_nic(runtime, driver, None)
    return next((name for name in nics if address in nics[name]), wanted)


@factory
async def listen_broadcast(
    host: str | None,
    port: Port,
    *,
    device: Device | str | None = None,
    backlog: int = 512,
    handshake_timeout: float = 10.0,
    **options: Unpack[ConnectionOptions],
) -> BroadcastSender:
    """Listen for `connect_broadcast`. Cancelling leaves nothing behind.

    The arguments are those of `messages.listen`. Unless `device` is a `Device`, the sender opens
    one on the NIC that has the address `host`, and closes it.

    Raises:
        ValueError: `host` is an address of another NIC than `device`.
        RdmaError: The port is taken, or no RDMA port has the address.
    """
    settings = wire.settings_for(options)
    with ExitStack() as undo:
        owns_device = not isinstance(device, Device)
        if not isinstance(device, Device):
            device = await open_device(await _nic_at(host, device))
            undo.callback(device.abort)
        listener = await bind(host, port, device, backlog, handshake_timeout, settings)
        undo.pop_all()
    return BroadcastSender(listener, device, owns_device)
