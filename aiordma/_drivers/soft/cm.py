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
from .events import EventQueue, os_error
from .frames import GREETING, MAX_PAYLOAD, Frame, ProtocolViolation, out_of_turn
from .profiles import Profile
from .qp import SoftQp
from .tcp import TcpListener, TcpStream, greeted

TURNS_FROM_FLUSH_TO_DISCONNECTED = 5


class SoftCmChannel(EventQueue[CmEvent]):
    def __init__(self, profile: Profile, loop: Loop) -> None:
        super().__init__()
        self.profile = profile
        self.loop = loop

    def create_id(self) -> "SoftCmId":
        return IwarpCmId(self) if self.profile.is_iwarp else SoftCmId(self)

    def get_event(self) -> CmEvent | None:
        while (event := self.get()) is not None:
            assert isinstance(event.id, SoftCmId)
            event.id.unreported_to.discard(event.id)
            if not event.id.is_destroyed:
                return event
        return None


class SoftCmId:
    """An id as on InfiniBand and RoCE."""

    port = 1
    _NO_LISTENER = REJECTED_NO_LISTENER
    _REJECTED_BY_PEER = REJECTED_BY_PEER

    def __init__(self, channel: SoftCmChannel) -> None:
        self.nic = channel.profile.name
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

    def _private_data(self, frame: Frame, size: int) -> bytes:
        data = greeted(frame)
        if len(data) > size:
            raise ProtocolViolation("too much private data")
        return data if self._channel.profile.is_iwarp else data.ljust(size, b"\0")

    def _adopt(self, link: TcpStream, on_frame: Callable[[Frame], None]) -> None:
        self._link, self._has_link = link, True
        self.local, self.peer = link.local, link.peer
        link.on_frame = on_frame
        link.on_end = self._on_early_end

    def _on_early_end(self, code: int) -> None:
        if code == errno.ECONNREFUSED:
            self._report(Event.REJECTED, self._NO_LISTENER)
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
        private_data = self._private_data(frame, MAX_REQUEST_DATA)
        new = type(self)(self._channel)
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
        self._link.on_frame = out_of_turn
        if frame.kind == frames.ACCEPT:
            self._on_accepted(self._private_data(frame, MAX_ACCEPT_DATA))
        elif frame.kind == frames.REJECT:
            private_data = self._private_data(frame, MAX_REJECT_DATA)
            self._report(Event.REJECTED, self._REJECTED_BY_PEER, private_data)
        else:
            out_of_turn(frame)

    def _on_accepted(self, private_data: bytes) -> None:
        self._report(Event.CONNECT_RESPONSE, 0, private_data)

    def establish(self) -> None:
        self._link.send(Frame(frames.READY))
        self._carry_data()

    # Both.

    def path_mtu(self) -> int | None:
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


class IwarpCmId(SoftCmId):
    """An id as on iWARP, where a QP and its TCP connection start together and end together."""

    _NO_LISTENER = -errno.ECONNRESET
    _REJECTED_BY_PEER = -errno.ECONNREFUSED

    def __init__(self, channel: SoftCmChannel) -> None:
        super().__init__(channel)
        self._transport: PathParams
        self._is_connected = False
        self._is_closing = False

    def connect(self, qp: SoftQp, transport: PathParams, private_data: bytes) -> None:
        self._qp, self._transport = qp, transport
        super().connect(qp, transport, private_data)

    def _on_accepted(self, private_data: bytes) -> None:
        if self._qp.is_broken:
            self._link.cut()
            return
        self.attach(self._qp, self._transport)
        super().establish()
        self._report(Event.ESTABLISHED, 0, private_data)

    def establish(self) -> None:
        raise os_error(errno.EINVAL, "rdma_establish")

    def path_mtu(self) -> None:
        return None

    def _carry_data(self) -> None:
        super()._carry_data()
        self._is_connected = True
        self._qp.on_break = self._on_qp_broken

    def _on_qp_broken(self) -> None:
        if not self._is_closing:
            self._channel.loop.call_soon(self._reset)  # we may be in the middle of a frame

    def _reset(self) -> None:
        if self._link.is_open:
            self._link.flush()  # the refusal, if one broke the QP
            self._link.close()
            self._on_end(errno.ECONNRESET)

    def _on_end(self, code: int) -> None:
        report = super()._on_end
        self._qp.break_down()
        self._qp.behaviour.after_turns(TURNS_FROM_FLUSH_TO_DISCONNECTED, lambda: report(code))

    def disconnect(self) -> None:
        if self._is_connected and not self._qp.is_broken:
            self._is_closing = True
            self._qp.break_down()
            self._link.finish()

    def destroy(self) -> None:
        super().destroy()
        if self._is_connected:
            self._qp.break_down()
