"""Registered memory."""

from typing import TYPE_CHECKING

from .._drivers import Access
from .._engine import Memory
from .._errors import ConnectionLostError, RdmaError
from .._runtime import Resource, ownership_of
from .domain import Domain
from .gpu_pins import GpuPin, MemoryPath
from .pins import Pin

if TYPE_CHECKING:
    from .device import Device

CLOSE_SECONDS = 1.0
_WRITES = Access.LOCAL_WRITE | Access.REMOTE_WRITE | Access.REMOTE_ATOMIC


class Region(Memory, Resource):
    """Memory that the NIC may use, from `Device.register`, `register_address` or `alloc`.

    `region[start:stop]` is a `RegionSlice`; indices count bytes. Closing waits up to a second for
    work that uses it, aborts the QPs that still do, and invalidates the rkey.

    Attributes:
        device: The device that it is registered on.
        access: Who may touch it.
        lkey: Its local key.
        rkey: Its remote key.
        path: How the NIC reaches a CUDA tensor: `dmabuf`, `peermem` or `staged`. Else `host`.
    """

    def __init__(
        self,
        device: "Device",
        domain: Domain,
        *,
        addr: int,
        nbytes: int,
        keys: tuple[int, int],
        access: Access,
        source: object,
        owner: object,
        pin: Pin | None,
        guard: int = 0,
        on_gpu: GpuPin | None = None,
    ) -> None:
        """With no `pin`, the registration is another library's, and its access is unknown."""
        needs_remote_write = pin is not None and domain.capabilities.reads_need_remote_write
        self.path: MemoryPath = "host" if on_gpu is None else on_gpu.path
        Memory.__init__(
            self,
            domain.runtime.reactor,
            domain,
            addr=addr,
            length=nbytes,
            lkey=keys[0],
            rkey=keys[1],
            writable=Access.LOCAL_WRITE in access,
            peer_can_read=Access.REMOTE_READ in access and self.path != "staged",
            can_be_read_into=Access.REMOTE_WRITE in access or not needs_remote_write,
            source=source,
            owner=owner,
            guard=guard,
        )
        Resource.__init__(self, domain.runtime)
        self.device = device
        self.access = access
        self._domain = domain
        self._pin = pin
        self._gpu = None if on_gpu is None else on_gpu.memory
        self._ownership.depend_on(ownership_of(device), last=True)

    async def synchronize(self) -> None:
        """For CUDA memory whose own `remote` a peer has. Transfers and leases need no such call.

        It waits for the kernels queued on the current stream, after which the peer may use the
        memory; and it makes the peer's finished writes visible to later kernels. Cancelling ends
        the wait. Raises `ClosedError` if the region is closed.
        """
        self._check_open()
        if (gpu := self._gpu) is not None:
            gpu.flush()
            await gpu.order().wait(self._runtime.workers)
        await self._runtime.checkpoint()

    def _abort_users(self) -> None:
        """Take no new work, and abort the connections and QPs that still use the memory."""
        self._refuse_work()
        self._recall_loans()
        for link in list(self._domain.links) if self._uses else ():
            if self._uses and link.uses(self):
                link.abort(
                    ConnectionLostError(
                        "the QP was aborted, because a region was closed while its work still "
                        "used it. Await the work, or close the QP, before closing the region."
                    )
                )

    async def _flush(self, after_error: bool) -> None:
        self._refuse_work()
        await self._unused.until(lambda: not self._uses, seconds=CLOSE_SECONDS)
        self._abort_users()
        if self._pin is not None:
            await self._pin.destroy(self._domain.pins.users_lane).wait()

    def _fail(self, error: RdmaError | None = None) -> None:
        self._abort_users()
        if self._pin is not None:
            self._pin.destroy_now()

    def _destroy(self) -> None:
        self._fail()
        if self._gpu is not None:  # or a peer's last writes could surface in reused memory
            self._gpu.flush()
        self._owner = self._pin = self._gpu = None


def checked_access(access: int, *, readonly: bool) -> Access:
    if not isinstance(access, int):
        raise TypeError(f"access must be made of Access flags, not {type(access).__name__}")
    if access & ~int(_WRITES | Access.REMOTE_READ | Access.RELAXED_ORDERING):
        raise ValueError(f"access has unknown flags: {access:#x}")
    if readonly and access & _WRITES:
        raise ValueError(f"the memory is read-only, so it cannot have {Access(access)!r}")
    return Access(access if readonly else access | Access.LOCAL_WRITE)
