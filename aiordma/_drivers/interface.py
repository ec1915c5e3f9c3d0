"""What a driver provides: the verbs that aiordma uses, and rdma_cm. See also `hot_path`.

A failing call raises `OSError` with the errno that the real verb would give. If `Driver.blocks`,
each call that creates, changes or destroys something may take long, and may be made from any
thread. Otherwise only `Pd.register` and `Mr.destroy` may.
"""

import enum
import ipaddress
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from .._loops import Cancellable, Loop
from .hot_path import DriverCq, DriverQp, DriverSrq

IPAddress = ipaddress.IPv4Address | ipaddress.IPv6Address


class Access(enum.IntFlag):
    """Who may touch a region. Writable memory always gets `LOCAL_WRITE`.

    `RELAXED_ORDERING` lets the NIC's writes to it land out of order, which is much faster on many
    hosts. A completion still means that all its data is there; the arrival of a last byte does not.
    """

    LOCAL_WRITE = 1
    REMOTE_WRITE = 2
    REMOTE_READ = 4
    REMOTE_ATOMIC = 8
    RELAXED_ORDERING = 1 << 20


class GidType(enum.IntEnum):
    """How packets from a GID travel. Only RoCE v2 crosses IP routers."""

    IB = 0
    ROCE_V1 = 1
    ROCE_V2 = 2


@dataclass(frozen=True, kw_only=True, slots=True)
class Gid:
    """One entry of a port's GID table."""

    index: int
    raw: bytes
    type: GidType

    @property
    def ip(self) -> IPAddress:
        """The GID as an IP address, which on RoCE is one of the port's own."""
        address = ipaddress.IPv6Address(self.raw)
        return address.ipv4_mapped or address


def best_first(gids: list[Gid]) -> list[Gid]:
    """RoCE v2 before v1, routable before link-local, IPv4 before IPv6."""
    return sorted(
        gids, key=lambda gid: (gid.type is GidType.ROCE_V1, gid.ip.is_link_local, gid.ip.version)
    )


@dataclass(frozen=True, kw_only=True, slots=True)
class PortInfo:
    """The state of a port. `mtu` and `max_message` are in bytes."""

    number: int
    active: bool
    ethernet: bool
    lid: int
    mtu: int
    max_message: int


@dataclass(frozen=True, kw_only=True, slots=True)
class Capabilities:
    """What a device can do. Asking for what it lacks raises `UnsupportedError`.

    Attributes:
        transport: `infiniband`, `roce` or `iwarp`.
        immediates: Whether both sends and writes take `imm=`.
        send_immediates: Whether sends do.
        write_immediates: Whether writes do.
        atomics: Whether it has `fetch_add` and `compare_swap`.
        rnr_retries: Whether a send waits for the peer to post a receive. If not, a send that finds
            none ends the connection.
        connects_by_hand: Whether it has `QP.address` and `QP.connect`.
        reads_need_remote_write: Whether the memory that a read fills needs `REMOTE_WRITE`. A region
            without it is then registered again for each read.
        datagrams: Whether it has `create_datagram_qp`.
        shared_receive_queues: Whether it has `create_srq`.
        dmabuf: Whether the NIC can register a dma-buf.
        ports: How many ports it has.
        queue_depth: The largest `send_depth` and `recv_depth`.
        cq_size: The most entries of a CQ.
        sges: The most parts of one request.
        read_sges: The most parts of one read request.
        reads_out: The most reads and atomics that a QP may have in flight.
        reads_in: The most that it serves at once.
    """

    transport: Literal["infiniband", "roce", "iwarp"]
    immediates: bool = field(init=False)
    send_immediates: bool
    write_immediates: bool
    atomics: bool
    rnr_retries: bool = field(init=False)
    connects_by_hand: bool = field(init=False)
    reads_need_remote_write: bool = field(init=False)
    datagrams: bool
    shared_receive_queues: bool
    dmabuf: bool
    ports: int
    queue_depth: int
    cq_size: int
    sges: int
    read_sges: int
    reads_out: int
    reads_in: int

    def __post_init__(self) -> None:
        is_iwarp = self.transport == "iwarp"
        object.__setattr__(self, "immediates", self.send_immediates and self.write_immediates)
        object.__setattr__(self, "rnr_retries", not is_iwarp)
        object.__setattr__(self, "connects_by_hand", not is_iwarp)
        object.__setattr__(self, "reads_need_remote_write", is_iwarp)


class SrqTraits(NamedTuple):
    """How a NIC's shared receive queues behave.

    Attributes:
        max_depth: The most receives that one holds.
        reports_last_wqe: A QP in the error state raises `QP_LAST_WQE_REACHED` once the receives
            that it took have completed. Otherwise they have when `to_error` returns.
        drops_partial_receives: A QP that ends in the middle of a message never completes that
            receive. Such a NIC takes an SRQ's receives strictly in the order of posting.
    """

    max_depth: int
    reports_last_wqe: bool = True
    drops_partial_receives: bool = False


class Capacity(NamedTuple):
    send_depth: int
    recv_depth: int
    send_sges: int
    recv_sges: int
    inline: int


# The seconds that InfiniBand's receiver-not-ready codes 1 to 31 stand for.
RNR_DELAYS = [n / 100_000 for n in (1, *(base << shift for shift in range(15) for base in (2, 3)))]


@dataclass(frozen=True, kw_only=True, slots=True)
class PathParams:
    """How a connected QP behaves. `ack_timeout` and `rnr_delay` are InfiniBand's codes."""

    mtu: int
    ack_timeout: int
    retries: int
    rnr_delay: int
    rnr_retries: int
    reads_out: int
    reads_in: int
    traffic_class: int
    service_level: int


@dataclass(frozen=True, kw_only=True, slots=True)
class Route:
    """Where a manually connected QP sends. `gid_index` is None on a plain InfiniBand subnet."""

    port: int
    gid_index: int | None
    psn: int
    remote_qp_num: int
    remote_psn: int
    remote_lid: int
    remote_gid: bytes


@dataclass(frozen=True, kw_only=True, slots=True)
class DatagramRoute:
    """Where an address handle leads. `gid_index` is None for no global route header."""

    port: int
    gid_index: int | None
    remote_lid: int
    remote_gid: bytes
    traffic_class: int
    service_level: int


# The QP number of every multicast group, and the Q_Key that rdma_cm gives each.
MULTICAST_QP_NUM = 0xFFFFFF
MULTICAST_QKEY = 0x01234567


class AsyncEvent(enum.IntEnum):
    """The asynchronous events that aiordma acts on."""

    CQ_ERR = 0
    QP_FATAL = 1
    QP_REQ_ERR = 2
    QP_ACCESS_ERR = 3
    DEVICE_FATAL = 8
    SRQ_ERR = 14
    QP_LAST_WQE_REACHED = 16


class CmEventType(enum.IntEnum):
    ADDR_RESOLVED = 0
    ADDR_ERROR = 1
    ROUTE_RESOLVED = 2
    ROUTE_ERROR = 3
    CONNECT_REQUEST = 4
    CONNECT_RESPONSE = 5
    CONNECT_ERROR = 6
    UNREACHABLE = 7
    REJECTED = 8
    ESTABLISHED = 9
    DISCONNECTED = 10
    DEVICE_REMOVAL = 11
    MULTICAST_JOIN = 12
    MULTICAST_ERROR = 13
    ADDR_CHANGE = 14
    TIMEWAIT_EXIT = 15


# The status of a REJECTED event: InfiniBand's reason codes. iWARP gives -ECONNRESET and
# -ECONNREFUSED in their place.
REJECTED_NO_LISTENER = 8
REJECTED_BY_PEER = 28

# InfiniBand's limits on private data, in bytes. iWARP allows more, and does not pad.
MAX_REQUEST_DATA = 56
MAX_ACCEPT_DATA = 196
MAX_REJECT_DATA = 148


class Endpoint(NamedTuple):
    """An IP address and a port."""

    host: str
    port: int


class CmEvent(NamedTuple):
    """A copy of an event, acknowledged already. The read depths are from our side."""

    type: int
    id: "CmId"
    listener: "CmId | None" = None
    status: int = 0
    private_data: bytes = b""
    reads_out: int = 0
    reads_in: int = 0


class Mr(Protocol):
    lkey: int
    rkey: int

    def destroy(self) -> None: ...


class Ah(Protocol):
    """An address handle. It must outlive the sends that name it."""

    handle: int

    def destroy(self) -> None: ...


class Membership(Protocol):
    """A datagram QP's place in a multicast group. It may be destroyed before the QP, or after."""

    gid: bytes
    lid: int
    qkey: int

    def destroy(self) -> None: ...


class Pd(Protocol):
    def register(self, addr: int, nbytes: int, access: int) -> Mr: ...

    def register_dmabuf(self, fd: int, offset: int, addr: int, nbytes: int, access: int) -> Mr:
        """Register a dma-buf from `offset` on, to be addressed as `addr`. The fd may then close."""

    def create_qp(
        self,
        send_cq: Any,
        recv_cq: Any,
        capacity: Capacity,
        port: int,
        pkey_index: int = 0,
        dma_only: bool = False,
        srq: Any = None,
    ) -> DriverQp:
        """A reliable-connected QP in the INIT state.

        With `dma_only`, the CPU never copies into a receive's buffer, which may be a GPU's.
        With `srq`, it has no receive queue of its own.
        """

    def create_datagram_qp(
        self, cq: Any, capacity: Capacity, port: int, pkey_index: int, qkey: int
    ) -> DriverQp:
        """An unreliable datagram QP, ready to send."""

    def create_ah(self, route: DatagramRoute) -> Ah:
        """On RoCE it may wait for the neighbour's answer, for a second."""

    def create_srq(self, depth: int) -> DriverSrq:
        """A shared receive queue, whose receives have one entry each."""

    def destroy(self) -> None: ...


class CompChannel(Protocol):
    fd: int

    def get_event(self) -> DriverCq | None:
        """Fetch one event, which the caller must acknowledge; None if there is none."""

    def destroy(self) -> None: ...


class Context(Protocol):
    name: str
    capabilities: Capabilities
    srq_traits: SrqTraits
    async_fd: int  # -1 when the events are someone else's to read

    def query_port(self, port: int) -> PortInfo: ...

    def query_gids(self, port: int) -> list[Gid]:
        """Without those of other network namespaces."""

    def query_addresses(self, port: int) -> list[IPAddress]:
        """The IP addresses by which rdma_cm reaches the port, best first."""

    def needs_grh(self, port: int) -> bool:
        """Whether every path from the port needs a global route header."""

    def manual_lid(self, port: int) -> int:
        """The LID for a `QPAddress`. The soft device starts to listen only when asked for it."""

    def locked_memory_limit(self) -> int | None:
        """None if there is none, or this process may exceed it."""

    def get_async_event(self) -> tuple[int, int] | None:
        """Fetch and acknowledge one event: its type, and the `handle` of its CQ, QP or SRQ."""

    def alloc_pd(self) -> Pd: ...

    def create_channel(self) -> CompChannel: ...

    def create_cq(self, size: int, channel: Any) -> DriverCq: ...

    def destroy(self) -> None: ...


class CmId(Protocol):
    @property
    def nic(self) -> str | None: ...

    @property
    def port(self) -> int: ...

    @property
    def local(self) -> Endpoint: ...

    @property
    def peer(self) -> Endpoint: ...

    def listen(self, address: Endpoint, backlog: int, ipv6_only: bool) -> None: ...

    def resolve_address(self, source: str | None, peer: Endpoint, seconds: float) -> None: ...

    def resolve_route(self, traffic_class: int, seconds: float) -> None: ...

    def connect(self, qp: Any, transport: PathParams, private_data: bytes) -> None: ...

    def path_mtu(self) -> int | None:
        """The MTU that the client proposed, known from the request or the response on.

        None on iWARP, which leaves the matter to TCP.
        """

    def attach(self, qp: Any, transport: PathParams) -> None:
        """Make the QP ready to send along this connection's path."""

    def establish(self) -> None: ...

    def accept(self, qp: Any, transport: PathParams, private_data: bytes) -> None: ...

    def reject(self, private_data: bytes) -> None: ...

    def disconnect(self) -> None:
        """On iWARP: begin an orderly close, which ends with DISCONNECTED."""

    def destroy(self) -> None:
        """Also disconnects. On iWARP it waits for the answer to a connect that is under way."""


class CmChannel(Protocol):
    fd: int

    def create_id(self) -> CmId: ...

    def get_event(self) -> CmEvent | None: ...

    def destroy(self) -> None: ...


class Driver(Protocol):
    routes_loopback: bool  # whether 127.0.0.1 reaches a local listener
    blocks: bool

    def nic_names(self) -> list[str]: ...

    def open(self, name: str, loop: Loop | None) -> Context:
        """Without a loop, the context serves for queries only."""

    def create_cm_channel(self, loop: Loop) -> CmChannel: ...

    def watch_removals(self, loop: Loop, on_removal: Callable[[str], object]) -> Cancellable | None:
        """Report, by NIC name, the removals for which no event comes."""
