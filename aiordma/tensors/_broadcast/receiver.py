"""An end that takes the tensors, and passes them on."""

from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Unpack

from ..._arguments import time_limit
from ..._core import Device
from ..._drivers import Access
from ..._engine import Lock
from ..._errors import ClosedError, ConnectError, RdmaError, UnsupportedError
from ..._pipe import (
    ConnectionOptions,
    MessagePipe,
    PipeListener,
    bind,
    dial,
    late_error,
)
from ..._runtime import Resource, current_runtime, factory, ownership_of
from .._layout import quoted
from .._sets import RemoteTensorSet, TensorSet
from . import wire
from .follower import Dialing, Follower, described
from .pieces import Piece, cut
from .relay import Feed, Relay
from .sender import check_tensors
from .tasks import together

BACKLOG = 512
HANDSHAKE_SECONDS = 10.0


@dataclass(frozen=True, kw_only=True, slots=True)
class BroadcastOffer:
    """What the sender is sending, from `BroadcastReceiver.next_offer`.

    Attributes:
        shapes: Each tensor's shape, by name.
        dtypes: Each tensor's dtype, such as `"bfloat16"`, by name.
        note: The bytes that the sender gave with them.
    """

    shapes: dict[str, tuple[int, ...]]
    dtypes: dict[str, str]
    note: bytes


@dataclass
class _Round:
    """One `send`, as this end hears of it.

    Attributes:
        relays: Those to read from; None until the sender has named them.
        pipe: The data connection that is being read from.
        has_ended: The sender has our outcome, or has withdrawn the tensors, or has gone.
    """

    offer: wire.Offer
    tensors: RemoteTensorSet
    relays: list[wire.Address] | None = None
    pipe: MessagePipe | None = None
    is_taken: bool = False
    has_ended: bool = False


class BroadcastReceiver(Resource):
    """Takes a sender's tensors, from `connect_broadcast`.

    Attributes:
        name: What the sender knows it by.
        device: Where to register the tensors.
    """

    def __init__(
        self,
        name: str,
        control: MessagePipe,
        listener: PipeListener,
        to_sender: Dialing,
        to_relays: Dialing,
    ) -> None:
        super().__init__(current_runtime())
        self.name, self.device = name, control.device
        self._control = control
        self._to_sender, self._to_relays = to_sender, to_relays
        self._round: _Round | None = None
        self._error: RdmaError | None = None
        self._relay = Relay()
        self._follower = Follower(self._runtime, self.device)
        self._served: set[MessagePipe] = set()
        self._receiving = Lock(self._runtime.reactor)
        self._changes = self._runtime.wait_queue()
        self._ownership.own(ownership_of(listener))
        self._ownership.wrap(control.ownership)
        listener.acceptor.serve(self._on_follower)
        self._runtime.loop.spawn(self._read_control, lambda: None)

    async def next_offer(self) -> BroadcastOffer:
        """Wait for the sender's next tensors, and describe them without taking them.

        Cancelling loses nothing. It raises as `recv` does when the sender has gone.
        """
        round = await self._next_round()
        theirs = round.tensors
        return BroadcastOffer(shapes=theirs.shapes, dtypes=theirs.dtypes, note=round.offer.note)

    async def recv(self, tensors: TensorSet, *, relay: bool = True) -> bytes:
        """Wait for the sender's next tensors, fill ours from them, and return the note.

        Meanwhile other receivers read what has arrived. However the call ends, nobody reads or
        writes the memory after it. Cancelling the wait for the sender loses nothing. After a later
        cancellation or an error, any part may have been filled, and the sender counts a failure;
        the next `send` reaches this receiver all the same.

        Args:
            tensors: A set or a view, registered on `device` with `Access.REMOTE_READ`.
            relay: False if no receiver may read from this one. The set then needs no access.

        Raises:
            TypeError, ValueError: It is no such set; or the names, a dtype or a shape differ from
                the sender's, whose tensors then stay next.
            PeerClosedError, ConnectionLostError: The sender has closed, or is lost.
            ClosedError: This or the set is closed.
            RdmaError: The sender has withdrawn the tensors.
        """
        self._check_open()
        check_tensors(tensors, self.device, "receiver")
        if relay and Access.REMOTE_READ not in tensors.access:
            raise ValueError(
                "register the tensors with access=Access.REMOTE_READ, so that other receivers can "
                "read them; or pass relay=False"
            )
        if (turn := self._receiving.acquire()) is not None:
            await turn
        try:
            round = await self._next_round()
            if tensors.closed:
                raise ClosedError("the TensorSet is closed")
            _check_match(tensors, round.tensors)
            await self._take(round, tensors, _description_of(tensors) if relay else None)
            return round.offer.note
        finally:
            self._receiving.release()

    def __repr__(self) -> str:
        return f"<BroadcastReceiver {self.name!r} of {self._control.where}>"

    async def _next_round(self) -> _Round:
        def is_offered() -> bool:
            return self._round is not None and not (self._round.is_taken or self._round.has_ended)

        self._check_open()
        await self._changes.until(lambda: is_offered() or self._error)
        self._check_sender()
        assert self._round is not None
        return self._round

    def _check_sender(self) -> None:
        self._check_open()
        if self._error is not None:
            raise self._control.error or self._error

    async def _take(self, round: _Round, tensors: TensorSet, description: bytes | None) -> None:
        number, pieces = round.offer.round, cut(round.tensors, round.offer.piece_bytes)
        feed = self._relay.feed = Feed(self._runtime, number, description, len(pieces))
        round.is_taken = True
        try:
            wire.post(self._control, wire.Ready(number, description is not None))
            try:
                await self._fill(round, tensors, pieces, feed)
            except BaseException as error:
                reason = str(error) if isinstance(error, Exception) else "its recv was cancelled"
                wire.post(self._control, wire.Outcome(number, reason[: wire.MAX_REASON]))
                raise
            wire.post(self._control, wire.Outcome(number, None))
            # The caller may block the loop next, so the sender must have heard by then.
            await self._changes.until(lambda: round.has_ended)
            await feed.wait_for_followers()
        finally:
            feed.withdraw()

    async def _fill(
        self, round: _Round, tensors: TensorSet, pieces: list[Piece], feed: Feed
    ) -> None:
        """Read from the first source that works. If it fails, go on from there with the next."""
        await self._changes.until(lambda: round.relays is not None or round.has_ended)
        sources = [(address, self._to_relays) for address in round.relays or []]
        # Twice, since a kept connection may have ended without our knowing yet.
        sender = self._control.peer.host, self._control.peer.port
        sources += [(sender, self._to_sender)] * 2
        failure = None
        for source in sources:
            if round.has_ended or tensors.closed:
                break
            try:
                round.pipe = await self._follower.connect(*source)
                failure = None
                if await self._follower.read(round.pipe, tensors, pieces, feed):
                    return
            except RdmaError as error:
                failure = error
            finally:
                round.pipe = None
        self._check_sender()
        if tensors.closed:
            raise ClosedError("the TensorSet is closed")
        if failure is None or round.has_ended:
            raise RdmaError("the sender has withdrawn the tensors: a cancellation or a timeout.")
        raise failure

    async def _read_control(self) -> None:
        try:
            while True:
                self._on_message(
                    await wire.receive(self._control, wire.Offer, wire.Sources, wire.End)
                )
                self._changes.wake_all()
        except RdmaError as error:
            self._error = error
            self._end_round()
            self._changes.wake_all()

    def _on_message(self, message: wire.Message) -> None:
        round = self._round
        if isinstance(message, wire.Offer):
            self._end_round()
            self._round = _Round(message, described(self._control, message.description))
        elif round is not None:
            match message:
                case wire.Sources(round.offer.round, relays):
                    round.relays = relays
                case wire.End(round.offer.round):
                    self._end_round()

    def _end_round(self) -> None:
        if self._round is not None:
            self._round.has_ended = True
            if self._round.pipe is not None:
                self._round.pipe.abort()

    def _on_follower(self, pipe: MessagePipe) -> None:
        async def serve() -> None:
            await self._relay.serve(pipe)
            await pipe.aclose()

        def then() -> None:
            self._served.discard(pipe)
            pipe.abort()

        self._served.add(pipe)
        self._runtime.loop.spawn(serve, then)

    async def _flush(self, after_error: bool) -> None:
        if not after_error:
            pipes = [*self._served, *self._follower.pipes.values()]
            await together(self._runtime, [pipe.aclose for pipe in pipes])
        await super()._flush(after_error)

    def _destroy(self) -> None:
        self._follower.abort()
        while self._served:
            self._served.pop().abort()


def _description_of(tensors: TensorSet) -> bytes | None:
    """None for staged GPU memory, which a peer cannot reach."""
    with suppress(UnsupportedError):
        return tensors.remote.to_bytes()
    return None


def _check_match(mine: TensorSet, theirs: RemoteTensorSet) -> None:
    for what, here, there in (
        ("shape", mine.shapes, theirs.shapes),
        ("dtype", mine.dtypes, theirs.dtypes),
    ):
        if here == there:
            continue
        name = next(name for name in {**there, **here} if here.get(name) != there.get(name))
        if name not in here or name not in there:
            side = "the sender's" if name in here else "this"
            raise ValueError(f"{side} set has no tensor named {quoted(name)}")
        raise ValueError(
            f"{quoted(name)} has the {what} {here[name]!r} here and {there[name]!r} at the sender"
        )


@factory
async def connect_broadcast(
    host: str,
    port: int | str,
    *,
    name: str | None = None,
    device: Device | str | None = None,
    connect_timeout: float | None = 10.0,
    relay_keepalive: float = 5.0,
    **options: Unpack[ConnectionOptions],
) -> BroadcastReceiver:
    """Join a `listen_broadcast`, for every `send` that begins after this returns.

    It also listens for other receivers, on a free port. Cancelling leaves nothing behind.

    Args:
        host: The sender's name or address.
        port: The sender's port.
        name: What the sender's results call this receiver. By default its address and port.
        device: As for `aiordma.connect`.
        connect_timeout: Seconds for all of it, and for each later connection to the sender.
        relay_keepalive: Seconds within which a silent receiver is passed over by its neighbours.
        **options: See `ConnectionOptions`. They hold for all its connections.

    Raises:
        ConnectError: As for `messages.connect`; or another receiver has that name.
        RdmaError: This host lacks a device, or the resources for a connection.
    """
    if not isinstance(name, str | None):
        raise TypeError(f"name must be a string, not {type(name).__name__}")
    if name is not None and len(name.encode()) > wire.MAX_NAME:
        raise ValueError(f"a name has at most {wire.MAX_NAME} bytes")
    seconds = time_limit("connect_timeout", connect_timeout)
    patience = time_limit("relay_keepalive", relay_keepalive)
    if patience == 0:
        raise ValueError("relay_keepalive must be more than 0 seconds")
    settings = wire.settings_for(options)
    relay_settings = wire.settings_for({**options, "keepalive": patience})
    with ExitStack() as undo:
        try:
            async with current_runtime().loop.timeout(seconds):
                control = await dial(host, port, device, None, settings)
                undo.callback(control.abort)
                listener = await bind(
                    control.local.host,
                    0,
                    control.device,
                    BACKLOG,
                    HANDSHAKE_SECONDS,
                    relay_settings,
                )
                undo.callback(listener.abort)
                name = f"{listener.host}:{listener.port}" if name is None else name
                wire.post(control, wire.Join(name, listener.port))
                joined = await wire.receive(control, wire.Joined)
        except TimeoutError:
            raise late_error(host, port, seconds) from None
        if not joined.is_accepted:
            raise ConnectError(
                f"cannot join {host} port {port}: it has a receiver named {name!r} already."
            )
        undo.pop_all()
    to_sender, to_relays = Dialing(seconds, settings), Dialing(patience, relay_settings)
    return BroadcastReceiver(name, control, listener, to_sender, to_relays)
