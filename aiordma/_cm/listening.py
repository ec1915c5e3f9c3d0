"""The server's side of rdma_cm: binding, and answering each request."""

import errno
import functools
import logging
from collections.abc import Callable
from typing import NamedTuple
from weakref import WeakSet

from .._arguments import Port, port_number, whole_number
from .._core import QP, Device, QpPool, QPSettings, explained, removal_error
from .._drivers import MAX_REQUEST_DATA, CmEvent, CmEventType, Endpoint, IPAddress, PathParams
from .._errors import ConnectionLostError, RdmaError
from .._runtime import Acceptor, Resource, current_runtime, ownership_of, retrying
from .connection import CmConnection, State, choose_device
from .dispatcher import Id, new_id
from .hosts import on_rdma_port, resolve
from .private_data import OUR_REJECTION, padded, with_mtu_note

logger = logging.getLogger("aiordma")

HANDSHAKE_SECONDS = 30.0


class Answer(NamedTuple):
    """What a client is told, and the `Device` for its QP if that is not the listener's."""

    is_accepted: bool
    private_data: bytes
    device: Device | None = None


# It is given a client's address and private data. Raising rejects the client.
Screen = Callable[[Endpoint, bytes], Answer]


def refusal(reason: str) -> Answer:
    """A rejection by the library, which the client's error quotes."""
    return Answer(False, OUR_REJECTION + reason.encode())


BACKLOG_IS_FULL = refusal("the backlog is full; try again, or raise the server's backlog=")


class CmListener(Resource):
    """Makes a QP for each client that `screen` accepts, and gives it to `acceptor`."""

    def __init__(
        self,
        device: Device | str | None,
        settings: QPSettings,
        backlog: int,
        screen: Screen,
        pool: QpPool | None,
    ) -> None:
        self._device, self._driver, self._nic = choose_device(device, settings)
        super().__init__(current_runtime())
        self.acceptor = Acceptor[QP](self._runtime, HANDSHAKE_SECONDS)
        self.backlog = backlog
        self.screen = screen
        self.host, self.port = "", 0
        self.nic: str | None = None  # the one that has its address
        self._settings = settings
        self._pool = pool
        self._address: IPAddress | None = None  # None for every address
        self._local_only = self._is_binding = False
        self._ids: list[Id] = []
        self._connections: WeakSet[CmConnection] = WeakSet()
        self._ownership.give_to_library()
        if self._device is not None:
            self._ownership.depend_on(ownership_of(self._device))

    def __repr__(self) -> str:
        return f"<Listener on {self.host} port {self.port}>"

    async def start(self, address: IPAddress | None, port: int) -> None:
        self._address = address
        if address is not None and address.is_loopback:
            runtime, driver = self._runtime, self._driver
            self._address = await on_rdma_port(runtime, driver, self._nic, address, RdmaError)
            self._local_only = self._address != address
        await self._bind(port)

    # Binding.

    async def _bind(self, port: int) -> None:
        with explained(f"listening on {self._address or 'every address'} port {port}"):
            if self._address is None:
                await self._bind_both_versions(port)
            else:
                await self._add_id(Endpoint(str(self._address), port))
        if (nic := self._ids[0].raw.nic) and self._nic not in (None, nic):
            raise ValueError(f"{self._address} is an address of {nic}, not of {self._nic}")

    async def _bind_both_versions(self, port: int) -> None:
        """One id for each IP version, since an iWARP NIC's IPv6 listener takes no IPv4 clients."""
        while True:
            await self._add_id(Endpoint("0.0.0.0", port))
            try:
                await self._add_id(Endpoint("::", self.port), ipv6_only=True)
                return
            except OSError as error:
                if error.errno in (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL):  # no IPv6 here
                    return
                if port or error.errno != errno.EADDRINUSE:
                    raise
            self._unbind()  # the port that was free over IPv4 is taken over IPv6

    async def _add_id(self, address: Endpoint, ipv6_only: bool = False) -> None:
        new = await new_id(self._runtime, self._driver)
        new.handler = self._handle
        listen = functools.partial(new.raw.listen, address, max(self.backlog, 1024), ipv6_only)
        try:
            await self._runtime.workers.run(new.dispatcher.lane, lambda: retrying(listen))
            if self.acceptor.error is not None:
                raise self.acceptor.error
        except BaseException:
            new.destroy()
            new.handle.finish()
            raise
        if not self._ids:
            self.host, self.port = new.raw.local
            self.nic = new.raw.nic
        self._ids.append(new)

    def _unbind(self) -> list[Id]:
        ids, self._ids = self._ids, []
        for one in ids:
            one.destroy()
        return ids

    async def _bind_again(self) -> None:
        try:
            await self._bind(self.port)
        except (RdmaError, ValueError) as error:
            message = f"the listener's interface moved to another port, and then {error}"
            self._ownership.fail(ConnectionLostError(message))
        finally:
            self._is_binding = False

    # Answering.

    def _handle(self, event: CmEvent) -> None:
        if event.type == CmEventType.CONNECT_REQUEST:
            self._answer(event)
        elif event.type == CmEventType.DEVICE_REMOVAL:
            self._ownership.fail(removal_error(event.id.nic))
        elif event.type == CmEventType.ADDR_CHANGE and not self._is_binding:
            # The id stays bound to the old NIC port, so bind anew. Its connections are lost too,
            # and must end first, as they hold the same port number.
            for connection in list(self._connections):
                connection.on_event(event)
            self._unbind()
            self._is_binding = True
            self._runtime.loop.spawn(self._bind_again, lambda: None)

    def _answer(self, event: CmEvent) -> None:
        cm_id = Id(self._runtime.shared[self._driver]).holding(event.id)
        event = event._replace(private_data=padded(event.private_data, MAX_REQUEST_DATA))
        peer = event.id.peer
        try:
            answer = self._screen(peer, event)
        except Exception:
            logger.exception("%r turned %s away", self, peer.host)
            answer = refusal("the server met an error; its log says which")
        if not answer.is_accepted:
            cm_id.reject(answer.private_data)
            return
        connection = CmConnection(cm_id, peer, State.ACCEPTING)
        self._connections.add(connection)
        self.acceptor.begin(connection)
        accept = functools.partial(self._accept, connection, event, answer)
        self._runtime.loop.spawn(accept, lambda: None)

    def _screen(self, peer: Endpoint, event: CmEvent) -> Answer:
        if self._local_only and peer.host != str(self._address):
            return refusal("the server listens on localhost, for its own host only")
        if self._nic not in (None, event.id.nic):
            return refusal("the server listens on another NIC; use that one's address")
        if self.acceptor.waiting >= self.backlog:
            return BACKLOG_IS_FULL
        answer = self.screen(peer, event.private_data)
        return answer if self.acceptor.error is None else refusal("the server has stopped")

    async def _accept(self, connection: CmConnection, request: CmEvent, answer: Answer) -> None:
        cm_id, reply = connection.id.raw, answer.private_data

        def accept() -> PathParams:
            their_mtu = cm_id.path_mtu()
            params = connection.agreed_params(self._settings, request, their_mtu)
            data = with_mtu_note(reply, params.mtu) if params.mtu < (their_mtu or 0) else reply
            driver_qp = connection.control.handle.target
            cm_id.attach(driver_qp, params)
            cm_id.accept(driver_qp, params, data)
            return params

        is_answered = False
        try:
            with explained("accepting a connection"):
                pool = self._pool if answer.device is None else None
                await connection.make_qp(answer.device or self._device, self._settings, pool)
                connection.note_connected(await connection.call(accept), request.private_data)
            is_answered = True
        except (RdmaError, ValueError) as error:
            if connection.error is None:  # else the client has gone, or we have stopped
                logger.warning("%r turned %s away: %s", self, connection.peer.host, error)
                answer = refusal("the server lacks the resources; its log says which")
                connection.id.reject(answer.private_data)
        finally:
            if not is_answered:
                self.acceptor.reject(connection)
                connection.abort()
        if is_answered:
            connection.on_change = self._finish_handshake
            self._finish_handshake(connection)

    def _finish_handshake(self, connection: CmConnection) -> None:
        if connection.state is State.ACCEPTING:
            return
        connection.on_change = lambda _: None
        if connection.was_established and self.acceptor.is_pending(connection):
            assert connection.qp is not None
            self.acceptor.finish(connection, connection.qp)
        else:
            self.acceptor.reject(connection)

    # Ending.

    async def _flush(self, after_error: bool) -> None:
        for one in self._unbind():
            await one.handle.job.wait()

    def _fail(self, error: RdmaError) -> None:
        self._unbind()
        self.acceptor.fail(error)

    def _destroy(self) -> None:
        for one in self._unbind():
            one.handle.finish()  # so that the port is free on return
        self.acceptor.destroy()


async def bind(
    host: str | None,
    port: Port,
    device: Device | str | None,
    settings: QPSettings,
    backlog: int,
    screen: Screen,
    pool: QpPool | None = None,
) -> CmListener:
    """Start listening. The caller must close the listener, or make it part of a resource.

    `pool` makes the QPs, if `device` is a `Device`.
    """
    port = port_number(port, 0)
    backlog = whole_number("backlog", backlog, 1, 1 << 20)
    address, *_ = await resolve(current_runtime(), "" if host is None else host, RdmaError)
    listener = CmListener(device, settings, backlog, screen, pool)
    try:
        await listener.start(None if host in (None, "") else address, port)
    except BaseException:
        listener.abort()
        raise
    return listener
