"""`rdma://` addresses, and which of ours to give out."""

import socket
from contextlib import suppress
from ipaddress import ip_address

from distributed.comm.addressing import unparse_host_port

from .._core import port_addresses
from .._drivers import IPAddress, select_driver
from .._errors import RdmaError

PREFIX = "rdma://"


def address_of(host: str, port: int) -> str:
    return f"{PREFIX}{unparse_host_port(host, port)}"


def own_host(device: str | None, like: str) -> str:
    """An address of a local RDMA port: the one from which `like` is reached, if there is one, or
    else one of the same IP version.

    Dask's own way, asking for the route to a public address, would find the wrong network.
    """
    candidates = port_addresses(*select_driver(device))
    if not candidates:
        raise RdmaError(
            "no active RDMA port has an IP address. Give one an address, "
            "or name it to Dask with --host or --interface."
        )
    peer = ip_address(like)
    source = _source_towards(peer) if len(candidates) > 1 else None
    return str(min(candidates, key=lambda ours: (ours != source, ours.version != peer.version)))


def _source_towards(peer: IPAddress) -> IPAddress | None:
    """Connecting a UDP socket looks the route up, and sends nothing."""
    if peer.is_unspecified or peer.is_loopback:
        return None
    family = socket.AF_INET if peer.version == 4 else socket.AF_INET6
    with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((str(peer), 1))
        return ip_address(probe.getsockname()[0])
    return None
