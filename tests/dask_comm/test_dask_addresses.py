"""Which address a host with several RDMA ports gives out."""

import errno
import socket
from ipaddress import ip_address

import pytest

pytestmark = pytest.mark.dask

RDMA_ADDRESSES = ["192.0.2.1", "198.51.100.1", "2001:db8::1"]
SOURCES = {"192.0.2.7": "192.0.2.1", "198.51.100.7": "198.51.100.1", "203.0.113.7": "203.0.113.1"}


class RoutedSocket(socket.socket):
    """It looks routes up in `SOURCES`, and leaves the host's network alone."""

    def connect(self, address):
        assert self.type == socket.SOCK_DGRAM  # any other would send something
        if address[0] not in SOURCES:
            raise OSError(errno.ENETUNREACH, "no route")
        self.source = SOURCES[address[0]]

    def getsockname(self):
        return self.source, 1


@pytest.mark.parametrize(
    ("scheduler", "ours"),
    [
        ("192.0.2.7", "192.0.2.1"),
        ("198.51.100.7", "198.51.100.1"),
        ("203.0.113.7", "192.0.2.1"),  # the route leaves by a port without RDMA
        ("203.0.113.8", "192.0.2.1"),  # there is no route
    ],
)
def test_the_route_to_the_scheduler_chooses(scheduler, ours, monkeypatch):
    from distributed.comm.addressing import get_local_address_for

    monkeypatch.setattr(
        "aiordma.dask._addresses.port_addresses", lambda *_: [*map(ip_address, RDMA_ADDRESSES)]
    )
    monkeypatch.setattr(socket, "socket", RoutedSocket)
    assert get_local_address_for(f"rdma://{scheduler}:8786") == f"rdma://{ours}"
