"""Devices: a NIC and a protection domain, on which everything else is made."""

from contextlib import ExitStack
from typing import Any, Unpack

from .._arguments import byte_count, whole_number
from .._drivers import Access, Driver, Pd, select_driver
from .._engine import address_of, byte_view, is_on_gpu
from .._errors import ClosedError, RdmaError
from .._runtime import Handle, Lane, Resource, Runtime, current_runtime, factory
from .adapter import Adapter, removal_error
from .address import choose_gid
from .cq import CQ, create_cq
from .datagram_qp import DatagramOptions, DatagramQP, DatagramSettings, create_datagram_qp
from .diagnosis import explained
from .domain import Domain
from .gpu_memory import check_in_place, layout_view
from .gpu_pins import register_tensors
from .inventory import nics_to_try
from .options import QPOptions, QPSettings
from .pins import Span, span_of, whole_pages
from .qp import QP
from .qp_control import aclose_links
from .qp_setup import create_qp
from .region import Region, checked_access
from .srq import SRQ, create_srq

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

    def __init__(self, domain: Domain, port: int) -> None:
        super().__init__(domain.runtime)
        self.name = domain.context.name
        self.capabilities = domain.capabilities
        self.port = port
        self.gid_index: int | None = None
        self._domain = domain
        domain.adapter.add_user(domain, self._ownership)

    @factory
    async def register(
        self, buffer: Any, *, access: Access = LOCAL_ONLY, staging: bool = True
    ) -> Region:
        """Register a C-contiguous buffer or tensor in place, which pins it.

        For a CUDA tensor it first waits for the current stream, and `region.path` gives the result.
        Cancelling waits for the registration to finish, and undoes it.

        Raises:
            ValueError: It is empty, not contiguous, or read-only with write access asked for.
            UnsupportedError: The NIC cannot reach the GPU's memory, and `staging` is false.
            RdmaError: It cannot be pinned, most often for the locked-memory limit.
            ClosedError: The device is closed.
        """
        await self._begin()
        on_gpu = is_on_gpu(buffer)
        view = layout_view(buffer) if on_gpu else byte_view(buffer)
        access = checked_access(access, readonly=view.readonly)
        if not view.nbytes:
            raise ValueError("an empty buffer cannot be registered")
        if on_gpu:
            return await self._register_on_gpu(view, access, staging)
        return await self._register(span_of(view), access, buffer)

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
        """Pin memory that has no buffer, and is no tensor. aiordma makes no CUDA call for it.

        `owner` is whatever keeps that memory alive; it is held until the region closes. The CPU
        never touches the memory, so the region has no `view`. Say `readonly` if the memory is.
        Errors and cancellation are as for `register`.
        """
        addr = whole_number("addr", addr, 1, (1 << 64) - 1)
        nbytes = byte_count("nbytes", nbytes, 1)
        access = checked_access(access, readonly=readonly)
        await self._begin()
        return await self._register((addr, nbytes, owner), access, None)

    @factory
    async def alloc(self, nbytes: int | str, *, access: Access = LOCAL_ONLY) -> Region:
        """Allocate zeroed, page-aligned memory and register it. `region.view` is its bytes.

        Errors and cancellation are as for `register`.
        """
        return await self.register(whole_pages(byte_count("nbytes", nbytes, 1)), access=access)

    @factory
    async def create_cq(self, *, size: int = 4096) -> CQ:
        """Create a CQ for several QPs. Each reserves `send_depth + recv_depth` of `size`.

        Raises `RdmaError` if the NIC or the host lacks the resources. Cancelling undoes it.
        """
        await self._begin()
        return await create_cq(self, self._domain, size)

    @factory
    async def create_srq(self, *, depth: int = 1024, recv_size: int | str = 4096) -> SRQ:
        """Create a shared receive queue, for `srq=`. It pins `depth * recv_size` bytes.

        Cancelling undoes it.

        Raises:
            UnsupportedError: The NIC has no shared receive queues.
            RdmaError: The NIC or the host lacks the resources.
        """
        await self._begin()
        return await create_srq(self, self._domain, depth, recv_size)

    @factory
    async def create_qp(self, **options: Unpack[QPOptions]) -> QP:
        """Create a QP to connect by hand: swap `qp.address` with the peer, then `qp.connect`.

        Raises `RdmaError` if the NIC or the host lacks the resources. Cancelling undoes it.
        """
        settings = QPSettings.of(options)
        await self._begin()
        return await create_qp(self, self._domain, settings, self.port)

    @factory
    async def create_datagram_qp(self, **options: Unpack[DatagramOptions]) -> DatagramQP:
        """Create an unreliable datagram QP, which can send and receive at once.

        Cancelling undoes it.

        Raises:
            UnsupportedError: The NIC has no datagram QPs.
            RdmaError: The NIC or the host lacks the resources.
        """
        settings = DatagramSettings.of(options)
        await self._begin()
        return await create_datagram_qp(self, self._domain, settings)

    def __repr__(self) -> str:
        return f"<Device {self.name} port {self.port}>"

    async def _begin(self) -> None:
        self._check_open()
        await self._runtime.checkpoint()
        self._check_open()

    def _check_open(self) -> None:
        super()._check_open()
        self._domain.check_usable()

    async def _register(self, span: Span, access: Access, source: object) -> Region:
        pin = await self._domain.pins.for_region(span, access)
        return Region(
            self,
            self._domain,
            addr=span[0],
            nbytes=span[1],
            keys=(pin.lkeys[0], pin.remote.rkey),
            access=access,
            source=source,
            owner=span[2],
            pin=pin,
        )

    async def _register_on_gpu(self, view: memoryview, access: Access, staging: bool) -> Region:
        check_in_place(view)
        span = address_of(view), view.nbytes, [view]
        on_gpu = await register_tensors(self._domain.pins, [span], access, staging)
        return Region(
            self,
            self._domain,
            addr=span[0],
            nbytes=span[1],
            keys=(on_gpu.pin.lkeys[0], on_gpu.pin.rkeys[0]),
            access=access,
            source=None,
            owner=span[2],
            pin=on_gpu.pin,
            on_gpu=on_gpu,
        )

    async def _flush(self, after_error: bool) -> None:
        await aclose_links(list(self._domain.links))
        await (
            self._ownership.flush_last_dependents()
        )  # its regions; `abort` would unpin on the loop

    def _fail(self, error: RdmaError) -> None:
        self._domain.destroy(self._domain.error or error)

    def _destroy(self) -> None:
        self._domain.destroy(ClosedError("the Device is closed"))


def domain_of(device: Device) -> Domain:
    return device._domain  # noqa: SLF001 (a plain name would be public)


async def open_on(
    runtime: Runtime, driver: Driver, name: str, port: int, pkey_index: int = 0
) -> Device:
    """Open a `Device`, which is a new protection domain, on that NIC."""
    adapter = await Adapter.open(runtime, driver, name, user := object())
    try:
        pd = Handle[Pd](
            runtime.workers, adapter.lane, "a protection domain", adapter.context_handle
        )
        with explained(f"allocating a protection domain on {name}", adapter.context):
            await pd.create(adapter.context.alloc_pd)
        if adapter.is_removed:
            pd.destroy()
            raise removal_error(name)
        return Device(Domain(adapter, pd, pkey_index), port)
    finally:
        adapter.release(user)


@factory
async def open_device(
    name: str | None = None,
    *,
    port: int | None = None,
    gid_index: int | None = None,
    pkey_index: int = 0,
) -> Device:
    """Open a NIC, with a protection domain of its own. Cancelling leaves nothing behind.

    Args:
        name: A NIC, `hardware` (any real one) or `soft`. By default `AIORDMA_DEVICE`; without
            that, a real NIC, or `soft`, with a warning, if the host has no RDMA device at all.
        port: By default the first that is active.
        gid_index: For connecting by hand. By default a routable RoCE v2 GID is chosen.
        pkey_index: For connecting by hand on InfiniBand: the partition's place in the port's table.

    Raises:
        RdmaError: There is no such device, or its port is down.
    """
    if port is not None:
        port = whole_number("port", port, 1, 255)
    pkey_index = whole_number("pkey_index", pkey_index, 0, 0xFFFF)
    driver, nic = select_driver(name)
    runtime = current_runtime()
    await runtime.checkpoint()
    lane = Lane.CONTROL if driver.blocks else Lane.INLINE
    nics = await runtime.workers.run(lane, lambda: nics_to_try(driver, nic))
    for candidate in nics:
        with ExitStack() as undo, explained(f"querying {candidate}"):
            device = await open_on(runtime, driver, candidate, 0, pkey_index)
            undo.callback(device.abort)
            context = domain_of(device).context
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
