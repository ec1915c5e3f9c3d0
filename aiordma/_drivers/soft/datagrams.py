"""Soft datagram QPs, address handles and multicast.

A QP is a UDP socket, whose port is the low 16 bits of its number. Between the QPs of one NIC a
datagram skips the socket, so that it is lost only if no receive is posted.
"""

import errno
import functools
import secrets
import struct
from ipaddress import ip_address
from typing import TYPE_CHECKING

from ..._errors import Status
from ..interface import MULTICAST_QKEY, MULTICAST_QP_NUM, Capacity, DatagramRoute
from . import frames
from .cq import SoftCq
from .events import os_error
from .impairment import Impairment
from .manual import host_in, infiniband_gid, roce_gid
from .memory import KeyTable
from .qp import SoftQp
from .requester import Request
from .udp import MTU, Packet, UdpSocket

if TYPE_CHECKING:
    from .nic import SoftContext

_UNDEFINED = b"\x66"  # where a NIC leaves any bytes: these look like the start of an IPv6 header


class SoftAh:
    def __init__(self, nic: "SoftContext", keys: KeyTable, route: DatagramRoute) -> None:
        self.has_grh = route.gid_index is not None
        if not self.has_grh and nic.needs_grh(route.port):
            raise os_error(errno.EINVAL, "ibv_create_ah")
        here = roce_gid().ip
        there = ip_address(host_in(route.remote_gid)) if self.has_grh else here
        leaves_loopback = here.is_loopback and not (there.is_loopback or there.is_multicast)
        if there.version != here.version or leaves_loopback:
            raise os_error(errno.ENETUNREACH, "ibv_create_ah")
        self.host = str(there)
        self.keys = keys
        self.handle = nic.new_number()
        self._nic = nic
        nic.address_handles[self.handle] = self

    def destroy(self) -> None:
        del self._nic.address_handles[self.handle]


class SoftMembership:
    def __init__(self, qp: "SoftDatagramQp", group: str) -> None:
        if ":" in group or ":" in qp.host:
            raise os_error(errno.EAFNOSUPPORT, "rdma_join_multicast")
        self.gid = qp.gid_of(group)
        self.lid = 0xC000 if qp.is_infiniband else 0
        self.qkey = MULTICAST_QKEY
        on_packet = functools.partial(qp.receive, group=group)
        self._socket = UdpSocket(qp.behaviour.loop, qp.host, on_packet, group)

    def destroy(self) -> None:
        self._socket.close()


class SoftDatagramQp(SoftQp):
    def __init__(
        self, nic: "SoftContext", keys: KeyTable, cq: SoftCq, capacity: Capacity, qkey: int
    ) -> None:
        self.host = str(roce_gid().ip)
        self._socket = UdpSocket(nic.behaviour.loop, self.host, self.receive)
        # The high byte keeps what was meant for the port's last owner from reaching this one.
        while (qp_num := secrets.randbelow(0xFF) << 16 | self._socket.port) in nic.qps:
            pass
        try:
            super().__init__(nic, keys, cq, cq, capacity, qp_num=qp_num)
        except OSError:
            self._socket.close()
            raise
        self.handle = nic.new_number()
        self.is_datagram = True
        self.is_infiniband = nic.profile.transport == "infiniband"
        self.is_silent = False
        self.impairment = Impairment()
        self._qkey = qkey
        self._unsignaled = 0

    def supports(self, kind: int, has_imm: bool) -> bool:
        return kind == frames.SEND

    def gid_of(self, host: str) -> bytes:
        return (infiniband_gid if self.is_infiniband else roce_gid)(host).raw

    def join(self, source: str, group: str) -> SoftMembership:
        return SoftMembership(self, group)

    def transmit(self, request: Request) -> None:
        status = request.doom or self._send(request)
        self._unsignaled += 1
        if status or request.is_signaled:
            freed, self._unsignaled = self._unsignaled, 0
            self.complete_send(request, status, freed)
        if status:
            self.break_down()

    def _send(self, request: Request) -> Status:
        handle, to_qp, qkey, _ = request.target
        ah = self._nic.address_handles.get(handle)
        if ah is None or ah.keys is not self.keys:
            return Status.LOC_QP_OP_ERR
        if request.nbytes > MTU:
            return Status.LOC_LEN_ERR
        data = request.inline or self.keys.gather(request.sges, 0, request.nbytes)
        if data is None:
            return Status.LOC_PROT_ERR
        packet = Packet(ah.has_grh, to_qp, self.qp_num, qkey, request.imm, bytes(data))
        if not self.is_silent:
            self.impairment.carry(functools.partial(self._deliver, packet, ah.host))
        return Status.SUCCESS

    def _deliver(self, packet: Packet, host: str) -> None:
        peer = self._nic.qps.get(packet.to_qp)
        if isinstance(peer, SoftDatagramQp) and peer.host == host:
            peer.receive(packet, self.host)
        else:
            self._socket.send(packet, host)

    def receive(self, packet: Packet, sender: str, group: str | None = None) -> None:
        is_for_us = packet.to_qp == (self.qp_num if group is None else MULTICAST_QP_NUM)
        if not (is_for_us and packet.qkey == self._qkey and self.responder.receives):
            return
        if self.is_silent or not (packet.has_grh or self.is_infiniband):
            return
        data = self._header(packet, sender, group or self.host) + packet.payload
        wr_id, sges = self.responder.receives.popleft()
        if len(data) > sum([length for _, length, _ in sges]):
            status = Status.LOC_LEN_ERR
        else:
            status = Status.SUCCESS if self.keys.scatter(sges, 0, data) else Status.LOC_PROT_ERR
        origin = packet.from_qp, 1 if self.is_infiniband else 0xDEAD, packet.has_grh
        self.complete_receive(wr_id, status, False, len(data), packet.imm, origin)
        if status:
            self.break_down()

    def _header(self, packet: Packet, sender: str, receiver: str) -> bytes:
        """The 40 bytes before the data: a global route header, or on RoCE v2 the IP header."""
        if not packet.has_grh:
            return _UNDEFINED * 40
        source, destination, size = self.gid_of(sender), self.gid_of(receiver), len(packet.payload)
        if self.is_infiniband or ":" in sender:
            return struct.pack("!IHBB", 6 << 28, size, 17, 64) + source + destination
        start, addresses = (
            struct.pack("!BxH4xBB", 0x45, size, 64, 17),
            source[12:] + destination[12:],
        )
        checksum = -int.from_bytes(start + addresses) % 0xFFFF
        return _UNDEFINED * 20 + start + checksum.to_bytes(2) + addresses

    def destroy(self) -> None:
        self._socket.close()
        super().destroy()
