"""The server's side."""

import copy
import logging
from collections import deque
from collections.abc import Callable
from typing import Self, Unpack

from .._core.device import Device
from .._core.listen import ConnectRequest
from .._core.listen import Listener as QpListener
from .._core.listen import listen as listen_for_qps
from .._core.options import Port, duration
from .._core.resource import Resource, caller, factory
from .._errors import ClosedError
from .._loops import Cancellable
from ._connection import Connection
from ._handshake import Refused, check_greeting, greeting
from ._opening import Opener
from ._options import ConnectionOptions, Settings

logger = logging.getLogger("aiordma")


class Listener(Resource):
    """Takes connections, from `listen`. Iterating over it accepts until it is closed.

    Handshakes run side by side, and one that fails is logged and never reaches `accept`. Accepted
    connections are the caller's, and outlive it. Closing drops those not yet accepted.

    Attributes:
        host: The address that it is bound to.
        port: The port that it is bound to.
    """

    def __init__(self, qps: QpListener, settings: Settings, handshake_timeout: float) -> None:
        super().__init__(qps._runtime)
        self.host, self.port = qps.host, qps.port
        self._qps = qps
        self._settings = settings
        self._handshake_timeout = handshake_timeout
        self._openers: dict[Opener, Cancellable] = {}
        self._ready: deque[Connection] = deque()
        self._arrivals = self._runtime.wait_queue()
        # For a protocol on top: `_ready` has grown, or no more connections will come.
        self._on_news: Callable[[], object] = self._wake_acceptors
        qps._origin = None
        qps._on_request = self._screen
        qps._on_news = self._take_qps

    @factory
    async def accept(self) -> Connection:
        """The next connection that has finished its handshake. Cancelling loses none.

        Raises:
            ClosedError: The listener is closed.
            ConnectionLostError: Its device was removed.
        """
        self._check_open()
        await self._arrivals.until(lambda: self._ready or self._qps._cause)
        if not self._ready:
            assert self._qps._cause is not None
            raise copy.copy(self._qps._cause)
        connection = self._ready.popleft()
        connection._origin = caller()
        return connection

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Connection:
        try:
            return await self.accept()
        except ClosedError:
            raise StopAsyncIteration from None

    def __repr__(self) -> str:
        return f"<Listener for {self._settings.service} on {self.host} port {self.port}>"

    def _wake_acceptors(self) -> None:
        if self._qps._cause is None:
            self._arrivals.wake_one()
        else:
            self._arrivals.wake_all()

    def _count_waiting(self) -> int:
        return len(self._qps._handshakes) + len(self._openers) + len(self._ready)

    def _screen(self, request: ConnectRequest) -> None:
        try:
            check_greeting(request.private_data, self._settings.service)
        except Refused as refusal:
            logger.warning("%r turned %s away: %s", self, request.peer.host, refusal)
            request._turn_away(str(refusal))
        else:
            if self._count_waiting() >= self._qps._backlog:
                request._turn_away("the backlog is full; try again, or raise the server's backlog=")

    def _take_qps(self) -> None:
        if self._qps.closed:  # by its device, unless by us
            self.abort()
            return
        while self._qps._ready:
            self._begin(
                Opener(self._qps._ready.popleft(), self._settings, self._on, is_client=False)
            )
        if self._qps._cause is not None:
            self._on_news()

    def _begin(self, opener: Opener) -> None:
        self._openers[opener] = self._runtime.loop.call_later(
            self._handshake_timeout, lambda: self._give_up(opener)
        )

    def _on(self, opener: Opener) -> None:
        # A refused client is left to hang up, so that the refusal reaches it.
        if opener not in self._openers:
            return
        if opener.connection is not None:
            self._openers.pop(opener).cancel()
            self._ready.append(opener.connection)
            self._on_news()
        elif opener.has_ended:
            self._give_up(opener)

    def _give_up(self, opener: Opener) -> None:
        self._openers.pop(opener).cancel()
        reason = opener.failure or f"no handshake in {self._handshake_timeout:g} seconds"
        assert opener.qp.peer is not None
        logger.warning("%r turned %s away: %s", self, opener.qp.peer.host, reason)
        opener.qp.abort()

    def _release(self) -> None:
        self._qps.abort()
        while self._openers:
            opener, deadline = self._openers.popitem()
            deadline.cancel()
            opener.qp.abort()
        while self._ready:
            self._ready.pop().abort()
        self._on_news()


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

    Args:
        host: As for `aiordma.listen`.
        port: 0 picks a free one; see `Listener.port`.
        device: As for `aiordma.listen`.
        backlog: Connections in their handshake, or not yet accepted. Further clients are rejected.
        handshake_timeout: Seconds that a client has for its handshake.
        **options: See `ConnectionOptions`.

    Raises:
        RdmaError: The port is taken, or no RDMA port has the address.
    """
    return await bind(host, port, device, backlog, handshake_timeout, Settings(options))


async def bind(
    host: str | None,
    port: Port,
    device: Device | str | None,
    backlog: int,
    handshake_timeout: float,
    settings: Settings,
) -> Listener:
    handshake_timeout = duration("handshake_timeout", handshake_timeout)
    reply = greeting(settings.service)
    qps = await listen_for_qps(
        host, port, device=device, backlog=backlog, private_data=reply, **settings.qp
    )
    return Listener(qps, settings, handshake_timeout)
