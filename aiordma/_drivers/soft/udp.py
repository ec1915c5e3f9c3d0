"""The soft device's datagrams on UDP, version 1. docs/soft-device.md specifies the format."""

import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, Self

from ..._loops import Loop
from ..forks import close_in_children, forget
from ..interface import MULTICAST_QP_NUM

MTU = 4096
MULTICAST_PORT = 24791
_MAGIC = b"soft-ud1"
_HEADER = struct.Struct("!8s??IIII")
_READS_PER_TURN = 64
_IP_MULTICAST_ALL = 49


class Packet(NamedTuple):
    has_grh: bool
    to_qp: int
    from_qp: int
    qkey: int
    imm: int | None
    payload: bytes

    def encode(self) -> bytes:
        return _HEADER.pack(_MAGIC, self.imm is not None, *self[:4], self.imm or 0) + self.payload

    @classmethod
    def decode(cls, data: bytes) -> Self | None:
        """None if it is not one."""
        if not (data.startswith(_MAGIC) and 0 <= len(data) - _HEADER.size <= MTU):
            return None
        _, has_imm, has_grh, to_qp, from_qp, qkey, imm = _HEADER.unpack_from(data)
        return cls(has_grh, to_qp, from_qp, qkey, imm if has_imm else None, data[_HEADER.size :])


def port_of(qp_num: int) -> int:
    return MULTICAST_PORT if qp_num == MULTICAST_QP_NUM else qp_num & 0xFFFF


class UdpSocket:
    """Receives on a free port of `host`; or, with `group`, what is sent to that group."""

    def __init__(
        self,
        loop: Loop,
        host: str,
        on_packet: Callable[[Packet, str], object],
        group: str | None = None,
    ) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._loop = loop
        self._on_packet = on_packet
        self._socket = socket.socket(family, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        try:
            self._bind(host, group)
        except OSError:
            self._socket.close()
            raise
        self.port: int = self._socket.getsockname()[1]
        close_in_children(self._socket.fileno())
        loop.add_reader(self._socket.fileno(), self._read)

    def _bind(self, host: str, group: str | None) -> None:
        set_option = self._socket.setsockopt
        set_option(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 << 20)  # the kernel may give less
        if group is not None:
            set_option(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
            set_option(socket.IPPROTO_IP, _IP_MULTICAST_ALL, False)  # not from other interfaces
            request = socket.inet_aton(group) + socket.inet_aton(host)
            set_option(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, request)
        elif self._socket.family == socket.AF_INET:
            set_option(socket.IPPROTO_IP, socket.IP_MULTICAST_IF, socket.inet_aton(host))
        self._socket.bind((host, 0) if group is None else (group, MULTICAST_PORT))

    def send(self, packet: Packet, host: str) -> None:
        with suppress(OSError):  # it is lost, and a NIC would not say so either
            self._socket.sendto(packet.encode(), (host, port_of(packet.to_qp)))

    def _read(self) -> None:
        for _ in range(_READS_PER_TURN):
            try:
                data, (host, port, *_) = self._socket.recvfrom(_HEADER.size + MTU + 1)
            except OSError:
                return
            packet = Packet.decode(data)
            if packet is not None and packet.from_qp < 0xFF0000 and port_of(packet.from_qp) == port:
                self._on_packet(packet, host)

    def close(self) -> None:
        if self._socket.fileno() >= 0:
            self._loop.remove_reader(self._socket.fileno())
            forget(self._socket.fileno())
            self._socket.close()
