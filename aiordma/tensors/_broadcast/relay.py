"""The serving end of data connections, which the sender and every receiver have."""

from contextlib import suppress

from ..._errors import RdmaError
from ..._pipe import MessagePipe
from ..._runtime import Runtime
from .wire import Ask, Done, Grant, Have, encode, receive


class Feed:
    """One round's tensors, as far as this end has them, and those who are reading them.

    A follower reads only between its `Ask` and its `Done`, on a connection that has no other use.
    So to end that connection takes the memory back, with no need for a lease.

    Attributes:
        description: None if followers cannot read this memory.
        have: How many pieces, from the first, are complete.
    """

    def __init__(self, runtime: Runtime, round: int, description: bytes | None, total: int) -> None:
        self.round, self.description, self.total = round, description, total
        self.have = 0
        self._followers: set[MessagePipe] = set()
        self._changes = runtime.wait_queue()

    def advance(self, have: int) -> None:
        self.have = have
        self._changes.wake_all()

    async def wait_for_followers(self) -> None:
        await self._changes.until(lambda: not self._followers)

    def withdraw(self) -> None:
        """On return no follower reads the memory, or will again."""
        self.description = None
        while self._followers:
            self._followers.pop().abort()
        self._changes.wake_all()

    async def serve(self, pipe: MessagePipe) -> None:
        self._followers.add(pipe)
        try:
            await pipe.send(encode(Grant(self.description)))
            told = 0
            while told < self.total:
                await self._wait_for_more(pipe, told)
                told = self.have
                await pipe.send(encode(Have(told)))
            await receive(pipe, Done)
        except BaseException:
            pipe.abort()
            raise
        finally:
            self._followers.discard(pipe)
            self._changes.wake_all()

    async def _wait_for_more(self, pipe: MessagePipe, told: int) -> None:
        await self._changes.until(lambda: self.have > told or pipe.closed)


class Relay:
    """Answers followers from the round that is under way.

    Attributes:
        feed: That round's, or the last one's.
    """

    def __init__(self) -> None:
        self.feed: Feed | None = None

    async def serve(self, pipe: MessagePipe, first: Ask | None = None) -> None:
        """Until the connection ends."""
        with suppress(RdmaError):
            while True:
                ask, first = first or await receive(pipe, Ask), None
                feed = self.feed
                if feed is None or feed.round != ask.round or feed.description is None:
                    await pipe.send(encode(Grant(None)))
                else:
                    await feed.serve(pipe)
