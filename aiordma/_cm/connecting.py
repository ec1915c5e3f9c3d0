"""The client's side of rdma_cm."""

import errno
from ipaddress import ip_address
from typing import Unpack

from .._arguments import port_number, time_limit
from .._core import QP, Device, QPOptions, QPSettings, explained
from .._drivers import (
    MAX_ACCEPT_DATA,
    MAX_REQUEST_DATA,
    CmEventType,
    Endpoint,
    IPAddress,
    PathParams,
)
from .._errors import ConnectError
from .._runtime import current_runtime, factory, ownership_of
from .connection import NO_LISTENER, CmConnection, State, choose_device, connect_error
from .dispatcher import new_id
from .hosts import on_rdma_port, own_addresses, resolve
from .private_data import checked_private_data, padded, split_mtu_note

RESOLVE_SECONDS = 10.0  # for ARP, or InfiniBand's path query
# The kernel sends its ARP request before it listens for the reply (`rdma_resolve_ip`). If it misses
# a quick reply, it finds the neighbour only at the timeout. So the first try has a short one.
FIRST_RESOLVE_SECONDS = 0.25


@factory
async def connect(
    host: str,
    port: int | str,
    *,
    device: Device | str | None = None,
    private_data: bytes = b"",
    connect_timeout: float | None = 10.0,
    **options: Unpack[QPOptions],
) -> QP:
    """Connect to a listener through rdma_cm. Cancelling leaves nothing behind.

    Args:
        host: A name or an address; each address of a name is tried in turn.
        port: The listener's port.
        device: A `Device` to share with other connections, or a name as for `open_device`. Without
            a `Device`, the QP gets one of its own on the NIC that the route picks, closed with it.
        private_data: Up to 56 bytes for the server.
        connect_timeout: Seconds for all of it; None for no limit.
        **options: See `QPOptions`.

    Raises:
        ConnectError: Refused, rejected, unreachable, or not done in time.
        RdmaError: This host lacks a device, or the resources for a QP.
    """
    port = port_number(port, 1)
    connect_timeout = time_limit("connect_timeout", connect_timeout)
    dialer = _Dialer(device, QPSettings.of(options), private_data)
    try:
        async with dialer.runtime.loop.timeout(connect_timeout):
            errors = []
            for address in await resolve(dialer.runtime, host, ConnectError):
                try:
                    return await dialer.dial(address, port)
                except ConnectError as error:
                    if error.private_data.strip(b"\0"):  # the server has answered
                        raise
                    errors.append(error)
            raise errors[0]
    except TimeoutError:
        raise late_error(host, port, connect_timeout) from None


def late_error(host: str, port: int | str, seconds: float | None) -> ConnectError:
    error = ConnectError(
        f"cannot connect to {host} port {port}: no answer in {seconds:g} seconds. Check the "
        "address and the link, and that the server's loop runs; or raise connect_timeout."
    )
    error.errno = errno.ETIMEDOUT
    return error


class _Dialer:
    def __init__(self, device: Device | str | None, settings: QPSettings, private_data: bytes):
        self.private_data = checked_private_data(private_data, MAX_REQUEST_DATA)
        self.runtime = current_runtime()
        self.settings = settings
        self.device, self.driver, self.nic = choose_device(device, settings)
        self._changed = self.runtime.wait_queue()

    async def dial(self, address: IPAddress, port: int) -> QP:
        if address.is_unspecified:
            address = ip_address("127.0.0.1" if address.version == 4 else "::1")
        if address.is_loopback:
            address = await on_rdma_port(self.runtime, self.driver, self.nic, address, ConnectError)
        peer = Endpoint(str(address), port)
        with explained(f"connecting to {peer.host} port {port}", kind=ConnectError):
            qp = await self._dial_from(None, peer)
            if qp is not None:
                return qp
            # The route picked another NIC than the one asked for: try that NIC's own addresses.
            for source in await own_addresses(self.runtime, self.driver, self.nic):
                if source.version == address.version and (
                    qp := await self._dial_from(str(source), peer)
                ):
                    return qp
        raise ConnectError(
            f"cannot connect to {peer.host}: the route does not go through {self.nic}. "
            "Leave device= out, or use the peer's address on that NIC's network."
        )

    async def _dial_from(self, source: str | None, peer: Endpoint) -> QP | None:
        """Connect from `source`, or from any address. None if the route uses the wrong NIC."""
        connection = await self._resolve_address(source, peer, FIRST_RESOLVE_SECONDS)
        if connection.arp_timed_out:
            connection = await self._resolve_address(source, peer, RESOLVE_SECONDS)
        cm_id, traffic_class = connection.id.raw, self.settings.traffic_class
        try:
            connection.raise_if_ended()
            if self.nic not in (None, cm_id.nic):
                connection.abort()
                return None
            await connection.call(lambda: cm_id.resolve_route(traffic_class, RESOLVE_SECONDS))
            await self._wait_past(connection, State.ADDRESSED)
            return await self._handshake(connection)
        except BaseException:
            connection.abort()
            raise

    async def _resolve_address(
        self, source: str | None, peer: Endpoint, seconds: float
    ) -> CmConnection:
        """Return a new connection, which has its peer's address or has ended."""
        connection = CmConnection(await new_id(self.runtime, self.driver), peer, State.NEW)
        connection.on_change = lambda _: self._changed.wake_all()
        try:
            await connection.call(lambda: connection.id.raw.resolve_address(source, peer, seconds))
            await self._changed.until(lambda: connection.state is not State.NEW)
        except BaseException:
            connection.abort()
            raise
        return connection

    async def _handshake(self, connection: CmConnection) -> QP:
        await connection.make_qp(self.device, self.settings)
        cm_id, driver_qp = connection.id.raw, connection.control.handle.target
        proposed = connection.proposed_params(self.settings)
        try:
            await connection.call_peer(
                lambda: cm_id.connect(driver_qp, proposed, self.private_data)
            )
        except ConnectionRefusedError as error:  # siw makes its TCP connection within the call
            raise connect_error(connection.peer, NO_LISTENER, error.errno) from None
        await self._wait_past(connection, State.ROUTED)
        answer = connection.answer
        assert answer is not None
        private_data, mtu = split_mtu_note(padded(answer.private_data, MAX_ACCEPT_DATA))

        def establish() -> PathParams:
            params = connection.agreed_params(
                self.settings, answer, min(mtu, cm_id.path_mtu() or mtu)
            )
            cm_id.attach(driver_qp, params)
            cm_id.establish()
            return params

        if answer.type == CmEventType.CONNECT_RESPONSE:
            params = await connection.call(establish)
            if connection.state is State.ANSWERED:
                connection.state, connection.was_established = State.ESTABLISHED, True
        else:
            params = connection.agreed_params(self.settings, answer, None)
        if not connection.was_established:
            connection.raise_if_ended()
        qp = connection.note_connected(params, private_data)
        ownership_of(qp).give_to_caller()
        return qp

    async def _wait_past(self, connection: CmConnection, state: State) -> None:
        """Wait for the event that ends `state`, and raise if it was a failure."""
        await self._changed.until(lambda: connection.state is not state)
        if not connection.was_established:
            connection.raise_if_ended()
