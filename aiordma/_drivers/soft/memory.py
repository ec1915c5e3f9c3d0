"""Keys, access flags and the locked-memory limit."""

import errno
import mmap
import os
import secrets
import threading

from ..hot_path import view_of
from ..interface import Access
from .events import os_error
from .frames import MAX_PAYLOAD

Sges = list[tuple[int, int, int]]  # addr, length, lkey
LOCAL_WRITE = int(Access.LOCAL_WRITE)


class LockedMemory:
    def __init__(self) -> None:
        self.limit: int | None = None
        self.used = 0
        self._lock = threading.Lock()  # large regions are registered on other threads

    def charge(self, addr: int, nbytes: int, verb: str) -> int:
        """Count the pages that a range touches, and return their size for `refund`."""
        size = -(-(addr % mmap.PAGESIZE + nbytes) // mmap.PAGESIZE) * mmap.PAGESIZE
        with self._lock:
            if self.limit is not None and self.used + size > self.limit:
                raise os_error(errno.ENOMEM, verb)
            self.used += size
        return size

    def refund(self, size: int) -> None:
        with self._lock:
            self.used -= size


def _probe(view: memoryview) -> None:
    """Have the kernel read both ends, so that a wild address is EFAULT and not a crash later."""
    reader, writer = os.pipe()
    try:
        os.write(writer, view[:1])
        os.write(writer, view[-1:])
    finally:
        os.close(reader)
        os.close(writer)


class SoftMr:
    def __init__(self, keys: "KeyTable", addr: int, nbytes: int, access: int) -> None:
        self.view = view_of(addr, nbytes)
        _probe(self.view)
        self.addr = addr
        self.access = int(access)
        self._keys = keys
        self._charged = keys.locked.charge(addr, nbytes, "ibv_reg_mr")
        self.lkey = self._enter(keys.local)
        self.rkey = self._enter(keys.remote)

    def _enter(self, table: "dict[int, SoftMr]") -> int:
        while table.setdefault(key := secrets.randbits(32), self) is not self:
            pass
        return key

    def destroy(self) -> None:
        del self._keys.local[self.lkey], self._keys.remote[self.rkey]
        self._keys.locked.refund(self._charged)


def _look_up(mr: SoftMr | None, addr: int, nbytes: int, access: int) -> memoryview | None:
    if mr is None or access & ~mr.access or not 0 <= addr - mr.addr <= len(mr.view) - nbytes:
        return None
    return mr.view[addr - mr.addr : addr - mr.addr + nbytes]


class KeyTable:
    """One protection domain's regions. Every access is checked anew, as a NIC's is."""

    def __init__(self, locked: LockedMemory) -> None:
        self.locked = locked
        self.local: dict[int, SoftMr] = {}
        self.remote: dict[int, SoftMr] = {}

    def remote_view(self, rkey: int, addr: int, nbytes: int, access: int) -> memoryview | None:
        if not nbytes:
            return memoryview(bytearray())  # an empty transfer's key is not checked
        return _look_up(self.remote.get(rkey), addr, nbytes, access)

    def _views(self, sges: Sges, offset: int, nbytes: int, access: int) -> list[memoryview] | None:
        views = []
        for addr, length, lkey in sges:
            if offset < length and nbytes:
                size = min(length - offset, nbytes)
                view = _look_up(self.local.get(lkey), addr + offset, size, access)
                if view is None:
                    return None
                views.append(view)
                nbytes -= size
            offset = max(offset - length, 0)
        return views

    def gather(self, sges: Sges, offset: int, nbytes: int) -> bytes | memoryview | None:
        views = self._views(sges, offset, nbytes, 0)
        if views is None:
            return None
        return views[0] if len(views) == 1 else b"".join(views)

    def scatter(
        self, sges: Sges, offset: int, data: bytes | memoryview, access: int = LOCAL_WRITE
    ) -> bool:
        views = self._views(sges, offset, len(data), access)
        for view in views or ():
            view[:] = data[: len(view)]
            data = data[len(view) :]
        return views is not None

    def spoil(self, sges: Sges) -> None:
        """Overwrite a buffer that the NIC is to fill, as it may from the moment it is posted."""
        self.scatter(sges, 0, b"\xa5" * min(sum(sge[1] for sge in sges), MAX_PAYLOAD))
