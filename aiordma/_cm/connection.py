"""The states of one rdma_cm connection."""

import enum
import errno
import os
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from .._core import (
    MTUS,
    QP,
    Device,
    QpControl,
    QpPool,
    QPSettings,
    control_of,
    create_qp,
    domain_of,
    open_on,
    removal_error,
)
from .._drivers import (
    MAX_REJECT_DATA,
    REJECTED_BY_PEER,
    REJECTED_NO_LISTENER,
    CmEvent,
    Driver,
    Endpoint,
    PathParams,
    select_driver,
)
from .._drivers import CmEventType as Event
from .._errors import IWARP_REFUSALS, ConnectError, ConnectionLostError, PeerClosedError, RdmaError
from .._runtime import Job, ownership_of
from .dispatcher import Id
from .private_data import OUR_REJECTION, padded

T = TypeVar("T")


class State(enum.Enum):
    NEW = enum.auto()  # a client, resolving the address
    ADDRESSED = enum.auto()  # a client, resolving the route
    ROUTED = enum.auto()  # a client, sending its request or waiting for the answer
    ANSWERED = enum.auto()  # a client that has been accepted, and has yet to confirm
    ACCEPTING = enum.auto()  # a server, until the client confirms
    ESTABLISHED = enum.auto()
    ENDED = enum.auto()


# A client starts at NEW and a server at ACCEPTING. An event in `ENDINGS` ends the connection in
# any state; any other that is not in this table changes nothing.
_STEPS: dict[tuple[State, int], State] = {
    (State.NEW, Event.ADDR_RESOLVED): State.ADDRESSED,
    (State.ADDRESSED, Event.ROUTE_RESOLVED): State.ROUTED,
    (State.ROUTED, Event.CONNECT_RESPONSE): State.ANSWERED,  # then we call `establish`
    (State.ROUTED, Event.ESTABLISHED): State.ESTABLISHED,  # iWARP has no response
    (State.ACCEPTING, Event.ESTABLISHED): State.ESTABLISHED,
    # The peer connected, perhaps sent, and closed before we saw the handshake finish. So that its
    # messages are delivered, the connection is established first, and then ended by the same event.
    (State.ACCEPTING, Event.DISCONNECTED): State.ESTABLISHED,
    (State.ANSWERED, Event.DISCONNECTED): State.ESTABLISHED,
}
_NO_ROUTE = "no RDMA port has a route to it. Use the address of the peer's RDMA interface"
NO_LISTENER = "it was refused, as nothing listens there. Start the server, and check the port"
ADDRESS_CHANGED = "its network interface has moved to another port, as a bond does. Connect again"
ENDINGS: dict[int, str] = {
    Event.ADDR_ERROR: _NO_ROUTE,
    Event.ROUTE_ERROR: _NO_ROUTE,
    Event.CONNECT_ERROR: "the handshake failed. Check the link, and connect again",
    Event.UNREACHABLE: "the host does not answer. Check that it is up and has an RDMA device",
    Event.REJECTED: "the peer's RDMA stack refused it. Check that both fabrics are set up alike",
    Event.DISCONNECTED: "the peer closed the connection",
    Event.DEVICE_REMOVAL: "the device was removed",
    Event.ADDR_CHANGE: ADDRESS_CHANGED,
}
_ERRNOS: dict[int, int] = {
    Event.ADDR_ERROR: errno.EHOSTUNREACH,
    Event.ROUTE_ERROR: errno.EHOSTUNREACH,
    Event.UNREACHABLE: errno.EHOSTUNREACH,
    Event.REJECTED: errno.ECONNREFUSED,
}


def _is_servers_rejection(event: CmEvent) -> bool:
    """iWARP's statuses are errnos. siw reports a rejection as a reset, but with its data."""
    if event.type != Event.REJECTED:
        return False
    if event.status == -errno.ECONNRESET:
        return bool(event.private_data)
    return event.status in (REJECTED_BY_PEER, -errno.ECONNREFUSED)


def _reason_for(event: CmEvent) -> str:
    if event.type != Event.REJECTED:
        detail = f": {os.strerror(-event.status)}" if event.status < 0 else ""
        return f"{ENDINGS[event.type]} ({Event(event.type).name}{detail})"
    if event.private_data.startswith(OUR_REJECTION):
        reason = event.private_data.removeprefix(OUR_REJECTION).rstrip(b"\0")
        return f"the server rejected it, saying {reason.decode('ascii', 'replace')!r}"
    if _is_servers_rejection(event):
        return "the server rejected it. This error's private_data may say why"
    if event.status in (REJECTED_NO_LISTENER, -errno.ECONNRESET):
        return NO_LISTENER
    return f"{ENDINGS[event.type]} (reason {event.status})"


def connect_error(peer: Endpoint, why: str, code: int | None, data: bytes = b"") -> ConnectError:
    error = ConnectError(f"cannot connect to {peer.host} port {peer.port}: {why}.", data)
    error.errno = code
    return error


class CmConnection:
    """The state of one rdma_cm id, at either end, from its first event until it is destroyed.

    `connecting` and `listening` make the calls; this follows the events. Once `make_qp` has given
    it a QP, the two end together: an ending event fails the QP, and destroying the QP destroys
    the id.

    Attributes:
        answer: The event that brought the server's private data.
        arp_timed_out: Whether it ended because the peer's address was not resolved in time.
        was_established: Whether it got that far, even if it has ended since.
        needs_fence: Whether an orderly close must first read from the peer; see `Link`.
        error: Why it has ended; None if it has not.
        on_change: Called after each change of `state`.
    """

    def __init__(self, cm_id: Id, peer: Endpoint, state: State) -> None:
        self.id = cm_id
        self.peer = peer
        self.state = state
        self.answer: CmEvent | None = None
        self.arp_timed_out = self.was_established = self.needs_fence = False
        self.error: RdmaError | None = None
        self.qp: QP | None = None
        self.on_change: Callable[[CmConnection], object] = lambda _: None
        self._dispatcher = cm_id.dispatcher
        self._own_device: Device | None = None
        cm_id.handler = self.on_event

    @property
    def control(self) -> QpControl:
        assert self.qp is not None
        return control_of(self.qp)

    def raise_if_ended(self) -> None:
        if self.error is not None:
            raise self.error

    async def call(self, function: Callable[[], T]) -> T:
        """Run blocking rdma_cm calls on a worker. If the connection has ended, raise its error."""
        self.raise_if_ended()
        try:
            return await self._dispatcher.runtime.workers.run(self._dispatcher.lane, function)
        except OSError:
            self._dispatcher.read_events()  # the peer may have left, which explains more
            self.raise_if_ended()
            raise

    async def call_peer(self, function: Callable[[], object]) -> None:
        """As `call`, for a call that may wait for the peer. Cancelling does not wait for it."""
        self.raise_if_ended()
        job = Job(self._dispatcher.runtime.reactor, function)
        job.start(self._dispatcher.waiting_lane)
        await job.wait()
        if job.error is not None:
            self.raise_if_ended()
            job.result()

    async def make_qp(
        self, device: Device | None, settings: QPSettings, pool: QpPool | None = None
    ) -> QP:
        """Create its QP, and a `Device` if none is given. On an error the caller must `abort`."""
        self.raise_if_ended()
        runtime, driver = self._dispatcher.runtime, self._dispatcher.driver
        nic, port, local = self.id.raw.nic or "", self.id.raw.port, self.id.raw.local
        if device is None:
            device = self._own_device = await open_on(runtime, driver, nic, port)
            ownership_of(device).give_to_library()
            self.raise_if_ended()
        create = create_qp if pool is None or self._own_device is not None else pool.create_qp
        qp = self.qp = await create(device, domain_of(device), settings, port)
        ownership_of(qp).give_to_library()
        if self._own_device is not None:
            ownership_of(qp).own(ownership_of(self._own_device))
        self.raise_if_ended()
        qp.peer, qp.local = self.peer, local
        self.control.cm = self
        # The id goes first: on iWARP, destroying a connected QP resets the connection.
        self.id.handle.use(self.control.handle)
        return qp

    def proposed_params(self, settings: QPSettings) -> PathParams:
        """What this end can do: the user's settings, within the NIC's limits."""
        return settings.path_params(self.control.domain.capabilities, self.control.port.mtu)

    def agreed_params(self, settings: QPSettings, theirs: CmEvent, mtu: int | None) -> PathParams:
        """What both sides can do, given the peer's event and the MTU that it allows."""
        ours = self.proposed_params(settings)
        return replace(
            ours,
            mtu=min(ours.mtu, mtu or MTUS[-1]),
            reads_out=min(ours.reads_out, theirs.reads_out),
            reads_in=min(ours.reads_in, theirs.reads_in),
        )

    def note_connected(self, params: PathParams, private_data: bytes) -> QP:
        assert self.qp is not None
        self.qp.private_data, self.qp.mtu = private_data, params.mtu
        self.control.link.is_connected = True
        self.needs_fence = self._is_iwarp and params.reads_out > 0
        return self.qp

    def disconnect(self) -> bool:
        """Start a graceful disconnect and return True, on iWARP. Elsewhere a destroy is enough."""
        if not self._is_iwarp or self.state is not State.ESTABLISHED:
            return False
        Job(self._dispatcher.runtime.reactor, self.id.raw.disconnect).start(self._dispatcher.lane)
        return True

    def abort(self) -> None:
        self.on_change = lambda _: None
        self._fail(ConnectError("the connection was given up"))
        for resource in self.qp, self._own_device:
            if resource is not None:
                resource.abort()

    def on_qp_destroyed(self) -> None:
        error = self.control.link.error
        self._fail(ConnectError(f"the connection to {self.peer.host} failed: {error}"))

    def on_event(self, event: CmEvent) -> None:
        if step := _STEPS.get((self.state, event.type)):
            if self.state is State.ROUTED:
                self.answer = event
            self.state = step
            self.was_established = step is State.ESTABLISHED
            self.on_change(self)
        if event.type in ENDINGS and self.state is not State.ENDED:
            self.arp_timed_out = (event.type, event.status) == (Event.ADDR_ERROR, -errno.ETIMEDOUT)
            error = self._error_for(event)
            self._fail(error)
            if self.qp is not None:
                self.control.link.on_disconnected(error)

    @property
    def _is_iwarp(self) -> bool:
        return self.control.domain.capabilities.transport == "iwarp"

    def _error_for(self, event: CmEvent) -> RdmaError:
        if self.state is not State.ESTABLISHED:
            data = event.private_data
            if _is_servers_rejection(event):
                data = padded(data, MAX_REJECT_DATA)
            return connect_error(self.peer, _reason_for(event), _ERRNOS.get(event.type), data)
        where = f"{self.peer.host} port {self.peer.port}"
        # A server that closes before it has seen our confirmation sends a rejection.
        if event.type == Event.DISCONNECTED or _is_servers_rejection(event):
            message = f"the peer at {where} closed the connection, or its process ended"
            if self.qp is not None and self._is_iwarp:
                message += f". {IWARP_REFUSALS}"
            return PeerClosedError(message)
        if event.type == Event.DEVICE_REMOVAL:
            return removal_error(event.id.nic)
        return ConnectionLostError(f"the connection to {where} was lost: {_reason_for(event)}.")

    def _fail(self, error: RdmaError) -> None:
        if self.state is State.ENDED:
            return
        # On iWARP, destroying an id blocks until its request has been answered.
        awaits_peer = self.state is State.ROUTED and self.qp is not None
        self.state, self.error = State.ENDED, error
        self.id.destroy(self._dispatcher.waiting_lane if awaits_peer else None)
        self.on_change(self)


def choose_device(
    device: Device | str | None, settings: QPSettings
) -> tuple[Device | None, Driver, str | None]:
    """Resolve `device=` to the `Device` to share or None, the driver, and the NIC or None."""
    queue = settings.srq or settings.cq
    if device is None and queue is not None:
        device = queue.device
    if not isinstance(device, Device):
        if queue is not None:
            kind = "SRQ" if queue is settings.srq else "CQ"
            raise ValueError(
                f"with {kind.lower()}=, device= must be the {kind}'s own Device, or left out"
            )
        return None, *select_driver(device)
    domain = domain_of(device)
    domain.check_usable()
    settings.check_queues(domain)
    return device, domain.adapter.driver, device.name
