"""A soft NIC's context and protection domains."""

import errno
import itertools

from ..._loops import Loop
from ..interface import Capacity, DatagramRoute, Gid, GidType, IPAddress, PortInfo, SrqTraits
from .cq import SoftChannel, SoftCq
from .datagrams import SoftAh, SoftDatagramQp
from .events import EventQueue, os_error
from .manual import ManualConnections, infiniband_gid, roce_gid
from .memory import KeyTable, LockedMemory, SoftMr
from .profiles import MAX_QUEUE_DEPTH, Profile
from .qp import SoftQp
from .quirks import Behaviour
from .srq import SoftSrq

_IWARP_GID = Gid(index=0, raw=b"\x02\0\0\0\0\x01".ljust(16, b"\0"), type=GidType.IB)  # a MAC
_numbers = itertools.count()


class SoftContext:
    def __init__(self, profile: Profile, loop: Loop | None) -> None:
        self.profile = profile
        self.name = profile.name
        self.capabilities = profile.capabilities
        self.srq_traits = SrqTraits(MAX_QUEUE_DEPTH)
        self.max_message = profile.max_message
        self.locked = LockedMemory()
        self.qps: dict[int, SoftQp] = {}
        self.address_handles: dict[int, SoftAh] = {}
        self.would_have_hung: list[str] = []
        self.async_fd = -1
        if loop is not None:
            self.behaviour = Behaviour(loop, profile.quirks)
            self.manual = ManualConnections(loop, self.qps)
            self.events = EventQueue[tuple[int, int]]()
            self.async_fd = self.events.fd

    def new_number(self) -> int:
        while (number := 2 + next(_numbers) % ((1 << 24) - 2)) in self.qps:
            pass  # a datagram QP has chosen it
        return number

    def query_port(self, port: int) -> PortInfo:
        is_infiniband = self.profile.transport == "infiniband"
        return PortInfo(
            number=1,
            active=True,
            ethernet=not is_infiniband,
            lid=1 if is_infiniband else 0,
            mtu=1024 if self.profile.is_iwarp else 4096,
            max_message=self.max_message,
        )

    def query_gids(self, port: int) -> list[Gid]:
        if self.profile.is_iwarp:
            return [_IWARP_GID]
        return [infiniband_gid() if self.profile.transport == "infiniband" else roce_gid()]

    def query_addresses(self, port: int) -> list[IPAddress]:
        return [roce_gid().ip]

    def needs_grh(self, port: int) -> bool:
        return self.profile.transport != "infiniband"

    def manual_lid(self, port: int) -> int:
        return 0 if self.profile.is_iwarp else self.manual.lid()

    def locked_memory_limit(self) -> int | None:
        return self.locked.limit

    def get_async_event(self) -> tuple[int, int] | None:
        return self.events.get()

    def alloc_pd(self) -> "SoftPd":
        return SoftPd(self)

    def create_channel(self) -> SoftChannel:
        return SoftChannel()

    def create_cq(self, size: int, channel: SoftChannel) -> SoftCq:
        return SoftCq(self, size, channel)

    def destroy(self) -> None:
        if self.async_fd >= 0:
            self.manual.close()
            self.events.destroy()


class SoftPd:
    def __init__(self, nic: SoftContext) -> None:
        self._nic = nic
        self._keys = KeyTable(nic.locked)

    def register(self, addr: int, nbytes: int, access: int) -> SoftMr:
        return SoftMr(self._keys, addr, nbytes, access)

    def register_dmabuf(self, fd: int, offset: int, addr: int, nbytes: int, access: int) -> SoftMr:
        raise os_error(errno.EOPNOTSUPP, "ibv_reg_dmabuf_mr")

    def create_qp(
        self,
        send_cq: SoftCq,
        recv_cq: SoftCq,
        capacity: Capacity,
        port: int,
        pkey_index: int = 0,
        dma_only: bool = False,
        srq: SoftSrq | None = None,
    ) -> SoftQp:
        self._check(capacity)
        return SoftQp(self._nic, self._keys, send_cq, recv_cq, capacity, srq)

    def create_datagram_qp(
        self, cq: SoftCq, capacity: Capacity, port: int, pkey_index: int, qkey: int
    ) -> SoftDatagramQp:
        if not self._nic.capabilities.datagrams:
            raise os_error(errno.EOPNOTSUPP, "ibv_create_qp")
        self._check(capacity)
        return SoftDatagramQp(self._nic, self._keys, cq, capacity, qkey)

    def create_ah(self, route: DatagramRoute) -> SoftAh:
        return SoftAh(self._nic, self._keys, route)

    def _check(self, capacity: Capacity) -> None:
        capabilities = self._nic.capabilities
        if (
            max(capacity.send_depth, capacity.recv_depth) > capabilities.queue_depth
            or max(capacity.send_sges, capacity.recv_sges) > capabilities.sges
            or capacity.inline > self._nic.profile.inline
        ):
            raise os_error(errno.EINVAL, "ibv_create_qp")

    def create_srq(self, depth: int) -> SoftSrq:
        if not self._nic.profile.has_srqs:
            raise os_error(errno.EOPNOTSUPP, "ibv_create_srq")
        if depth > self._nic.srq_traits.max_depth:
            raise os_error(errno.EINVAL, "ibv_create_srq")
        return SoftSrq(self._nic, self._keys, depth)

    def destroy(self) -> None:
        handles = self._nic.address_handles.values()
        if self._keys.local or any(ah.keys is self._keys for ah in handles):
            raise os_error(errno.EBUSY, "ibv_dealloc_pd")
