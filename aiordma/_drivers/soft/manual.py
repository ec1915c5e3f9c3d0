"""Connecting soft QPs by hand. A GID holds an IP address, and a LID is a TCP port.

Each QP dials a link for its own requests, which the other NIC answers once its QP is connected.
"""

import os
from ipaddress import IPv4Address, IPv6Address, ip_address

from ..._loops import Loop
from ..interface import Endpoint, Gid, GidType, Route
from . import frames
from .frames import GREETING, MAX_PAYLOAD, Frame, out_of_turn
from .qp import SoftQp
from .tcp import TcpListener, TcpStream, greeted

MAX_EARLY_LINKS = 4  # for one QP that is not connected yet
# The default subnet prefix and the first half of a GUID, which an IPv4 address completes.
_INFINIBAND_PREFIX = IPv6Address("fe80::200:0:0:0").packed[:12]


def roce_gid(host: str | None = None) -> Gid:
    """By default, this host's."""
    address = ip_address(host or os.environ.get("AIORDMA_SOFT_ADDRESS", "127.0.0.1"))
    if isinstance(address, IPv4Address):
        address = IPv6Address(f"::ffff:{address}")
    return Gid(index=0, raw=address.packed, type=GidType.ROCE_V2)


def infiniband_gid(host: str | None = None) -> Gid:
    address = roce_gid(host).ip
    raw = _INFINIBAND_PREFIX + address.packed if address.version == 4 else address.packed
    return Gid(index=0, raw=raw, type=GidType.IB)


def host_in(gid: bytes) -> str:
    if gid.startswith(_INFINIBAND_PREFIX):
        return str(IPv4Address(gid.removeprefix(_INFINIBAND_PREFIX)))
    return str(Gid(index=0, raw=gid, type=GidType.ROCE_V2).ip)


class ManualConnections:
    def __init__(self, loop: Loop, qps: dict[int, SoftQp]) -> None:
        self._loop = loop
        self._qps = qps
        self._tcp_listener: TcpListener | None = None
        self._early: dict[SoftQp, list[tuple[TcpStream, tuple[int, int]]]] = {}

    def lid(self) -> int:
        if self._tcp_listener is None:
            self._tcp_listener = TcpListener(
                self._loop, Endpoint(str(roce_gid().ip), 0), self._on_link
            )
        return self._tcp_listener.address.port

    def connect(self, qp: SoftQp, route: Route) -> None:
        link = TcpStream.dial(self._loop, Endpoint(host_in(route.remote_gid), route.remote_lid))
        qp.requester.link = link  # so that destroying the QP closes it

        def on_ready(frame: Frame) -> None:
            if frame.kind != frames.READY:
                out_of_turn(frame)
            link.parser.max_payload = MAX_PAYLOAD
            link.on_frame = lambda f: qp.on_frame(f) if f.kind >= frames.ACK else out_of_turn(f)
            qp.requester.use(link)

        link.on_frame = on_ready
        link.on_end = lambda _: qp.requester.go_unheard()
        link.on_silence = qp.requester.go_unheard
        link.send(
            Frame(
                frames.JOIN,
                psn=route.psn,
                rkey=qp.qp_num,
                addr=route.remote_qp_num,
                payload=GREETING,
            )
        )
        for early, sender in self._early.pop(qp, ()):
            self._join(qp, early, sender)

    def _on_link(self, link: TcpStream, frame: Frame) -> None:
        if frame.kind != frames.JOIN or greeted(frame):
            out_of_turn(frame)
        link.on_frame = out_of_turn
        qp, sender = self._qps.get(frame.addr), (frame.rkey, frame.psn)
        if qp is None or len(self._early.get(qp, ())) >= MAX_EARLY_LINKS:
            link.close()
        elif qp.route is None:
            self._early.setdefault(qp, []).append((link, sender))
        else:
            self._join(qp, link, sender)

    def _join(self, qp: SoftQp, link: TcpStream, sender: tuple[int, int]) -> None:
        assert qp.route is not None
        if qp.responder.link or sender != (qp.route.remote_qp_num, qp.route.remote_psn):
            link.close()
            return
        link.parser.max_payload = MAX_PAYLOAD
        link.on_frame = lambda f: qp.on_frame(f) if f.kind < frames.ACK else out_of_turn(f)
        qp.responder.use(link)
        link.send(Frame(frames.READY))

    def forget(self, qp: SoftQp) -> None:
        for link, _ in self._early.pop(qp, ()):
            link.close()

    def close(self) -> None:
        if self._tcp_listener is not None:
            self._tcp_listener.close()
