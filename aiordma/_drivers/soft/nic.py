"""A soft NIC's context and protection domains."""

import errno
import itertools

from ..._loops import Loop
from ..interface import Capabilities, Capacity, Gid, IPAddress, PortInfo
from .cq import SoftChannel, SoftCq
from .events import EventQueue, os_error
from .manual import ManualConnections, own_gid
from .memory import KeyTable, LockedMemory, SoftMr
from .qp import SoftQp
from .quirks import Behaviour
from .responder import MAX_QUEUE_DEPTH

MAX_INLINE = 96  # less than aiordma asks for at first, as on many NICs
_numbers = itertools.count()


class SoftContext:
    name = "soft"
    capabilities = Capabilities(
        transport="roce",
        send_immediates=True,
        write_immediates=True,
        datagrams=False,
        shared_receive_queues=False,
        dmabuf=False,
        ports=1,
        queue_depth=MAX_QUEUE_DEPTH,
        cq_size=1 << 20,
        sges=4,
        read_sges=4,
        reads_out=16,
        reads_in=16,
        atomics=True,
    )

    def __init__(self, loop: Loop | None) -> None:
        self.max_message = 1 << 30
        self.locked = LockedMemory()
        self.qps: dict[int, SoftQp] = {}
        self.would_have_hung: list[str] = []
        self.async_fd = -1
        if loop is not None:
            self.behaviour = Behaviour(loop)
            self.manual = ManualConnections(loop, self.qps)
            self.events = EventQueue[tuple[int, int]]()
            self.async_fd = self.events.fd

    def new_number(self) -> int:
        return 2 + next(_numbers) % ((1 << 24) - 2)

    def query_port(self, port: int) -> PortInfo:
        return PortInfo(
            number=1, active=True, ethernet=True, lid=0, mtu=4096, max_message=self.max_message
        )

    def query_gids(self, port: int) -> list[Gid]:
        return [own_gid()]

    def query_addresses(self, port: int) -> list[IPAddress]:
        return [own_gid().ip]

    def needs_grh(self, port: int) -> bool:
        return True

    def manual_lid(self, port: int) -> int:
        return self.manual.lid()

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

    def create_qp(
        self,
        send_cq: SoftCq,
        recv_cq: SoftCq,
        capacity: Capacity,
        port: int,
        pkey_index: int = 0,
        dma_only: bool = False,
    ) -> SoftQp:
        capabilities = self._nic.capabilities
        if (
            max(capacity.send_depth, capacity.recv_depth) > capabilities.queue_depth
            or max(capacity.send_sges, capacity.recv_sges) > capabilities.sges
            or capacity.inline > MAX_INLINE
        ):
            raise os_error(errno.EINVAL, "ibv_create_qp")
        return SoftQp(self._nic, self._keys, send_cq, recv_cq, capacity)

    def destroy(self) -> None:
        if self._keys.local:
            raise os_error(errno.EBUSY, "ibv_dealloc_pd")
