"""The server's side of rdma_cm."""

import errno
import inspect
import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Self, Unpack

from .._drivers.interface import (
    MAX_ACCEPT_DATA,
    MAX_REJECT_DATA,
    CmEvent,
    CmEventType,
    CmId,
    Driver,
    Endpoint,
    IPAddress,
)
from .._errors import ClosedError, RdmaError
from .._loops import Cancellable
from .adapter import removal_error
from .cm import (
    OUR_REJECTION,
    Connection,
    State,
    Switchboard,
    checked_private_data,
    choose_device,
    with_mtu_note,
)
from .device import Device
from .diagnosis import explained
from .hosts import on_rdma_port, resolve
from .options import Port, QPOptions, Settings, port_number, whole_number
from .qp import QP
from .resource import Resource, caller, factory
from .runtime import Runtime, current_runtime

logger = logging.getLogger("aiordma")

HANDSHAKE_SECONDS = 30.0
_NOT_ASYNC = "on_request must be a plain function: the client waits for its answer"


class ConnectRequest:
    """A client at the door, as `listen`'s `on_request` sees it.

    Attributes:
        peer: Its `(host, port)`.
        private_data: What it said, zero-padded to 56 bytes.
    """

    def __init__(self, peer: Endpoint, private_data: bytes, reply: bytes) -> None:
        self.peer = peer
        self.private_data = private_data
        self._reply = reply
        self._is_rejected = False

    def accept(self, private_data: bytes = b"") -> None:
        """Accept, with up to 196 bytes for the client."""
        self._reply = checked_private_data(private_data, MAX_ACCEPT_DATA)
        self._is_rejected = False

    def reject(self, private_data: bytes = b"") -> None:
        """Reject, with up to 148 bytes for the client's `ConnectError`."""
        self._reply = checked_private_data(private_data, MAX_REJECT_DATA)
        self._is_rejected = True

    def _turn_away(self, reason: str) -> None:
        self.reject(OUR_REJECTION + reason.encode())


class Listener(Resource):
    """Takes connections, from `listen`. Iterating over it accepts until it is closed.

    Accepted QPs are the caller's, and outlive it. Closing drops those not yet accepted.

    Attributes:
        host: The address that it is bound to.
        port: The port that it is bound to.
    """

    def __init__(
        self,
        address: IPAddress | None,
        port: int,
        *,
        device: Device | str | None,
        backlog: int,
        reply: bytes,
        on_request: Callable[[ConnectRequest], object] | None,
        settings: Settings,
    ) -> None:
        runtime = current_runtime()
        self._device, driver, self._nic = choose_device(device, settings)
        bound = address
        if address is not None and address.is_loopback:
            bound = on_rdma_port(driver, self._nic, address)
        self._local_only = bound != address
        self._backlog = backlog
        self._reply = reply
        self._on_request = on_request
        self._settings = settings
        self._handshakes: dict[Connection, Cancellable] = {}
        self._ready: deque[QP] = deque()
        self._arrivals = runtime.wait_queue()
        self._cause: RdmaError | None = None
        # For a protocol on top, which has no task of its own: `_ready` or `_cause` has changed.
        self._on_news: Callable[[], object] = lambda: None
        self._ids: list[CmId] = []
        try:
            with explained(f"listening on {bound or 'every address'} port {port}"):
                if bound is None:
                    self._bind_both_versions(runtime, driver, port)
                else:
                    self._bind(runtime, driver, Endpoint(str(bound), port))
            if (nic := self._ids[0].nic) and self._nic not in (None, nic):
                raise ValueError(f"{bound} is an address of {nic}, not of {self._nic}")
        except BaseException:
            self._unbind()
            raise
        super().__init__(runtime)
        self.host, self.port = self._ids[0].local
        if self._device is not None:
            self._device._listeners[self] = None

    @factory
    async def accept(self) -> QP:
        """The next connection. Cancelling loses none.

        Raises:
            ClosedError: The listener is closed.
            ConnectionLostError: Its device was removed.
        """
        self._check_open()
        await self._arrivals.until(lambda: self._ready or self._cause)
        if not self._ready:
            assert self._cause is not None
            raise type(self._cause)(*self._cause.args)
        qp = self._ready.popleft()
        qp._origin = caller()
        return qp

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> QP:
        try:
            return await self.accept()
        except ClosedError:
            raise StopAsyncIteration from None

    def __repr__(self) -> str:
        return f"<Listener on {self.host} port {self.port}>"

    def _bind(
        self, runtime: Runtime, driver: Driver, address: Endpoint, ipv6_only: bool = False
    ) -> None:
        self._board, cm_id = Switchboard.new_id(runtime, driver)
        self._board.route(cm_id, self._handle)
        self._ids.append(cm_id)
        cm_id.listen(address, max(self._backlog, 1024), ipv6_only)

    def _bind_both_versions(self, runtime: Runtime, driver: Driver, port: int) -> None:
        """One id for each IP version, since an iWARP NIC's IPv6 listener takes no IPv4 clients."""
        while True:
            self._bind(runtime, driver, Endpoint("0.0.0.0", port))
            try:
                self._bind(runtime, driver, Endpoint("::", self._ids[0].local.port), True)
                return
            except OSError as error:
                if error.errno in (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL):  # no IPv6 here
                    self._board.destroy(self._ids.pop())
                    return
                if port or error.errno != errno.EADDRINUSE:
                    raise
            self._unbind()  # the port that was free over IPv4 is taken over IPv6

    def _unbind(self) -> None:
        while self._ids:
            self._board.destroy(self._ids.pop())

    def _handle(self, event: CmEvent) -> None:
        if event.type == CmEventType.DEVICE_REMOVAL:
            self._let_go(removal_error(event.id.nic))
        elif event.type == CmEventType.CONNECT_REQUEST:
            self._answer(event)

    def _answer(self, event: CmEvent) -> None:
        connection = Connection(self._board, event.id, event.id.peer, State.ACCEPTING)
        request = ConnectRequest(connection.peer, event.private_data, self._reply)
        try:
            self._screen(request, event)
        except Exception:
            logger.exception("%r turned %s away", self, request.peer.host)
            request._turn_away("the server met an error; its log says which")
        if not request._is_rejected:
            try:
                with explained("accepting a connection"):
                    self._accept(connection, event, request._reply)
                return
            except (RdmaError, ValueError) as error:
                logger.warning("%r turned %s away: %s", self, request.peer.host, error)
                request._turn_away("the server lacks the resources; its log says which")
        with suppress(OSError):  # the client may have gone
            event.id.reject(request._reply)
        connection.abort()

    def _screen(self, request: ConnectRequest, event: CmEvent) -> None:
        if self._local_only and request.peer.host != self.host:
            request._turn_away("the server listens on localhost, for its own host only")
        elif self._nic not in (None, event.id.nic):
            request._turn_away("the server listens on another NIC; use that one's address")
        elif len(self._handshakes) + len(self._ready) >= self._backlog:
            request._turn_away("the backlog is full; try again, or raise the server's backlog=")
        elif self._on_request is not None:
            verdict = self._on_request(request)
            if inspect.iscoroutine(verdict):
                verdict.close()
            if inspect.isawaitable(verdict):
                raise TypeError(_NOT_ASYNC)
            if verdict is False:
                request.reject()
            self._check_open()

    def _accept(self, connection: Connection, event: CmEvent, reply: bytes) -> None:
        qp = connection.make_qp(self._device, self._settings)  # posts its receives first
        qp._origin = None
        transport = connection.transport(qp, event)
        if transport.mtu < (event.id.path_mtu() or 0):
            reply = with_mtu_note(reply, transport.mtu)
        event.id.attach(qp._port, transport)
        event.id.accept(qp._port, transport, reply)
        qp.private_data, qp.mtu, qp._connected = event.private_data, transport.mtu, True
        connection.on_change = self._finish_handshake
        self._handshakes[connection] = self._runtime.loop.call_later(
            HANDSHAKE_SECONDS, lambda: self._finish_handshake(connection)
        )

    def _finish_handshake(self, connection: Connection) -> None:
        self._handshakes.pop(connection).cancel()
        connection.on_change = lambda _: None
        if connection.state is State.ESTABLISHED and connection.qp is not None:
            self._ready.append(connection.qp)
            self._arrivals.wake_one()
            self._on_news()
        else:
            connection.abort()

    def _let_go(self, error: RdmaError) -> None:
        self._cause = self._cause or error
        self._unbind()
        for connection in list(self._handshakes):
            self._finish_handshake(connection)
        self._arrivals.wake_all()
        self._on_news()

    def _release(self) -> None:
        self._let_go(ClosedError("the Listener is closed"))
        while self._ready:
            self._ready.pop().abort()
        if self._device is not None:
            del self._device._listeners[self]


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

    Args:
        host: A name or an address. None is every RDMA port, over IPv4 and IPv6. `localhost` binds
            an address of a local RDMA port, and turns other hosts away.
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
    port = port_number(port, 0)
    backlog = whole_number("backlog", backlog, 1, 1 << 20)
    reply = checked_private_data(private_data, MAX_ACCEPT_DATA)
    if inspect.iscoroutinefunction(on_request):
        raise TypeError(_NOT_ASYNC)
    settings = Settings.of(options)
    address, *_ = await resolve(current_runtime(), "" if host is None else host, RdmaError)
    return Listener(
        None if host in (None, "") else address,
        port,
        device=device,
        backlog=backlog,
        reply=reply,
        on_request=on_request,
        settings=settings,
    )
