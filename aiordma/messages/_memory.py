"""The memory of long messages: where it comes from, and pinning it a piece at a time."""

from io import BytesIO

from .._core.device import Device
from .._core.pins import pin_now
from .._core.region import Region
from .._drivers.interface import Access
from .._errors import RdmaError

SMALLEST_PIECE = 16 << 10
LARGEST_PIECE = 2 << 20  # pinned on the loop, in about 100 µs


def piece_bytes(device: Device) -> int:
    """A sender pins two pieces at a time and a receiver one, so that a small limit serves many."""
    limit = device._context.locked_memory_limit()
    return LARGEST_PIECE if limit is None else max(SMALLEST_PIECE, min(limit // 8, LARGEST_PIECE))


def new_store(nbytes: int) -> BytesIO:
    """Pages that cost nothing until written. With no view left, `getvalue` does not copy them."""
    try:
        return BytesIO(bytes(nbytes))
    except (MemoryError, OverflowError):
        raise RdmaError(
            f"cannot allocate {nbytes} bytes for a message. Free some memory, or lower max_size."
        ) from None


class Pin:
    """A registration for one piece of one transfer. It takes the view over."""

    def __init__(self, device: Device, view: memoryview, access: Access) -> None:
        self._view = view
        try:
            if access is Access.LOCAL_WRITE:
                self.region = pin_now(device, view, True)
            else:
                device._check_open()
                self.region = Region._over(device, view, access)
                self.region._origin = None
                self.region._pin_now()
        except BaseException:
            view.release()
            raise

    def end(self) -> None:
        self.region.abort()
        self._view.release()  # or a traceback that holds this would keep the buffer exported
