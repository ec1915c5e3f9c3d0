"""Queue pairs: their making, connecting by hand, and closing. The operations are the engine's."""

import functools
import mmap
import secrets
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from .._drivers.hot_path import DriverQp
from .._drivers.interface import Capacity, Endpoint, Route
from .._engine import QueuePair
from .._errors import ClosedError, ConnectError, RdmaError
from .address import QPAddress, choose_gid, is_ipv4
from .cq import CQ
from .diagnosis import explained, tearing_down
from .options import Settings
from .pins import pin, pin_now
from .region import Region, whole_pages
from .resource import Resource

if TYPE_CHECKING:
    from .device import Device


@dataclass(frozen=True, kw_only=True, slots=True)
class QPStats:
    """A QP's counters since it was made. An operation counts once it is posted.

    Attributes:
        doorbells: Calls to `ibv_post_send`; each may carry many operations.
        slot_waits: Operations that had to wait for room in the send queue.
        pinned_bytes: The receive ring and the staging area for copied sends.
    """

    sends: int
    writes: int
    reads: int
    atomics: int
    receives: int
    bytes_sent: int
    bytes_written: int
    bytes_read: int
    bytes_received: int
    doorbells: int
    slot_waits: int
    pinned_bytes: int


def _staging_size(send_depth: int) -> int:
    """A quarter of it is the largest buffer that is copied rather than pinned."""
    return min(max(send_depth * 512, 16 << 10), 64 << 10)


class QP(QueuePair, Resource):
    """A reliable connection, from `connect`, `Listener.accept` or `Device.create_qp`.

    When one of its calls returns or raises, cancellation included, the NIC no longer touches the
    caller's mutable memory. `aclose` lets posted sends finish, for `cancel_grace` at most.

    Attributes:
        device: Where to register memory for this QP.
        cq: The CQ of its sends, and unless it was adopted with two, of its receives.
        recv_cq: The CQ of its receives.
        qp_num: Its number.
        peer: The peer's `(host, port)`; None if connected by hand.
        local: Our `(host, port)`; None if connected by hand.
        private_data: What the peer said in connecting or accepting, zero-padded.
        mtu: The path MTU in bytes, once connected.
    """

    def __init__(
        self,
        device: "Device",
        port: DriverQp,
        settings: Settings,
        *,
        send_cq: CQ,
        recv_cq: CQ,
        port_number: int,
    ) -> None:
        """Takes the driver's QP over only if it does not raise."""
        with explained(f"querying {device.name}"):
            max_message = device._context.query_port(port_number).max_message
        staging = _staging_size(settings.send_depth)
        ring = settings.recv_depth * (settings.recv_size or 0)
        pages = -(-(staging + ring) // mmap.PAGESIZE)
        self._pinned_bytes = pages * mmap.PAGESIZE
        pool = pin_now(device, whole_pages(self._pinned_bytes), True)
        Resource.__init__(self, device._runtime)
        self.device = device
        self.cq = send_cq
        self.recv_cq = recv_cq
        self.qp_num = port.qp_num
        self.peer: Endpoint | None = None
        self.local: Endpoint | None = None
        self.private_data = b""
        self.mtu: int | None = None
        self._port = port
        self._port_number = port_number
        self._settings = settings
        self._disconnect: Callable[[], object] | None = None
        self._parts: list[Resource] = [pool]  # closed with it, in this order
        device._qps[self] = None
        device._adapter.qps[port.handle] = self
        for cq in {send_cq, recv_cq}:
            cq._reserve(
                self, (cq is send_cq) * settings.send_depth + (cq is recv_cq) * settings.recv_depth
            )
        QueuePair.__init__(
            self,
            port,
            device._domain,
            send_cq=send_cq,
            recv_cq=recv_cq,
            capacity=port.capacity._replace(
                send_depth=settings.send_depth, recv_depth=settings.recv_depth
            ),
            max_message=max_message,
            has_atomics=device._context.capabilities.atomics,
            staging=pool[:staging],
            ring=None if settings.recv_size is None else pool[staging : staging + ring],
            busy_poll=settings.busy_poll,
            cancel_grace=settings.cancel_grace,
        )

    @classmethod
    def _create(cls, device: "Device", settings: Settings, port_number: int) -> "QP":
        device._check_open()
        limits = device._context.capabilities
        if max(settings.send_depth, settings.recv_depth) > limits.queue_depth:
            raise ValueError(f"{device.name} allows queue depths up to {limits.queue_depth}")
        entries = settings.send_depth + settings.recv_depth
        with ExitStack() as undo:
            cq = settings.cq
            if cq is None:
                cq = device._create_cq(entries)
                cq._origin = None
                undo.callback(cq.abort)
            cq._check_room(device, entries)
            port = _create_port(device, cq, settings, port_number)
            undo.callback(port.destroy)
            qp = cls(device, port, settings, send_cq=cq, recv_cq=cq, port_number=port_number)
            undo.pop_all()
        if settings.cq is None:
            qp._parts.append(cq)
        return qp

    @functools.cached_property
    def address(self) -> QPAddress:
        """What the peer passes to its own `connect`."""
        self._check_open()
        device, number = self.device, self._port_number
        device._check_open()
        with explained(f"querying {device.name}"):
            gids = device._context.query_gids(number)
            return QPAddress(
                qp_num=self.qp_num,
                psn=secrets.randbits(24),
                lid=device._context.manual_lid(number),
                gid=choose_gid(gids, device.gid_index, f"{device.name} port {number}").raw,
                mtu=device._context.query_port(number).mtu,
            )

    async def connect(self, address: QPAddress) -> None:
        """Connect by hand to the QP at `address`, which must do the same with ours.

        Nothing is sent, so a wrong address shows only when the first operation fails.

        Raises:
            ConnectError: The NIC has no route to that address.
        """
        if not isinstance(address, QPAddress):
            raise TypeError(f"expected a QPAddress, not {type(address).__name__}")
        await self._runtime.checkpoint()
        self._check_open()
        if self._cause is not None:
            raise self._cause
        if self._connected:
            raise RdmaError("the QP is connected already. Make a new one for another peer.")
        context = self.device._context
        mtu = min(self.address.mtu, address.mtu)
        with explained("connecting the QP", kind=ConnectError):
            self._port.connect(
                self._route(address), self._settings.transport(context.capabilities, mtu)
            )
        self.mtu = mtu
        self._connected = True

    def _route(self, theirs: QPAddress) -> Route:
        ours, context, number = self.address, self.device._context, self._port_number
        gid_index = self.device.gid_index
        if context.query_port(number).ethernet or ours.gid[:8] != theirs.gid[:8]:
            if is_ipv4(ours.gid) != is_ipv4(theirs.gid):
                raise ConnectError(
                    "one QP has an IPv4 GID and the other has not. "
                    "Choose GIDs of one kind with open_device(gid_index=)."
                )
            # The table may have been reordered since the peer was told our GID.
            same = [gid for gid in context.query_gids(number) if gid.raw == ours.gid]
            gid_index = choose_gid(same, gid_index, self.device.name).index
        return Route(
            port=number,
            gid_index=gid_index,
            psn=ours.psn,
            remote_qp_num=theirs.qp_num,
            remote_psn=theirs.psn,
            remote_lid=theirs.lid,
            remote_gid=theirs.gid,
        )

    def stats(self) -> QPStats:
        """The counters, which are always on. Those of events and arms are in `qp.cq.stats()`."""
        return QPStats(**self._counters(), pinned_bytes=self._pinned_bytes)

    def __repr__(self) -> str:
        peer = f" to {self.peer.host} port {self.peer.port}" if self.peer else ""
        return f"<QP {self.qp_num} on {self.device.name}{peer}>"

    async def _wind_down(self) -> None:
        self._start_closing()
        await self._progress.until(self._has_sent_all, seconds=self._settings.cancel_grace)

    def _release(self) -> None:
        self._start_closing()
        self._destroy(ClosedError("the QP was closed with this work under way"))
        self._drop_buffers()
        del self.device._qps[self]
        self.cq._unreserve(self)
        self.recv_cq._unreserve(self)
        for part in self._parts:
            part.abort()
        self._parts.clear()

    # The engine calls these.

    def _destroy_port(self, port: DriverQp) -> None:
        del self.device._adapter.qps[port.handle]
        with tearing_down("a QP"):
            port.destroy()
        disconnect, self._disconnect = self._disconnect, None
        if disconnect is not None:
            disconnect()

    def _find_cause(self) -> None:
        self.device._adapter.read_events()

    def _pin_now(self, buffer: object, writable: bool) -> Region:
        return pin_now(self.device, buffer, writable)

    async def _pin(self, buffer: object, writable: bool) -> Region:
        return await pin(self.device, buffer, writable)


def _create_port(device: "Device", cq: CQ, settings: Settings, port_number: int) -> DriverQp:
    """No query tells how much inline data a NIC takes, so ask for less until it agrees."""
    sges = min(device._context.capabilities.sges, 4)
    recv_sges = sges if settings.recv_size is None else 1

    def create(sges: int, inline: int) -> DriverQp:
        capacity = Capacity(
            settings.send_depth, settings.recv_depth, sges, min(sges, recv_sges), inline
        )
        return device._pd.create_qp(cq._port, cq._port, capacity, port_number)

    for inline in (128, 64, 32):
        with suppress(OSError):
            return create(sges, inline)
    with explained("creating a QP", device._context):
        return create(1, 0)
