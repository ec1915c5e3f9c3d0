"""`struct sockaddr_in` and `sockaddr_in6`, which the socket module does not expose."""

import socket
import struct
from ipaddress import IPv4Address, IPv6Address, ip_address

_IPV4 = struct.Struct("=H2s4s8x")
_IPV6 = struct.Struct("=H2s4x16sI")


def pack_sockaddr(host: str, port: int) -> bytes:
    address = ip_address(host)
    if isinstance(address, IPv4Address):
        return _IPV4.pack(socket.AF_INET, port.to_bytes(2), address.packed)
    scope = address.scope_id or "0"
    index = int(scope) if scope.isdigit() else socket.if_nametoindex(scope)
    return _IPV6.pack(socket.AF_INET6, port.to_bytes(2), address.packed, index)


def unpack_sockaddr(data: bytes) -> tuple[str, int]:
    family, port, packed = _IPV4.unpack_from(data)
    if family != socket.AF_INET6:
        return str(IPv4Address(packed)), int.from_bytes(port)
    _, _, packed, scope = _IPV6.unpack_from(data)
    address = IPv6Address(packed)
    suffix = f"%{scope}" if scope and address.is_link_local else ""
    return f"{address}{suffix}", int.from_bytes(port)
