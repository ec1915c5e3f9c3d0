"""Registering a caller's buffer for one operation."""

import errno
from typing import TYPE_CHECKING

from .._engine import byte_view
from .._errors import RdmaError
from .region import Region, whole_pages

if TYPE_CHECKING:
    from .device import Device


class BounceRegion(Region):
    """Stands in for memory that the kernel will not pin, such as a writable mapping of a file.

    It starts as a copy of `original`, and is copied back when it closes.
    """

    original: memoryview | None = None

    def _release(self) -> None:
        super()._release()
        original, self.original = self.original, None
        if original is not None and not original.readonly:
            original[:] = self.view


def pin_now(device: "Device", buffer: object, writable: bool) -> Region:
    view = _view(buffer, writable)
    try:
        return _unpinned(Region, device, view)._pin_now()
    except RdmaError as error:
        if not _cannot_be_pinned(error):
            raise
    return _bounce(device, view)._pin_now()


async def pin(device: "Device", buffer: object, writable: bool) -> Region:
    view = _view(buffer, writable)
    try:
        return await _unpinned(Region, device, view)._pin()
    except RdmaError as error:
        if not _cannot_be_pinned(error):
            raise
    return await _bounce(device, view)._pin()


def _view(buffer: object, writable: bool) -> memoryview:
    view = buffer if type(buffer) is memoryview else byte_view(buffer)
    # Asking for no write access spares private mappings a copy.
    return view if writable else view.toreadonly()


def _unpinned(kind: type[Region], device: "Device", buffer: object) -> Region:
    device._check_open()
    region = kind._over(device, buffer, 0)
    region._origin = None
    return region


def _bounce(device: "Device", view: memoryview) -> Region:
    pages = whole_pages(len(view))
    pages[:] = view
    region = _unpinned(BounceRegion, device, pages)
    assert isinstance(region, BounceRegion)
    region.original = view
    return region


def _cannot_be_pinned(error: RdmaError) -> bool:
    cause = error.__cause__
    return isinstance(cause, OSError) and cause.errno in (errno.EFAULT, errno.EOPNOTSUPP)
