"""The server's side."""

from typing import Self, Unpack

from .._arguments import Port
from .._core import Device
from .._errors import ClosedError
from .._pipe import ConnectionOptions, MessageSettings, PipeListener, bind
from .._runtime import Resource, current_runtime, factory, ownership_of
from ._connection import Connection


class Listener(Resource):
    """Takes connections, from `listen`. Iterating over it accepts until it is closed.

    Handshakes run side by side, and one that fails is logged and never reaches `accept`. Accepted
    connections are the caller's, and outlive it. Closing drops those not yet accepted.

    Attributes:
        host: The address that it is bound to.
        port: The port that it is bound to.
    """

    def __init__(self, listener: PipeListener) -> None:
        super().__init__(current_runtime())
        self.host, self.port = listener.host, listener.port
        self._listener = listener
        self._ownership.wrap(ownership_of(listener))

    @factory
    async def accept(self) -> Connection:
        """Wait for a connection that has finished its handshake. Cancelling loses none.

        Raises:
            ClosedError: The listener is closed.
            ConnectionLostError: Its device was removed.
        """
        self._check_open()
        return Connection(await self._listener.acceptor.accept())

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Connection:
        try:
            return await self.accept()
        except ClosedError:
            raise StopAsyncIteration from None

    def __repr__(self) -> str:
        return repr(self._listener)


@factory
async def listen(
    host: str | None,
    port: Port,
    *,
    device: Device | str | None = None,
    backlog: int = 512,
    handshake_timeout: float = 10.0,
    **options: Unpack[ConnectionOptions],
) -> Listener:
    """Listen for `messages.connect`. A client's `connect` can finish before `accept` is called.

    Cancelling leaves nothing behind.

    Args:
        host: As for `aiordma.listen`.
        port: 0 or None picks a free one; see `Listener.port`.
        device: As for `aiordma.listen`. With a `Device`, many connections share their buffers.
        backlog: Connections in their handshake, or not yet accepted. Further clients are rejected.
        handshake_timeout: Seconds that a client has for its handshake.
        **options: See `ConnectionOptions`.

    Raises:
        RdmaError: The port is taken, or no RDMA port has the address.
    """
    settings = MessageSettings(options)
    return Listener(await bind(host, port, device, backlog, handshake_timeout, settings))
