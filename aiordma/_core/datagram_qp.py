"""Datagram QPs: creating and closing them. Sending and receiving are the engine's."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self, TypedDict

from .._arguments import whole_number
from .._drivers import MULTICAST_QKEY, Capacity, DriverCq, DriverQp, Gid, IPAddress
from .._engine import Datagram, DatagramAddress, DatagramQueues, DatagramSender, QueuePair
from .._errors import ClosedError, RdmaError, UnsupportedError
from .._runtime import Resource, factory, ownership_of
from .address import MTUS, choose_gid
from .address_handles import AddressHandles
from .cq import CQ, state_of
from .diagnosis import explained
from .domain import Domain
from .multicast import Memberships, MulticastGroup
from .options import QPSettings
from .qp_control import QpControl
from .qp_setup import QpParts, create_parts, with_most_inline

if TYPE_CHECKING:
    from .device import Device

_GRH_BYTES = 40
# A datagram that is too large for its receive fails the QP, so each takes the largest of any port.
_RECV_SIZE = _GRH_BYTES + max(MTUS)


class DatagramOptions(TypedDict, total=False):
    """The keywords of `Device.create_datagram_qp`.

    Attributes:
        send_depth: Sends in flight (128). Beyond that, callers wait in order.
        recv_depth: Datagrams that may be unread (256). More are dropped. Each pins 4 KiB.
        address_handles: How many hosts' address handles are kept (1024).
        qkey: Only datagrams sent with this 31-bit number are received (0x01234567).
        cq: A CQ to share, on the same device. By default the QP has its own.
        busy_poll: As in `QPOptions` (0.001 seconds).
        cancel_grace: Seconds that a close waits for unsent datagrams (1).
        traffic_class: The IP traffic class on RoCE: DSCP times 4 (0).
        service_level: The InfiniBand service level, 0 to 15 (0).
    """

    send_depth: int
    recv_depth: int
    address_handles: int
    qkey: int
    cq: CQ | None
    busy_poll: float
    cancel_grace: float
    traffic_class: int
    service_level: int


@dataclass(frozen=True, kw_only=True, slots=True)
class DatagramStats:
    """A datagram QP's counters since it was made. No NIC counts a QP's losses on the way.

    Attributes:
        sends: Datagrams posted.
        dropped: Those that were never posted, for want of an address handle.
        address_handles: The handles that are cached now.
        address_handles_created: If this keeps rising, raise `address_handles`.
        pinned_bytes: The staging area for sends, and the receive ring.
    """

    sends: int
    receives: int
    bytes_sent: int
    bytes_received: int
    dropped: int
    address_handles: int
    address_handles_created: int
    pinned_bytes: int


@dataclass(frozen=True, slots=True)
class DatagramSettings:
    """`DatagramOptions`, checked and with their defaults."""

    qkey: int
    address_handles: int
    queues: QPSettings

    @classmethod
    def of(cls, options: DatagramOptions) -> "DatagramSettings":
        known = DatagramOptions.__annotations__
        for name in options:
            if name not in known:
                raise TypeError(f"unknown option {name!r}; a datagram QP's are {', '.join(known)}")
        rest = {"recv_depth": 256, "recv_size": _RECV_SIZE, **options}
        return cls(
            whole_number("qkey", rest.pop("qkey", MULTICAST_QKEY), 0, (1 << 31) - 1),
            whole_number("address_handles", rest.pop("address_handles", 1024), 1, 1 << 24),
            QPSettings.of(rest),
        )


class _DatagramControl(QpControl):
    address_handles: AddressHandles | None = None

    def move_to_error(self) -> None:
        if self.address_handles is not None:
            self.address_handles.stop()
        super().move_to_error()

    def destroy(self, memory: object) -> None:
        if self.address_handles is not None:
            self.address_handles.destroy_after(self.handle)
        super().destroy(memory)


class DatagramQP(DatagramQueues, Resource):
    """An unreliable datagram QP, from `Device.create_datagram_qp`. It talks to any number of peers.

    A datagram may be lost, repeated or overtaken, and never arrives damaged or in part. Iterating
    gives datagrams until it is closed. `aclose` lets unsent ones go, for `cancel_grace` at most.

    Attributes:
        address: Where peers send to reach it.
        max_size: The largest datagram that it sends, in bytes: its port's MTU.
        device: The device that it was made on.
        cq: Its CQ.
    """

    def __init__(
        self, device: "Device", domain: Domain, parts: QpParts, settings: DatagramSettings, gid: Gid
    ) -> None:
        link, handle, pool, port, cq = parts
        queues, driver_qp = settings.queues, handle.target
        Resource.__init__(self, domain.runtime)
        self.address = DatagramAddress(
            qp_num=driver_qp.qp_num,
            gid=gid.raw,
            lid=0 if port.ethernet else port.lid,
            qkey=settings.qkey,
        )
        self.max_size = port.mtu
        self.device = device
        self.cq = cq
        self._control = control = _DatagramControl(domain, link, handle, pool.pin, port)
        self._link = link
        link.ownership, link.pinned_bytes = self._ownership, len(pool.view)
        for needed in device, cq:
            self._ownership.depend_on(ownership_of(needed))
        if queues.cq is None:
            self._ownership.own(ownership_of(cq))
        QueuePair(  # the link keeps it
            link,
            control,
            driver_qp,
            domain,
            send_cq=state_of(cq),
            recv_cq=state_of(cq),
            capacity=driver_qp.capacity._replace(
                send_depth=queues.send_depth, recv_depth=queues.recv_depth
            ),
            capabilities=domain.capabilities,
            max_message=port.mtu,
            pool=pool.view,
            lkey=pool.pin.lkeys[0],
            staging_size=pool.staging_size,
            recv_size=_RECV_SIZE,
            srq_member=None,
            busy_poll=queues.busy_poll,
            cancel_grace=queues.cancel_grace,
        )
        link.is_connected = True
        self._sender = DatagramSender(link)
        self._handles = control.address_handles = AddressHandles(
            domain, self._sender, port, gid, queues, settings.address_handles
        )
        self._memberships = Memberships(control, self.address)
        DatagramQueues.__init__(self, self._sender, self.address, port.ethernet)

    async def resolve(self, address: DatagramAddress) -> None:
        """Wait until the NIC has a route to `address`, which `send` otherwise finds by itself.

        Nothing is sent, so it does not show that a QP is there. Cancelling ends only the wait.

        Raises:
            ConnectError: There is no route, or on RoCE the host does not answer.
            ConnectionLostError, CompletionError, ClosedError: The QP has ended.
        """
        if not isinstance(address, DatagramAddress):
            raise TypeError(f"expected a DatagramAddress, not {type(address).__name__}")
        await self._begin()
        await self._handles.resolve(address)
        self._check_open()

    @factory
    async def join(self, group: str | IPAddress) -> MulticastGroup:
        """Join a multicast group, such as `239.1.2.3`. `recv` then also gives what is sent to it.

        Cancelling undoes it.

        Raises:
            ValueError: That is no multicast address, or the QP has its own `qkey`.
            RdmaError: It is a member already, the fabric refuses, or the QP has ended.
        """
        await self._begin()
        return await self._memberships.join(group)

    def stats(self) -> DatagramStats:
        """The counters, which are always on."""
        counters = self._link.counters()
        return DatagramStats(
            sends=counters["sends"],
            receives=counters["receives"],
            bytes_sent=counters["bytes_sent"],
            bytes_received=counters["bytes_received"] - _GRH_BYTES * counters["receives"],
            dropped=self._sender.dropped,
            address_handles=len(self._sender.handles),
            address_handles_created=self._handles.created,
            pinned_bytes=self._link.pinned_bytes,
        )

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Datagram:
        try:
            return await self.recv()
        except ClosedError:
            raise StopAsyncIteration from None

    def __repr__(self) -> str:
        return f"<DatagramQP {self.address.qp_num} on {self.device.name}>"

    async def _begin(self) -> None:
        self._check_open()
        await self._runtime.checkpoint()
        self._check_open()

    def _check_open(self) -> None:
        super()._check_open()
        if (error := self._link.error) is not None:
            raise error

    async def _flush(self, after_error: bool) -> None:
        await self._link.aclose(self._link.cancel_grace)
        await super()._flush(after_error)

    def _fail(self, error: RdmaError) -> None:
        self._link.destroy(error)

    def _destroy(self) -> None:
        self._link.start_closing()
        self._link.destroy(ClosedError("the QP was closed with this work under way"))
        self._link.drop_pool()
        state_of(self.cq).release(self._link)


def inside_of(qp: DatagramQP) -> tuple[DatagramSender, AddressHandles, float]:
    """For a transport on top: its sender, its address handles and its `cancel_grace`."""
    return qp._sender, qp._handles, qp._link.cancel_grace  # noqa: SLF001 (they are not public)


async def create_datagram_qp(
    device: "Device", domain: Domain, settings: DatagramSettings
) -> DatagramQP:
    if not domain.capabilities.datagrams:
        raise UnsupportedError(
            f"{device.name} has no datagram QPs; no iWARP device has. Use aiordma.connect or "
            "aiordma.messages, or UDP; device.capabilities.datagrams tells."
        )
    queues, port, gids = settings.queues, device.port, list[Gid]()

    def create_driver_qp(cq: DriverCq) -> DriverQp:
        with explained(f"querying {device.name}"):
            table = domain.context.query_gids(port)
        gids.append(choose_gid(table, device.gid_index, f"{device.name} port {port}"))

        def create(inline: int) -> DriverQp:
            capacity = Capacity(queues.send_depth, queues.recv_depth, 1, 1, inline)
            pd = domain.pd.target
            return pd.create_datagram_qp(cq, capacity, port, domain.pkey_index, settings.qkey)

        return with_most_inline(create)

    parts = await create_parts(device, domain, queues, port, create_driver_qp)
    return DatagramQP(device, domain, parts, settings, gids[-1])
