"""Devices: a NIC and a protection domain, on which everything else is made."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any, Unpack

from .._drivers import select_driver
from .._drivers.interface import Access, Driver, Pd
from .._errors import ClosedError, RdmaError
from .adapter import Adapter
from .address import choose_gid
from .cq import CQ
from .diagnosis import explained, tearing_down
from .inventory import nics_to_try
from .options import QPOptions, Settings, byte_count, whole_number
from .qp import QP
from .region import Region, checked_access, whole_pages
from .resource import Resource, factory
from .runtime import Runtime, current_runtime

if TYPE_CHECKING:
    from .listen import Listener

LOCAL_ONLY = Access(0)


class Device(Resource):
    """A NIC and a protection domain, from `open_device`. Closing it closes what was made on it.

    Every peer of a QP on this device can reach all its remote-access regions.

    Attributes:
        name: The NIC's name, or `soft`.
        capabilities: What it can do.
        port: The port that `create_qp` uses.
        gid_index: The GID that `create_qp` uses; None to choose a routable one.
    """

    def __init__(self, adapter: Adapter, pd: Pd, port: int, gid_index: int | None = None) -> None:
        super().__init__(adapter.runtime)
        self.name = adapter.context.name
        self.capabilities = adapter.context.capabilities
        self.port = port
        self.gid_index = gid_index
        self._adapter = adapter
        self._context = adapter.context
        self._pd = pd
        self._domain: object = object()  # a region serves the QPs that have this same object
        self._cause: RdmaError | None = None
        self._listeners: dict[Listener, None] = {}
        self._qps: dict[QP, None] = {}
        self._cqs: dict[CQ, None] = {}
        self._regions: dict[Region, None] = {}
        adapter.users.add(self)

    @classmethod
    def _open(cls, runtime: Runtime, driver: Driver, name: str, port: int) -> "Device":
        adapter = Adapter.open(runtime, driver, name)
        try:
            with explained(f"allocating a protection domain on {name}", adapter.context):
                return cls(adapter, adapter.context.alloc_pd(), port)
        finally:
            adapter.leave(None)

    @factory
    async def register(self, buffer: Any, *, access: Access = LOCAL_ONLY) -> Region:
        """Pin a C-contiguous buffer where it is. A large one is pinned off the loop.

        Raises:
            ValueError: It is empty, not contiguous, or read-only with write access asked for.
            RdmaError: It cannot be pinned, most often for the locked-memory limit.
        """
        await self._begin()
        return await Region._over(self, buffer, access)._pin()

    @factory
    async def register_address(
        self,
        addr: int,
        nbytes: int | str,
        *,
        owner: object,
        access: Access = LOCAL_ONLY,
        readonly: bool = False,
    ) -> Region:
        """Pin memory that has no buffer, such as a GPU's or a tensor's.

        `owner` is whatever keeps that memory alive; it is held until the region closes. The CPU
        never touches the memory, so the region has no `view`. Say `readonly` if the memory is.
        """
        addr = whole_number("addr", addr, 1, (1 << 64) - 1)
        nbytes = byte_count("nbytes", nbytes, 1)
        access = checked_access(access, readonly=readonly)
        await self._begin()
        region = Region(self, addr=addr, nbytes=nbytes, access=access, source=None, keep=owner)
        return await region._pin()

    @factory
    async def alloc(self, nbytes: int | str, *, access: Access = LOCAL_ONLY) -> Region:
        """Allocate zeroed, page-aligned memory and register it. `region.view` is its bytes."""
        return await self.register(whole_pages(byte_count("nbytes", nbytes, 1)), access=access)

    @factory
    async def create_cq(self, *, size: int = 4096) -> CQ:
        """A CQ for several QPs to share. Each reserves `send_depth + recv_depth` of `size`."""
        await self._begin()
        return self._create_cq(size)

    @factory
    async def create_qp(self, **options: Unpack[QPOptions]) -> QP:
        """A QP to connect by hand: swap `qp.address` with the peer, then `qp.connect`."""
        settings = Settings.of(options)
        await self._begin()
        return QP._create(self, settings, self.port)

    def __repr__(self) -> str:
        return f"<Device {self.name} port {self.port}>"

    async def _begin(self) -> None:
        self._check_open()
        await self._runtime.checkpoint()
        self._check_open()

    def _check_open(self) -> None:
        super()._check_open()
        if self._cause is not None:
            raise type(self._cause)(*self._cause.args)

    def _create_cq(self, size: int) -> CQ:
        size = whole_number("a CQ's size", size, 1, self._context.capabilities.cq_size)
        with explained(f"creating a CQ of {size} entries", self._context):
            return CQ(self, self._context.create_cq(size, self._adapter.channel), size)

    async def _close_together(self, qps: Sequence[QP]) -> None:
        """Let QPs finish their sends side by side, so that the wait is one grace, not many."""
        grace = max((qp._settings.cancel_grace for qp in qps), default=0)
        for qp in qps:
            qp._start_closing()
        with suppress(TimeoutError):
            async with self._runtime.loop.timeout(grace):
                for qp in qps:
                    await qp._progress.until(qp._has_sent_all)

    async def _wind_down(self) -> None:
        await self._close_together(list(self._qps))

    def _release(self) -> None:
        # QPs go before the memory that they use.
        for made_here in (self._listeners, self._qps, self._cqs, self._regions):
            for resource in list(made_here):
                resource.abort()
        self._let_go(ClosedError("the Device is closed"))

    def _let_go(self, error: RdmaError) -> None:
        """Give everything back to the kernel. What is not closed yet raises `error` from now on."""
        if self._cause is not None:
            return
        self._cause = error
        for listener in list(self._listeners):
            listener._let_go(error)
        for qp in list(self._qps):
            qp._destroy(error)
        for cq in list(self._cqs):
            cq._let_go(error)
        for region in list(self._regions):
            region._let_go()
        with tearing_down("a protection domain"):
            self._pd.destroy()
        self._adapter.leave(self)


@factory
async def open_device(
    name: str | None = None, *, port: int | None = None, gid_index: int | None = None
) -> Device:
    """Open a NIC, with a protection domain of its own.

    Args:
        name: A NIC, `hardware` (any real one) or `soft`. By default `AIORDMA_DEVICE`; without
            that, a real NIC, or `soft`, with a warning, if the host has no RDMA device at all.
        port: By default the first that is active.
        gid_index: For connecting by hand. By default a routable RoCE v2 GID is chosen.

    Raises:
        RdmaError: There is no such device, or its port is down.
    """
    if port is not None:
        port = whole_number("port", port, 1, 255)
    driver, nic = select_driver(name)
    runtime = current_runtime()
    await runtime.checkpoint()
    nics = nics_to_try(driver, nic)
    for candidate in nics:
        with ExitStack() as undo, explained(f"querying {candidate}"):
            device = Device._open(runtime, driver, candidate, 0)
            undo.callback(device.abort)
            context = device._context
            if nic and port and port > context.capabilities.ports:
                raise ValueError(f"{nic} has no port {port}; it has {context.capabilities.ports}")
            for number in range(1, context.capabilities.ports + 1):
                if port in (None, number) and context.query_port(number).active:
                    if gid_index is not None:
                        choose_gid(context.query_gids(number), gid_index, candidate)
                    device.port, device.gid_index = number, gid_index
                    undo.pop_all()
                    return device
    raise RdmaError(
        f"{'no port' if port is None else f'no port {port}'} of {' or '.join(nics)} is active. "
        "Check the cable and the interface, and on InfiniBand the subnet manager."
    )
