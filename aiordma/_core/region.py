"""Registered memory."""

import mmap
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from .._drivers.interface import Access, Mr
from .._engine import Memory, address_of, byte_view
from .._errors import ConnectionLostError, RdmaError
from .diagnosis import explained, tearing_down
from .resource import Resource

if TYPE_CHECKING:
    from .device import Device

# Pinning takes some 50 µs a MiB at best; from this size on it is worth a thread.
OFF_LOOP_BYTES = 4 << 20
CLOSE_SECONDS = 1.0
_WRITES = Access.LOCAL_WRITE | Access.REMOTE_WRITE | Access.REMOTE_ATOMIC


def whole_pages(nbytes: int) -> mmap.mmap:
    """Zeroed memory that shares no page with anything else, as fork protection needs."""
    try:
        return mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise RdmaError(
            f"cannot allocate {nbytes} bytes ({error.strerror}). Ask for less."
        ) from None


class Region(Memory, Resource):
    """Memory that the NIC may use, from `Device.register`, `register_address` or `alloc`.

    `region[start:stop]` is a `RegionSlice`; indices count bytes. Closing waits up to a second for
    work that uses it, aborts the QPs that still do, and kills the rkey.

    Attributes:
        device: The device that it is registered on.
        access: Who may touch it.
        lkey: Its local key.
        rkey: Its remote key.
    """

    def __init__(
        self,
        device: "Device",
        *,
        addr: int,
        nbytes: int,
        access: Access,
        source: object,
        keep: object,
        guard: int = 0,
    ) -> None:
        Memory.__init__(
            self,
            device._runtime.reactor,
            device._domain,
            addr=addr,
            length=nbytes,
            writable=Access.LOCAL_WRITE in access,
            source=source,
            guard=guard,
        )
        Resource.__init__(self, device._runtime)
        self.device = device
        self.access = access
        self._keep = keep  # holds the memory in place
        self._mr: Mr | None = None
        self._pinning = threading.Lock()  # closing waits for a thread that pins or unpins
        self._has_let_go = False
        self._borrowers: dict[object, Callable[[], object]] = {}
        device._regions[self] = None

    @classmethod
    def _over(cls, device: "Device", buffer: object, access: int) -> "Region":
        view = byte_view(buffer)
        access = checked_access(access, readonly=view.readonly)
        if not view:
            raise ValueError("an empty buffer cannot be registered")
        return cls(
            device, addr=address_of(view), nbytes=len(view), access=access, source=buffer, keep=view
        )

    def _register(self) -> None:
        device, nbytes = self.device, len(self)
        with self._pinning, explained(f"registering {nbytes} bytes", device._context, nbytes):
            if not self._has_let_go:
                self._mr = device._pd.register(self.addr, nbytes, self.access)

    def _pin_now(self) -> "Region":
        try:
            self._register()
            return self._ready()
        except BaseException:
            self.abort()
            raise

    async def _pin(self) -> "Region":
        if len(self) < OFF_LOOP_BYTES:
            return self._pin_now()
        try:
            await self._runtime.in_thread(self._register)
            self.device._check_open()
            return self._ready()
        except BaseException:
            self.abort()
            raise

    def _ready(self) -> "Region":
        assert self._mr is not None
        self._open(self._mr.lkey, self._mr.rkey)
        return self

    def _deregister(self) -> None:
        with self._pinning, tearing_down("a region"):
            self._has_let_go = True
            mr, self._mr = self._mr, None
            if mr is not None:
                mr.destroy()

    def _lend_to(self, borrower: object, on_close: Callable[[], object]) -> None:
        """Closing waits for `_release_from`, as it does for work, and then calls `on_close`."""
        if borrower not in self._borrowers:
            self._borrowers[borrower] = on_close
            self._lend()

    def _release_from(self, borrower: object) -> None:
        if self._borrowers.pop(borrower, None) is not None:
            self._take_back()

    def _abort_users(self) -> None:
        for on_close in list(self._borrowers.values()):
            on_close()
        for qp in list(self.device._qps):
            if self._uses and qp._uses(self):
                qp._abort_with(
                    ConnectionLostError(
                        "the QP was aborted, because a region was closed while its work still "
                        "used it. Await the work, or close the QP, before closing the region."
                    )
                )

    async def _wind_down(self) -> None:
        self._refuse_work()
        await self._unused.until(lambda: not self._uses, seconds=CLOSE_SECONDS)
        if len(self) >= OFF_LOOP_BYTES:
            self._abort_users()
            await self._runtime.in_thread(self._deregister)

    def _let_go(self, error: RdmaError | None = None) -> None:
        self._refuse_work()
        if self._uses:
            self._abort_users()
        self._deregister()

    def _release(self) -> None:
        self._let_go()
        self._keep = None
        del self.device._regions[self]


def checked_access(access: int, *, readonly: bool) -> Access:
    if not isinstance(access, int):
        raise TypeError(f"access must be made of Access flags, not {type(access).__name__}")
    if access & ~int(_WRITES | Access.REMOTE_READ):
        raise ValueError(f"access has unknown flags: {access:#x}")
    if readonly and access & _WRITES:
        raise ValueError(f"the memory is read-only, so it cannot have {Access(access)!r}")
    return Access(access if readonly else access | Access.LOCAL_WRITE)
