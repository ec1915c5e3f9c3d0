"""rdma_cm for the soft device: an id is a TCP connection, which its QP then shares."""

import errno
from collections.abc import Callable

from ..._loops import Loop
from ..interface import (
    MAX_ACCEPT_DATA,
    MAX_REJECT_DATA,
    MAX_REQUEST_DATA,
    REJECTED_BY_PEER,
    REJECTED_NO_LISTENER,
    CmEvent,
    Endpoint,
    PathParams,
)
from ..interface import CmEventType as Event
from . import frames
from .events import EventQueue
from .frames import GREETING, MAX_PAYLOAD, Frame, ProtocolViolation, out_of_turn
from .qp import SoftQp
from .tcp import TcpListener, TcpStream, greeted


def _private_data(frame: Frame, size: int) -> bytes:
    data = greeted(frame)
    if len(data) > size:
        raise ProtocolViolation("too much private data")
    return data.ljust(size, b"\0")


class SoftCmChannel(EventQueue[CmEvent]):
    def __init__(self, loop: Loop) -> None:
        super().__init__()
        self.loop = loop

    def create_id(self) -> "SoftCmId":
        return SoftCmId(self)

    def get_event(self) -> CmEvent | None:
        while (event := self.get()) is not None:
            assert isinstance(event.id, SoftCmId)
            event.id.unreported_to.discard(event.id)
            if not event.id.is_destroyed:
                return event
        return None


class SoftCmId:
    nic = "soft"
    port = 1

    def __init__(self, channel: SoftCmChannel) -> None:
        self.local = self.peer = Endpoint("0.0.0.0", 0)
        self.is_destroyed = False
        self.unreported_to: set[SoftCmId] = set()  # its listener's `_unreported`
        self._unreported: set[SoftCmId] = set()  # requests that die with this listener
        self._channel = channel
        self._tcp_listener: TcpListener | None = None
        self._link: TcpStream
        self._has_link = False
        self._qp: SoftQp

    def _report(self, kind: Event, status: int = 0, private_data: bytes = b"") -> None:
        self._channel.put(CmEvent(kind, self, None, status, private_data, 16, 16))

    def _adopt(self, link: TcpStream, on_frame: Callable[[Frame], None]) -> None:
        self._link, self._has_link = link, True
        self.local, self.peer = link.local, link.peer
        link.on_frame = on_frame
        link.on_end = self._on_early_end

    def _on_early_end(self, code: int) -> None:
        if code == errno.ECONNREFUSED:
            self._report(Event.REJECTED, REJECTED_NO_LISTENER)
        elif code in (errno.EHOSTUNREACH, errno.ENETUNREACH, errno.ETIMEDOUT):
            self._report(Event.UNREACHABLE, -code)
        else:
            self._report(Event.CONNECT_ERROR, -(code or errno.ECONNRESET))

    def _carry_data(self) -> None:
        link, qp = self._link, self._qp
        link.parser.max_payload = MAX_PAYLOAD
        link.on_frame = qp.on_frame
        link.on_end = self._on_end
        qp.requester.use(link)
        qp.responder.use(link)

    def _on_end(self, code: int) -> None:
        if code == errno.EPROTO:
            self._report(Event.CONNECT_ERROR, -code)
        else:
            self._report(Event.DISCONNECTED)

    # The server.

    def listen(self, address: Endpoint, backlog: int, ipv6_only: bool) -> None:
        self._tcp_listener = TcpListener(self._channel.loop, address, self._on_link, ipv6_only)
        self.local = self._tcp_listener.address

    def _on_link(self, link: TcpStream, frame: Frame) -> None:
        if frame.kind != frames.CONNECT:
            out_of_turn(frame)
        private_data = _private_data(frame, MAX_REQUEST_DATA)
        new = SoftCmId(self._channel)
        new._adopt(link, out_of_turn)
        new.unreported_to = self._unreported
        self._unreported.add(new)
        self._channel.put(CmEvent(Event.CONNECT_REQUEST, new, self, 0, private_data, 16, 16))

    def accept(self, qp: SoftQp, transport: PathParams, private_data: bytes) -> None:
        self._link.on_frame = self._on_ready
        self._link.send(Frame(frames.ACCEPT, payload=GREETING + private_data))

    def reject(self, private_data: bytes) -> None:
        self._link.send(Frame(frames.REJECT, payload=GREETING + private_data))

    def _on_ready(self, frame: Frame) -> None:
        if frame.kind != frames.READY:
            out_of_turn(frame)
        self._carry_data()
        self._report(Event.ESTABLISHED)

    # The client.

    def resolve_address(self, source: str | None, peer: Endpoint, seconds: float) -> None:
        self._adopt(TcpStream.dial(self._channel.loop, peer), self._on_answer)
        self._report(Event.ADDR_RESOLVED)

    def resolve_route(self, traffic_class: int, seconds: float) -> None:
        self._report(Event.ROUTE_RESOLVED)

    def connect(self, qp: SoftQp, transport: PathParams, private_data: bytes) -> None:
        self._link.send(Frame(frames.CONNECT, payload=GREETING + private_data))

    def _on_answer(self, frame: Frame) -> None:
        if frame.kind == frames.ACCEPT:
            self._report(Event.CONNECT_RESPONSE, 0, _private_data(frame, MAX_ACCEPT_DATA))
        elif frame.kind == frames.REJECT:
            self._report(Event.REJECTED, REJECTED_BY_PEER, _private_data(frame, MAX_REJECT_DATA))
        else:
            out_of_turn(frame)
        self._link.on_frame = out_of_turn

    def establish(self) -> None:
        self._link.send(Frame(frames.READY))
        self._carry_data()

    # Both.

    def path_mtu(self) -> int:
        return 4096

    def attach(self, qp: SoftQp, transport: PathParams) -> None:
        qp.start(transport)
        self._qp = qp

    def disconnect(self) -> None:
        self._link.cut()

    def destroy(self) -> None:
        self.is_destroyed = True
        if self._has_link:
            self._link.close()
        if self._tcp_listener is not None:
            self._tcp_listener.close()
        while self._unreported:
            self._unreported.pop().destroy()
