"""The calling side."""

from collections import deque
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, Unpack

from .._core.connect import late_error
from .._core.device import Device
from .._core.options import time_limit
from .._core.resource import Resource, factory
from .._core.runtime import current_runtime
from .._errors import ClosedError, ConnectError
from ..messages._connect import dial
from ..messages._connection import Connection
from ..messages._options import ConnectionOptions
from ._caller import Caller
from ._codec import UNTYPED, Unpacker, unpacker_for
from ._frames import STREAM
from ._options import settings_of
from ._peer import Peer
from ._stream import Stream


class Client(Caller, Peer, Resource):
    """A connection to a server, from `connect`. Any number of tasks may call at once.

    Closing it fails the open calls with `ClosedError`, and cancels their handlers.

    Attributes:
        device: Where to register memory for `read` and `write`, and for the server to reach.
        peer: The server's `(host, port)`.
        local: Our `(host, port)`.
    """

    def __init__(self, connection: Connection) -> None:
        Caller.__init__(self, connection)
        Peer.__init__(self, connection)
        Resource.__init__(self, connection._runtime)
        connection._qp._parts.insert(0, self)  # so that closing its device closes it
        self._channel.start()

    def stream(
        self,
        method: str,
        /,
        *args: Any,
        kwargs: Mapping[str, Any] | None = None,
        timeout: float | None = None,
        returns: Any = Any,
    ) -> Stream:
        """Call an async generator: `async with client.stream(...) as items: async for ...`.

        The arguments are as for `call`, but `timeout` and `returns` hold for each item.
        """
        timeout = time_limit("timeout", timeout)
        unpacker: Unpacker = UNTYPED if returns is Any else unpacker_for(returns)
        call = self._new_call(self._new_id())
        frame = self._request(STREAM, call.id, method, args, kwargs)
        call.items = deque()
        return Stream(self, method, call, frame, unpacker, timeout)

    async def _wind_down_after_error(self) -> None:
        """The server must see a loss, not an orderly close."""

    def __repr__(self) -> str:
        return f"<RPC client of {self._connection._where}>"

    def _on_end(self) -> None:
        super()._on_end()
        self._clean_up()

    async def _wind_down(self) -> None:
        await self._connection._wind_down()

    def _release(self) -> None:
        self._connection.abort()
        self._fail_calls(ClosedError("the client is closed"))


@factory
async def connect(
    host: str,
    port: int | str,
    *,
    device: Device | str | None = None,
    connect_timeout: float | None = 10.0,
    **options: Unpack[ConnectionOptions],
) -> Client:
    """Connect to a `Server`. The arguments, errors and cancellation are `messages.connect`'s.

    Here `max_size`, the largest result, is 4 GiB by default.
    """
    settings = settings_of(options)
    connect_timeout = time_limit("connect_timeout", connect_timeout)
    with ExitStack() as undo:
        try:
            async with current_runtime().loop.timeout(connect_timeout):
                client = Client(await dial(host, port, device, None, settings))
                undo.callback(client.abort)
                await client._line.until(lambda: client._channel.max_calls or client._error)
        except TimeoutError:
            raise late_error(host, port, connect_timeout) from None
        if client._error is not None:
            raise ConnectError(f"cannot connect to {host} port {port}: {client._error}")
        undo.pop_all()
    return client
