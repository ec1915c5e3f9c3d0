"""A connection's calls that send and receive, apart so that they can be compiled."""

from typing import Any

from .._pipe.pipe import MessagePipe


class SendsAndReceives:
    def __init__(self, pipe: MessagePipe) -> None:
        self._pipe = pipe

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
        if (wait := self._pipe.sending(data)) is not None:
            await wait

    async def recv(self) -> bytes:
        """Wait for the next message. Cancelling loses nothing, even in the middle of a large one.

        Raises:
            PeerClosedError: The peer closed in good order, and all its messages have been taken.
            ConnectionLostError: It ended in any other way. What had arrived whole comes first.
            ClosedError: You closed it.
            RdmaError: There is no memory for the message, which stays next.
        """
        return await self._pipe.recv()

    async def recv_into(self, buffer: Any) -> int:
        """Receive the next message into a writable buffer or region slice, and return its size.

        A large one is read straight into it. Cancelling loses nothing. Bytes past the returned
        size, and all of them after an exception, may have been overwritten.

        Raises:
            ValueError: The buffer is read-only or too small. The message stays next; see
                `next_size`.
            RdmaError: As from `recv`.
        """
        return await self._pipe.recv_into(buffer)

    async def next_size(self) -> int:
        """Wait for the next message and return its size, without taking it.

        If its sender cancels it afterwards, the message that is received is the one after it.
        Errors and cancellation are as for `recv`.
        """
        return await self._pipe.next_size()
