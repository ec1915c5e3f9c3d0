"""Addresses for connecting by hand, and the choice of a GID."""

import struct
from dataclasses import dataclass
from ipaddress import IPv6Address
from typing import ClassVar, Self

from .._arguments import whole_number
from .._drivers import Gid, best_first
from .._engine import plain_view
from .._errors import RdmaError

MTUS = (256, 512, 1024, 2048, 4096)
_LAYOUT = struct.Struct("!IIHH16s")


@dataclass(frozen=True, kw_only=True, slots=True)
class QPAddress:
    """What a peer needs to connect to a QP by hand. Frozen, hashable and picklable.

    Attributes:
        qp_num: The QP's number.
        psn: The sequence number of its first packet.
        lid: The port's LID, on InfiniBand.
        gid: The port's GID: 16 bytes.
        mtu: The port's MTU in bytes. The smaller of the two is used.
    """

    NBYTES: ClassVar[int] = _LAYOUT.size

    qp_num: int
    psn: int
    lid: int
    gid: bytes
    mtu: int

    def __post_init__(self) -> None:
        whole_number("qp_num", self.qp_num, 0, (1 << 24) - 1)
        whole_number("psn", self.psn, 0, (1 << 24) - 1)
        whole_number("lid", self.lid, 0, (1 << 16) - 1)
        gid = plain_view(self.gid)
        if gid.nbytes != 16:
            raise ValueError(f"gid must be 16 bytes, not {gid.nbytes}")
        object.__setattr__(self, "gid", gid.tobytes())
        if self.mtu not in MTUS:
            raise ValueError(f"mtu must be one of {MTUS}, not {self.mtu!r}")

    def to_bytes(self) -> bytes:
        """`NBYTES` (28) bytes, big-endian: qp_num (4), psn (4), lid (2), mtu (2) and gid (16)."""
        return _LAYOUT.pack(self.qp_num, self.psn, self.lid, self.mtu, self.gid)

    @classmethod
    def from_bytes(cls, data: bytes | bytearray | memoryview) -> Self:
        """The reverse of `to_bytes`. Raises `ValueError` for anything else."""
        view = plain_view(data)
        if view.nbytes != cls.NBYTES:
            raise ValueError(f"a QPAddress is {cls.NBYTES} bytes, not {view.nbytes}")
        qp_num, psn, lid, mtu, gid = _LAYOUT.unpack(view.tobytes())
        return cls(qp_num=qp_num, psn=psn, lid=lid, gid=gid, mtu=mtu)

    def __reduce__(self) -> tuple[object, ...]:
        return QPAddress.from_bytes, (self.to_bytes(),)


def is_ipv4(gid: bytes) -> bool:
    return IPv6Address(gid).ipv4_mapped is not None


def choose_gid(gids: list[Gid], index: int | None, where: str) -> Gid:
    for gid in best_first(gids):
        if index in (None, gid.index):
            return gid
    if index is None:
        raise RdmaError(f"{where} has no GID. Give its network interface an IP address.")
    raise ValueError(f"{where} has no GID {index}; it has {[gid.index for gid in gids]}")
