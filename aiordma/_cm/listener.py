"""Listening for plain QPs."""

import inspect
from collections.abc import Callable
from typing import Self, Unpack

from .._arguments import Port
from .._core import QP, Device, QPOptions, QPSettings
from .._drivers import MAX_ACCEPT_DATA, MAX_REJECT_DATA, Endpoint
from .._errors import ClosedError
from .._runtime import Resource, current_runtime, factory, ownership_of
from .listening import Answer, CmListener, bind
from .private_data import checked_private_data

_NOT_ASYNC = "on_request must be a plain function: the client waits for its answer"


class ConnectRequest:
    """A client that asks to connect, as `listen`'s `on_request` sees it.

    Attributes:
        peer: Its `(host, port)`.
        private_data: What it said, zero-padded to 56 bytes.
    """

    def __init__(
        self, peer: Endpoint, private_data: bytes, on_answer: Callable[[Answer], object]
    ) -> None:
        self.peer = peer
        self.private_data = private_data
        self._on_answer = on_answer

    def accept(self, private_data: bytes = b"") -> None:
        """Accept, with up to 196 bytes for the client. More raises `ValueError`."""
        self._on_answer(Answer(True, checked_private_data(private_data, MAX_ACCEPT_DATA)))

    def reject(self, private_data: bytes = b"") -> None:
        """Reject, with up to 148 bytes for its `ConnectError`. More raises `ValueError`."""
        self._on_answer(Answer(False, checked_private_data(private_data, MAX_REJECT_DATA)))


class Listener(Resource):
    """Takes connections, from `listen`. Iterating over it accepts until it is closed.

    Accepted QPs are the caller's, and outlive it. Closing drops those not yet accepted.

    Attributes:
        host: The address that it is bound to.
        port: The port that it is bound to.
    """

    def __init__(self, listener: CmListener) -> None:
        super().__init__(current_runtime())
        self.host, self.port = listener.host, listener.port
        self._listener = listener
        self._ownership.wrap(ownership_of(listener))

    @factory
    async def accept(self) -> QP:
        """Wait for the next connection, and return its QP. Cancelling loses none.

        Raises:
            ClosedError: The listener is closed.
            ConnectionLostError: Its device was removed.
        """
        self._check_open()
        qp = await self._listener.acceptor.accept()
        ownership_of(qp).give_to_caller()
        return qp

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> QP:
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
    private_data: bytes = b"",
    on_request: Callable[[ConnectRequest], object] | None = None,
    **options: Unpack[QPOptions],
) -> Listener:
    """Listen through rdma_cm. A client's `connect` can finish before `accept` is called.

    Cancelling leaves nothing behind.

    Args:
        host: A name or an address. None is every RDMA port, over IPv4 and IPv6. `localhost` binds
            an address of a local RDMA port, and rejects other hosts.
        port: 0 or None picks a free one; see `Listener.port`.
        device: A `Device` for all connections, whose peers can then all reach its regions; or a
            name as for `open_device`. Without a `Device`, each QP gets its own.
        backlog: Connections made but not accepted. Further clients are rejected.
        private_data: Up to 196 bytes for each client.
        on_request: Called on the loop with each `ConnectRequest`, which it may reject or answer.
            Raising, or returning False, rejects too.
        **options: See `QPOptions`.

    Raises:
        RdmaError: The port is taken, or no RDMA port has the address.
    """
    default = Answer(True, checked_private_data(private_data, MAX_ACCEPT_DATA))
    if inspect.iscoroutinefunction(on_request):
        raise TypeError(_NOT_ASYNC)

    def screen(peer: Endpoint, their_data: bytes) -> Answer:
        if on_request is None:
            return default
        answers = [default]
        verdict = on_request(ConnectRequest(peer, their_data, answers.append))
        if inspect.iscoroutine(verdict):
            verdict.close()
        if inspect.isawaitable(verdict):
            raise TypeError(_NOT_ASYNC)
        return Answer(False, b"") if verdict is False else answers[-1]

    return Listener(await bind(host, port, device, QPSettings.of(options), backlog, screen))
