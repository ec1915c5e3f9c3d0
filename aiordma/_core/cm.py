"""rdma_cm on the loop: one channel for all ids, and the states of a connection."""

import enum
import errno
import os
from collections.abc import Callable
from dataclasses import replace

from .._drivers import select_driver
from .._drivers.interface import (
    MAX_ACCEPT_DATA,
    REJECTED_BY_PEER,
    REJECTED_NO_LISTENER,
    CmEvent,
    CmId,
    Driver,
    Endpoint,
    PathParams,
)
from .._drivers.interface import CmEventType as Event
from .._engine import plain_view
from .._errors import ConnectError, ConnectionLostError, PeerClosedError, RdmaError
from .adapter import removal_error
from .address import MTUS
from .device import Device
from .diagnosis import explained, tearing_down
from .options import Settings
from .qp import QP
from .runtime import Runtime

EVENTS_PER_TURN = 16

# A rejection that the library makes, not its user, is this and a reason in ASCII.
OUR_REJECTION = b"aiordma: "

# rdma_cm lets only the client name an MTU. A server whose port has a smaller one, and only such a
# server, ends its private data with this and that MTU.
_MTU_MARK = b"\0aiMTU"
_MTU_NOTE_AT = MAX_ACCEPT_DATA - len(_MTU_MARK) - 2


def with_mtu_note(private_data: bytes, mtu: int) -> bytes:
    if len(private_data) > _MTU_NOTE_AT:
        raise RdmaError(
            f"the ports' MTUs differ, and agreeing on {mtu} takes the last 8 bytes of the private "
            f"data. Keep it to {_MTU_NOTE_AT} bytes, or give both ports one MTU."
        )
    return private_data.ljust(_MTU_NOTE_AT, b"\0") + _MTU_MARK + mtu.to_bytes(2)


def split_mtu_note(private_data: bytes) -> tuple[bytes, int]:
    mtu = int.from_bytes(private_data[-2:])
    if private_data[_MTU_NOTE_AT:-2] == _MTU_MARK and mtu in MTUS:
        return private_data[:_MTU_NOTE_AT].ljust(MAX_ACCEPT_DATA, b"\0"), mtu
    return private_data, MTUS[-1]


def checked_private_data(data: object, limit: int) -> bytes:
    view = plain_view(data)
    if view.nbytes > limit:
        raise ValueError(f"private_data is at most {limit} bytes here, not {view.nbytes}")
    return view.tobytes()


class Switchboard:
    """A loop's rdma_cm channel, open while it has ids. It gives each event to its id's handler."""

    def __init__(self, runtime: Runtime, driver: Driver) -> None:
        self.runtime = runtime
        self.driver = driver
        self._channel = driver.create_cm_channel(runtime.loop)
        self._handlers: dict[CmId, Callable[[CmEvent], object]] = {}
        runtime.loop.add_reader(self._channel.fd, self._read_events)
        # Even a listener with no connection holds its device open, through librdmacm.
        self._removals = driver.watch_removals(runtime.loop, lambda _: None)
        runtime.shared[driver] = self

    @classmethod
    def new_id(cls, runtime: Runtime, driver: Driver) -> "tuple[Switchboard, CmId]":
        """The caller must `route` the id before anything else."""
        with explained("opening rdma_cm"):
            board: Switchboard = runtime.shared.get(driver) or cls(runtime, driver)
            try:
                return board, board._channel.create_id()
            except BaseException:
                board._close_if_unused()
                raise

    def route(self, cm_id: CmId, handler: Callable[[CmEvent], object]) -> None:
        self._handlers[cm_id] = handler

    def destroy(self, cm_id: CmId) -> None:
        if self._handlers.pop(cm_id, None) is not None:
            with tearing_down("an rdma_cm id"):
                cm_id.destroy()
            self._close_if_unused()

    def _close_if_unused(self) -> None:
        if not self._handlers:
            del self.runtime.shared[self.driver]
            self.runtime.loop.remove_reader(self._channel.fd)
            self._channel.destroy()
            if self._removals is not None:
                self._removals.cancel()

    def _read_events(self) -> None:
        # One at a time: an event fetched ahead could be for an id that its forerunner destroys.
        for _ in range(EVENTS_PER_TURN):
            if not self._handlers or (event := self._channel.get_event()) is None:
                return
            nic = event.id.nic if event.type == Event.DEVICE_REMOVAL else None
            if adapter := self.runtime.shared.get((self.driver, nic)):
                adapter.remove()
            if handler := self._handlers.get(event.listener or event.id):
                handler(event)


class State(enum.Enum):
    NEW = enum.auto()
    ADDRESSED = enum.auto()
    ROUTED = enum.auto()
    ANSWERED = enum.auto()
    ACCEPTING = enum.auto()
    ESTABLISHED = enum.auto()
    ENDED = enum.auto()


# A client starts at NEW and a server at ACCEPTING. An event in `_ENDINGS` ends the connection in
# any state; any other that is not in this table changes nothing.
_STEPS: dict[tuple[State, int], State] = {
    (State.NEW, Event.ADDR_RESOLVED): State.ADDRESSED,
    (State.ADDRESSED, Event.ROUTE_RESOLVED): State.ROUTED,
    (State.ROUTED, Event.CONNECT_RESPONSE): State.ANSWERED,  # we make the last step ourselves
    (State.ROUTED, Event.ESTABLISHED): State.ESTABLISHED,  # iWARP has no response
    (State.ACCEPTING, Event.ESTABLISHED): State.ESTABLISHED,
    # The client was quick: it connected, perhaps sent, and closed, and the close came first.
    (State.ACCEPTING, Event.DISCONNECTED): State.ESTABLISHED,
}
_NO_ROUTE = "no RDMA port has a route to it. Use the address of the peer's RDMA interface"
_ENDINGS: dict[int, str] = {
    Event.ADDR_ERROR: _NO_ROUTE,
    Event.ROUTE_ERROR: _NO_ROUTE,
    Event.CONNECT_ERROR: "the handshake failed. Check the link, and connect again",
    Event.UNREACHABLE: "the host does not answer. Check that it is up and has an RDMA device",
    Event.REJECTED: "the peer's RDMA stack refused it. Check that both fabrics are set up alike",
    Event.DISCONNECTED: "the peer closed the connection",
    Event.DEVICE_REMOVAL: "the device was removed",
}

_ERRNOS: dict[int, int] = {
    Event.ADDR_ERROR: errno.EHOSTUNREACH,
    Event.ROUTE_ERROR: errno.EHOSTUNREACH,
    Event.UNREACHABLE: errno.EHOSTUNREACH,
    Event.REJECTED: errno.ECONNREFUSED,
}


def _why(event: CmEvent) -> str:
    if event.type != Event.REJECTED:
        detail = f": {os.strerror(-event.status)}" if event.status < 0 else ""
        return f"{_ENDINGS[event.type]} ({Event(event.type).name}{detail})"
    if event.private_data.startswith(OUR_REJECTION):
        reason = event.private_data.removeprefix(OUR_REJECTION).rstrip(b"\0")
        return f"the server rejected it, saying {reason.decode('ascii', 'replace')!r}"
    if event.status == REJECTED_BY_PEER:
        return "the server rejected it. This error's private_data may say why"
    if event.status == REJECTED_NO_LISTENER:
        return "it was refused, as nothing listens there. Start the server, and check the port"
    return f"{_ENDINGS[event.type]} (reason {event.status})"


class Connection:
    """One rdma_cm id, and from `make_qp` on its QP, which then owns it."""

    def __init__(self, board: Switchboard, cm_id: CmId, peer: Endpoint, state: State) -> None:
        self.id = cm_id
        self.peer = peer
        self.state = state
        self.last_step: CmEvent | None = None
        self.error: RdmaError | None = None
        self.qp: QP | None = None
        self.on_change: Callable[[Connection], object] = lambda _: None
        self._board = board
        board.route(cm_id, self._handle)

    def make_qp(self, device: Device | None, settings: Settings) -> QP:
        runtime, driver = self._board.runtime, self._board.driver
        own_device = None
        if device is None:
            device = own_device = Device._open(runtime, driver, self.id.nic or "", self.id.port)
            own_device._origin = None
        try:
            qp = QP._create(device, settings, self.id.port)
        except BaseException:
            if own_device is not None:
                own_device.abort()
            raise
        if own_device is not None:
            qp._parts.append(own_device)
        qp.peer, qp.local = self.peer, self.id.local
        qp._disconnect = self._on_qp_destroyed
        self.qp = qp
        return qp

    def transport(self, qp: QP, agreed: CmEvent | None = None, mtu: int = MTUS[-1]) -> PathParams:
        """What we propose; or, given the peer's event, what both sides can do."""
        context = qp.device._context
        ours = qp._settings.transport(context.capabilities, context.query_port(self.id.port).mtu)
        if agreed is None:
            return ours
        return replace(
            ours,
            mtu=min(ours.mtu, self.id.path_mtu() or mtu, mtu),
            reads_out=min(ours.reads_out, agreed.reads_out),
            reads_in=min(ours.reads_in, agreed.reads_in),
        )

    def abort(self) -> None:
        self.on_change = lambda _: None
        self._end(ConnectError("the connection was given up"))
        if self.qp is not None:
            self.qp.abort()

    def _handle(self, event: CmEvent) -> None:
        if step := _STEPS.get((self.state, event.type)):
            self.state, self.last_step = step, event
            self.on_change(self)
        if event.type in _ENDINGS and self.state is not State.ENDED:
            error = self._error_for(event)
            self._end(error)
            if self.qp is not None:
                self.qp._disconnected(error)

    def _error_for(self, event: CmEvent) -> RdmaError:
        where = f"{self.peer.host} port {self.peer.port}"
        if self.state is not State.ESTABLISHED:
            error = ConnectError(f"cannot connect to {where}: {_why(event)}.", event.private_data)
            error.errno = _ERRNOS.get(event.type)
            return error
        if event.type == Event.DISCONNECTED:
            return PeerClosedError(
                f"the peer at {where} closed the connection, or its process ended"
            )
        if event.type == Event.DEVICE_REMOVAL:
            return removal_error(self.id.nic)
        return ConnectionLostError(f"the connection to {where} was lost: {_why(event)}.")

    def _on_qp_destroyed(self) -> None:
        assert self.qp is not None
        self._end(ConnectError(f"the connection to {self.peer.host} failed: {self.qp._cause}"))

    def _end(self, error: RdmaError) -> None:
        if self.state is not State.ENDED:
            self.state, self.error = State.ENDED, error
            self._board.destroy(self.id)
            self.on_change(self)


def choose_device(
    device: Device | str | None, settings: Settings
) -> tuple[Device | None, Driver, str | None]:
    """For a `device=`: the Device to share, if any; the driver; and the NIC, if it is fixed."""
    if device is None and settings.cq is not None:
        device = settings.cq.device
    if not isinstance(device, Device):
        if settings.cq is not None:
            raise ValueError("with cq=, device= must be the CQ's own Device, or left out")
        return None, *select_driver(device)
    device._check_open()
    if settings.cq is not None:
        settings.cq._check_room(device, settings.send_depth + settings.recv_depth)
    return device, device._adapter.driver, device.name
