"""The reading end of data connections."""

from typing import NamedTuple

from ..._core import Device
from ..._engine import Lock
from ..._pipe import MessagePipe, MessageSettings, dial
from ..._runtime import Runtime
from .._sets import RemoteTensorSet, TensorSet
from .pieces import Piece
from .relay import Feed
from .tasks import together
from .wire import Address, Ask, Done, Grant, Have, post, receive, violation

KEPT_CONNECTIONS = 16
PIECES_IN_FLIGHT = 2  # the second keeps the link busy while the first's successor is planned


class Dialing(NamedTuple):
    seconds: float | None
    settings: MessageSettings


class Follower:
    """Reads from relays, and keeps its connections to the last few for later rounds.

    Attributes:
        pipes: By address, the most recently used last.
    """

    def __init__(self, runtime: Runtime, device: Device) -> None:
        self.pipes: dict[Address, MessagePipe] = {}
        self._runtime, self._device = runtime, device

    async def connect(self, address: Address, dialing: Dialing) -> MessagePipe:
        for known, pipe in list(self.pipes.items()):
            if not pipe.connected:
                self.pipes.pop(known).abort()
        if address not in self.pipes:
            if len(self.pipes) == KEPT_CONNECTIONS:
                self.pipes.pop(next(iter(self.pipes))).abort()
            self.pipes[address] = await dial(*address, self._device, *dialing)
        pipe = self.pipes[address] = self.pipes.pop(address)
        return pipe

    async def read(
        self, pipe: MessagePipe, tensors: TensorSet, pieces: list[Piece], feed: Feed
    ) -> bool:
        """Fill `tensors` from `feed.have` on. False if the peer has nothing of this round."""
        try:
            post(pipe, Ask(feed.round))
            description = (await receive(pipe, Grant)).description
            if description is None:
                return False
            reading = _Reading(self._runtime, pipe, described(pipe, description), feed)
            await together(
                self._runtime, [lambda: reading.pull(tensors, pieces)] * PIECES_IN_FLIGHT
            )
        except BaseException:
            pipe.abort()
            raise
        post(pipe, Done())
        return True

    def abort(self) -> None:
        while self.pipes:
            self.pipes.popitem()[1].abort()


class _Reading:
    """What the tasks that read from one relay share."""

    def __init__(
        self, runtime: Runtime, pipe: MessagePipe, theirs: RemoteTensorSet, feed: Feed
    ) -> None:
        self._pipe, self._theirs, self._feed = pipe, theirs, feed
        self._next = feed.have
        self._available = 0
        self._early: set[int] = set()  # complete, but after one that is not
        self._receiving = Lock(runtime.reactor)

    async def pull(self, tensors: TensorSet, pieces: list[Piece]) -> None:
        while (number := self._next) < len(pieces):
            self._next += 1
            mine, theirs = pieces[number].of(tensors), pieces[number].of(self._theirs)
            await self._wait_for(number)
            await mine.pull(self._pipe, theirs)
            self._early.add(number)
            while self._feed.have in self._early:
                self._early.remove(self._feed.have)
                self._feed.advance(self._feed.have + 1)

    async def _wait_for(self, number: int) -> None:
        if (turn := self._receiving.acquire()) is not None:
            await turn
        try:
            while self._available <= number:
                self._available = (await receive(self._pipe, Have)).pieces
        finally:
            self._receiving.release()


def described(pipe: MessagePipe, description: bytes) -> RemoteTensorSet:
    try:
        return RemoteTensorSet.from_bytes(description)
    except ValueError as error:
        raise violation(pipe, f"described its tensors wrongly ({error})") from None
