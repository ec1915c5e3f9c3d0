"""Data that both ends can compute, and comparisons that say where it went wrong."""

import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

# Inline limits differ between NICs and no query tells them, so every small size is tried. The
# powers of two include each MTU, the 16 KiB limit on copying and the size of the staging area.
_POWERS = [(1 << power) + step for power in range(9, 17) for step in (-1, 0, 1)]
# The last 0 reuses a slot of the send queue, where a NIC may find an old scatter entry.
BOUNDARY_SIZES = [*range(301), *_POWERS, 0]

_GUARD = b"\xa5"
_GAP = 13  # odd, so that the slots have every alignment


class Failure(Exception):
    """What a check found wrong."""


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise Failure(otherwise)


def require_equal(what: str, found: object, expected: object) -> None:
    require(found == expected, f"{what} is {found!r}, not {expected!r}")


@contextmanager
def raises(kind: type[Exception], what: str) -> Iterator[None]:
    try:
        yield
    except kind:
        return
    raise Failure(f"{what} did not raise {kind.__name__}")


def pattern(nbytes: int, seed: object) -> bytes:
    return random.Random(f"{nbytes} {seed}").randbytes(nbytes)


def blank(nbytes: int) -> bytes:
    return _GUARD * nbytes


def verify(what: str, found: bytes | bytearray | memoryview, expected: bytes) -> None:
    found = bytes(found)
    if found == expected:
        return
    require(len(found) == len(expected), f"{what} has {len(found)} bytes, not {len(expected)}")
    at = next(i for i, (one, other) in enumerate(zip(found, expected, strict=True)) if one != other)
    raise Failure(f"byte {at} of {what} is {found[at]:#04x}, not {expected[at]:#04x}")


class Slots:
    """A buffer's layout: one span for each size, between gaps that nothing may touch."""

    def __init__(self, sizes: Iterable[int]) -> None:
        self.spans: list[slice] = []
        self.nbytes = _GAP
        for size in sizes:
            self.spans.append(slice(self.nbytes, self.nbytes + size))
            self.nbytes += size + _GAP

    def verify(self, what: str, found: bytearray | memoryview, source: bytes) -> None:
        """Each span of `found`, once blank, must now be as in `source`."""
        verify(f"the gap before {what}", found[:_GAP], blank(_GAP))
        for span in self.spans:
            name = f"{what} of {length(span)} bytes"
            verify(name, found[span], source[span])
            verify(f"the gap after {name}", found[span.stop : span.stop + _GAP], blank(_GAP))


def length(span: slice) -> int:
    return int(span.stop - span.start)
