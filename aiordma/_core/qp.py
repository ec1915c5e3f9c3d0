"""Queue pairs: connecting by hand, and closing. The operations are the engine's."""

import functools
import mmap
import secrets
from dataclasses import dataclass
from typing import TYPE_CHECKING

from .._drivers import Endpoint, Route
from .._engine import Link, QueuePair
from .._errors import ClosedError, ConnectError, RdmaError, UnsupportedError
from .._runtime import Lane, Resource, ownership_of
from .address import QPAddress, choose_gid, is_ipv4
from .cq import CQ, state_of
from .diagnosis import explained
from .domain import Domain
from .options import QPSettings
from .pins import whole_pages
from .qp_control import QpControl

if TYPE_CHECKING:
    from .device import Device


@dataclass(frozen=True, kw_only=True, slots=True)
class QPStats:
    """A QP's counters since it was made. An operation counts once it is posted.

    Attributes:
        doorbells: Calls to `ibv_post_send`; each may carry many operations.
        slot_waits: Operations that had to wait for room in the send queue.
        pinned_bytes: The staging area for copied sends, and the receive ring unless it is an SRQ's.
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


class Pool:
    """A QP's own memory: the staging area for copied sends, then the receive ring."""

    def __init__(
        self, domain: Domain, settings: QPSettings, staging_size: int | None = None
    ) -> None:
        # A quarter of it is the largest buffer that is copied rather than pinned.
        self.staging_size = staging_size or min(max(settings.send_depth * 512, 16 << 10), 64 << 10)
        nbytes = self.staging_size + settings.own_receives * (settings.recv_size or 0)
        self.view = memoryview(whole_pages(-(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE))
        self.pin = domain.pins.for_pool(self.view)


class QP(QueuePair, Resource):
    """A reliable connection, from `connect`, `Listener.accept` or `Device.create_qp`.

    When one of its calls returns or raises, cancellation included, the NIC no longer touches the
    caller's mutable memory. `aclose` lets posted sends finish, for `cancel_grace` at most.

    Attributes:
        device: Where to register memory for this QP.
        cq: The CQ of its sends, and unless it was adopted with two, of its receives.
        recv_cq: The CQ of its receives.
        srq: The SRQ that it takes receives from; None if it has its own.
        qp_num: Its number.
        peer: The peer's `(host, port)`; None if connected by hand.
        local: Our `(host, port)`; None if connected by hand.
        private_data: What the peer said in connecting or accepting, zero-padded.
        mtu: The path MTU in bytes, once connected.
    """

    def __init__(
        self,
        device: "Device",
        control: QpControl,
        settings: QPSettings,
        pool: Pool,
        *,
        send_cq: CQ,
        recv_cq: CQ,
    ) -> None:
        domain, driver_qp = control.domain, control.handle.target
        Resource.__init__(self, domain.runtime)
        self.device = device
        self.cq = send_cq
        self.recv_cq = recv_cq
        self.srq = settings.srq
        self.qp_num = driver_qp.qp_num
        self.peer: Endpoint | None = None
        self.local: Endpoint | None = None
        self.private_data = b""
        self.mtu: int | None = None
        self._control = control
        self._link = control.link
        self._link.ownership, self._link.pinned_bytes = self._ownership, len(pool.view)
        self._settings = settings
        self._port_number = control.port.number
        self._is_connecting = False
        for needed in device, send_cq, recv_cq, self.srq:
            if needed is not None:
                self._ownership.depend_on(ownership_of(needed))
        QueuePair.__init__(
            self,
            control.link,
            control,
            driver_qp,
            domain,
            send_cq=state_of(send_cq),
            recv_cq=state_of(recv_cq),
            capacity=driver_qp.capacity._replace(
                send_depth=settings.send_depth, recv_depth=settings.recv_depth
            ),
            capabilities=domain.capabilities,
            max_message=control.port.max_message,
            pool=pool.view,
            lkey=pool.pin.lkeys[0],
            staging_size=pool.staging_size,
            recv_size=settings.recv_size,
            srq_member=None if control.departure is None else control.departure.member,
            busy_poll=settings.busy_poll,
            cancel_grace=settings.cancel_grace,
        )

    @functools.cached_property
    def address(self) -> QPAddress:
        """What the peer passes to its own `connect`. On iWARP it raises `UnsupportedError`."""
        self._check_by_hand()
        device, number = self.device, self._port_number
        context = self._control.domain.context
        with explained(f"querying {device.name}"):
            gids = context.query_gids(number)
            return QPAddress(
                qp_num=self.qp_num,
                psn=secrets.randbits(24),
                lid=context.manual_lid(number),
                gid=choose_gid(gids, device.gid_index, f"{device.name} port {number}").raw,
                mtu=context.query_port(number).mtu,
            )

    async def connect(self, address: QPAddress) -> None:
        """Connect by hand to the QP at `address`, which must do the same with ours.

        Nothing is sent, so a wrong address shows only when the first operation fails. Cancelling
        waits for the kernel, for up to a second on RoCE, and may leave the QP connected.

        Raises:
            ConnectError: The NIC has no route to that address.
            UnsupportedError: The device is iWARP, which connects only through rdma_cm.
            RdmaError: The QP is connected already, has failed or is closed.
        """
        if not isinstance(address, QPAddress):
            raise TypeError(f"expected a QPAddress, not {type(address).__name__}")
        await self._runtime.checkpoint()
        self._check_by_hand()
        if (error := self._link.error) is not None:
            raise error
        if self._link.is_connected or self._is_connecting:
            raise RdmaError("the QP is connected already. Make a new one for another peer.")
        domain = self._control.domain
        params = self._settings.path_params(domain.capabilities, min(self.address.mtu, address.mtu))

        def move_to_ready() -> None:
            self._control.handle.target.connect(route, params)
            self.mtu, self._link.is_connected = params.mtu, True

        self._is_connecting = True
        try:
            with explained("connecting the QP", kind=ConnectError):
                route = self._route(address)
                lane = Lane.INLINE if domain.adapter.lane is Lane.INLINE else Lane.WAITING
                await self._runtime.workers.run(lane, move_to_ready)
        finally:
            self._is_connecting = False

    def _check_by_hand(self) -> None:
        self._check_open()
        self._control.domain.check_usable()
        if not self.device.capabilities.connects_by_hand:
            raise UnsupportedError(
                f"{self.device.name} is an iWARP device, whose QPs cannot be connected by hand. "
                "Use aiordma.connect and aiordma.listen."
            )

    def _route(self, theirs: QPAddress) -> Route:
        ours, context, number = self.address, self._control.domain.context, self._port_number
        gid_index = self.device.gid_index
        if context.needs_grh(number) or ours.gid[:8] != theirs.gid[:8]:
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
        return QPStats(**self._link.counters(), pinned_bytes=self._link.pinned_bytes)

    def __repr__(self) -> str:
        peer = f" to {self.peer.host} port {self.peer.port}" if self.peer else ""
        return f"<QP {self.qp_num} on {self.device.name}{peer}>"

    async def _flush(self, after_error: bool) -> None:
        await self._link.aclose(self._settings.cancel_grace)
        await super()._flush(after_error)

    def _fail(self, error: RdmaError) -> None:
        self._link.destroy(error)

    def _destroy(self) -> None:
        self._link.start_closing()
        self._link.destroy(ClosedError("the QP was closed with this work under way"))
        self._link.drop_pool()
        state_of(self.cq).release(self._link)
        state_of(self.recv_cq).release(self._link)


def control_of(qp: QP) -> QpControl:
    return qp._control  # noqa: SLF001 (a plain name would be public)


def link_of(qp: QP) -> Link:
    return control_of(qp).link
