"""What aiordma itself puts in rdma_cm's private data. docs/connections.md specifies it."""

from .._core import MTUS
from .._drivers import MAX_ACCEPT_DATA
from .._engine import plain_view
from .._errors import RdmaError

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


def padded(private_data: bytes, size: int) -> bytes:
    """InfiniBand and RoCE pad it with zeros, and iWARP does not."""
    return private_data.ljust(size, b"\0")
