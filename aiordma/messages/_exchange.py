"""A connection's calls that send and receive, apart so that they can be compiled."""

import copy
from collections.abc import Awaitable
from typing import Any, Self

from .._core.qp import QP
from .._engine import Lock, RegionSlice, WaitQueue, byte_view
from .._errors import ClosedError, PeerClosedError, RdmaError
from ._protocol import LongMessage, Protocol
from ._receiver import Receiver
from ._sender import Sender


class Exchange:
    def __init__(
        self, qp: QP, protocol: Protocol, arrivals: WaitQueue, sender: Sender, receiver: Receiver
    ) -> None:
        self.device = qp.device
        self._check_loop = qp._runtime.reactor.check
        self._protocol, self._arrivals = protocol, arrivals
        self._sender, self._receiver = sender, receiver
        self._receiving = Lock(qp._runtime.reactor)  # so that an arrival wakes one task, not all
        self._error: RdmaError | None = None
        self._is_closing = self._has_dropped_inbox = False

    async def send(self, data: Any) -> None:
        """Send one message: a buffer, a region slice, or a list of them, joined.

        On return the buffers are yours again. A small message is then on its way; one with a buffer
        above `copy_limit` has been taken by the peer's `recv`. If cancelled, the message goes whole
        or not at all; taking back a large buffer that is not `bytes` waits for the peer, and after
        `cancel_grace` aborts the connection.

        Raises:
            ValueError: It is larger than the peer's `max_size`.
            PeerClosedError, ConnectionLostError, ClosedError: The connection has ended.
        """
        self._check_loop()
        if self._is_closing:
            raise ClosedError("the connection is closed")
        if self._arrivals.pace() is not None or not self._protocol.try_send(data):
            await self._sender.send(data)

    async def recv(self) -> bytes:
        """The next message. Cancelling loses nothing, also in the middle of a large one.

        Raises:
            PeerClosedError: The peer closed in good order, and all its messages have been taken.
            ConnectionLostError: It ended in any other way. What had arrived whole comes first.
            ClosedError: You closed it.
            RdmaError: There is no memory for the message, which stays next.
        """
        inbox, arrivals = self._protocol.inbox, self._arrivals
        if (wait := self._turn_to_receive()) is not None:
            await wait
        try:
            wait = arrivals.pace() if inbox or self._error else arrivals.wait()
            if wait is not None:
                await wait
            while True:
                if inbox and type(inbox[0]) is bytes:
                    return self._protocol.take_whole()
                message = await self._next()
                if isinstance(message, LongMessage):
                    data = await self._receiver.take(message)
                    if data is not None:
                        return data
        finally:
            self._receiving.release()

    async def recv_into(self, buffer: Any) -> int:
        """Put the next message at the start of a writable buffer or region slice; give its size.

        A large one is read straight into it. Cancelling loses nothing. Bytes past the returned
        size, and all of them after an exception, may have been overwritten. Raises as `recv`, and:

        Raises:
            ValueError: The buffer is too small. The message stays next; see `next_size`.
        """
        region = None
        if isinstance(buffer, RegionSlice):
            if buffer._region.device._domain is self.device._domain:
                region = buffer
            buffer = buffer.view
        with byte_view(buffer) as view:
            if view.readonly:
                raise ValueError("the buffer is read-only, so nothing can be received into it")
            if (wait := self._turn_to_receive()) is not None:
                await wait
            try:
                await self._pace()
                while True:
                    message = await self._next()
                    size = message.size if isinstance(message, LongMessage) else len(message)
                    if size > len(view):
                        raise ValueError(
                            f"the next message has {size} bytes and the buffer {len(view)}. "
                            "Ask next_size() first, or use recv()."
                        )
                    if not isinstance(message, LongMessage):
                        view[:size] = self._protocol.take_whole()
                        return size
                    if await self._receiver.take_into(message, view, region):
                        return size
            finally:
                self._receiving.release()

    async def next_size(self) -> int:
        """Wait for the next message and give its size, without taking it. Raises as `recv`.

        If its sender cancels it afterwards, the message that is received is the one after it.
        """
        if (wait := self._turn_to_receive()) is not None:
            await wait
        try:
            await self._pace()
            message = await self._next()
        finally:
            self._receiving.release()
        return message.size if isinstance(message, LongMessage) else len(message)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        try:
            return await self.recv()
        except PeerClosedError:
            raise StopAsyncIteration from None

    def _turn_to_receive(self) -> Awaitable[None] | None:
        self._check_loop()
        if self._has_dropped_inbox:
            raise ClosedError("the connection is closed")
        return self._receiving.acquire()

    async def _pace(self) -> None:
        if (checkpoint := self._arrivals.pace()) is not None:
            await checkpoint

    async def _next(self) -> bytes | LongMessage:
        """The head of the inbox."""
        inbox = self._protocol.inbox
        while not inbox:
            if self._error:
                raise self._failure()
            await self._arrivals.wait()
        return inbox[0]

    def _failure(self) -> RdmaError:
        assert self._error is not None
        return copy.copy(self._error)  # each task gets its own traceback
