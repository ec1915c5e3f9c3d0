"""A `RemoteTensorSet` as bytes. docs/protocol.md specifies them. They come from a peer."""

import re
import struct
import sys
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from .._drivers import Access
from .._engine import LEASE_BYTES, check_lease
from ._layout import Axis, Form, Home, Layout

MAGIC = b"aiotnsrs"
VERSION = 1
MAX_TENSORS = 1 << 18
MAX_DIMENSIONS = 64
MAX_DEVICES = 64
MAX_HOMES = 255
MAX_BYTES = 64 << 20
DTYPE = re.compile("[ -~]{1,255}")

# The magic, the version, flags, and how many tensors, forms and lists of pages.
_HEADER = struct.Struct("!8sBBIII")
_COUNT = struct.Struct("!I")
_FORM = struct.Struct("!IQBB")  # the item's size, the offset, dimensions, the dtype's length
_AXIS = struct.Struct("!QqI")  # size, stride, and its list of pages counted from 1
_DEVICES = struct.Struct("!BB")  # how many devices, and homes
_READABLE = 1
_WRITABLE = 2
_LEASED = 4
_HAS_DEVICES = 8


class Description(NamedTuple):
    layout: Layout
    access: Access
    lease: bytes | None = None


def pack(description: Description) -> bytes:
    layout, access, lease = description
    page_lists: dict[int, int] = {}  # by identity, as views share them
    lists, forms = [], []
    for form in layout.forms:
        dtype = form.dtype.encode()
        forms += [_FORM.pack(form.itemsize, form.offset, len(form.axes), len(dtype)), dtype]
        for size, stride, pages in form.axes:
            if pages is not None and id(pages) not in page_lists:
                page_lists[id(pages)] = len(page_lists) + 1
                lists += [_COUNT.pack(size), _swapped(array("Q", pages)).tobytes()]
            forms.append(_AXIS.pack(size, stride, page_lists.get(id(pages), 0)))
    flags = _READABLE * (Access.REMOTE_READ in access) | _WRITABLE * (Access.REMOTE_WRITE in access)
    counts = len(layout.names), len(layout.forms), len(page_lists)
    flags |= _LEASED * bool(lease) | _HAS_DEVICES * bool(layout.devices)
    parts = [
        _HEADER.pack(MAGIC, VERSION, flags, *counts),
        lease or b"",
        *(_pack_devices(layout) if layout.devices else ()),
        *lists,
        *forms,
        _swapped(array("I", layout.form_of)).tobytes(),
        _swapped(array("Q", layout.addrs)).tobytes(),
        _swapped(array("I", layout.rkeys)).tobytes(),
        bytes(layout.home_of),
        "\0".join([*layout.names, ""]).encode(),
    ]
    _check_size(sum(map(len, parts)))
    return b"".join(parts)


def _pack_devices(layout: Layout) -> list[bytes]:
    return [
        _DEVICES.pack(len(layout.devices), len(layout.homes)),
        _swapped(array("Q", layout.devices)).tobytes(),
        *(bytes([home.is_gpu]) + home.distances for home in layout.homes),
    ]


def parse(data: memoryview) -> Description:
    """Raises only `ValueError`. Its time and memory are linear in the size of `data`."""
    _check_size(len(data))
    if data[: len(MAGIC)] != MAGIC:
        raise ValueError("these bytes are not from RemoteTensorSet.to_bytes()")
    if len(data) > len(MAGIC) and data[len(MAGIC)] != VERSION:
        raise ValueError(
            f"the RemoteTensorSet has version {data[len(MAGIC)]}, and this aiordma knows only "
            f"{VERSION}. Upgrade it"
        )
    reader = _Reader(data)
    _, _, flags, count, form_count, list_count = reader.fields(_HEADER)
    if count > MAX_TENSORS:
        raise ValueError(f"a set has at most {MAX_TENSORS} tensors, not {count}")
    _require(flags <= _READABLE | _WRITABLE | _LEASED | _HAS_DEVICES, "unknown flags")
    _require(form_count <= count and list_count <= MAX_DIMENSIONS * form_count, "too many forms")
    lease = reader.lease() if flags & _LEASED else None
    devices, homes = reader.devices() if flags & _HAS_DEVICES else ([], [])
    page_lists = [reader.pages() for _ in range(list_count)]
    forms = [reader.form(page_lists) for _ in range(form_count)]
    form_of, addrs = reader.column("I", count), reader.column("Q", count)
    rkeys = reader.column("I", count * max(len(devices), 1))
    home_of = bytes(reader.take(count if homes else 0))
    _require(not home_of or max(home_of) < len(homes), "a missing home")
    _require(set(form_of) == set(range(form_count)), "a form that is missing or unused")
    layout = Layout(reader.names(count), forms, form_of, addrs, rkeys, (), devices, homes, home_of)
    _require(len(layout.places) == count, "a name twice")
    access = Access.REMOTE_READ if flags & _READABLE else Access(0)
    access |= Access.REMOTE_WRITE if flags & _WRITABLE else Access(0)
    return Description(layout, access, lease)


class _Reader:
    def __init__(self, data: memoryview) -> None:
        self._rest = data

    def take(self, nbytes: int) -> memoryview:
        _require(nbytes <= len(self._rest), "too few bytes")
        taken, self._rest = self._rest[:nbytes], self._rest[nbytes:]
        return taken

    def fields(self, layout: struct.Struct) -> tuple[int, ...]:
        return layout.unpack(self.take(layout.size))

    def column(self, code: str, count: int) -> "array[int]":
        column = array(code)
        column.frombytes(self.take(count * column.itemsize))
        return _swapped(column)

    def lease(self) -> bytes:
        check_lease(lease := bytes(self.take(LEASE_BYTES)))
        return lease

    def devices(self) -> tuple[list[int], list[Home]]:
        count, home_count = self.fields(_DEVICES)
        devices = self.column("Q", count).tolist()
        _require(0 < count <= MAX_DEVICES, f"no device, or more than {MAX_DEVICES}")
        _require(len(set(devices)) == count, "a device twice")
        homes = [self.take(1 + count) for _ in range(home_count)]
        return devices, [Home(bool(home[0]), bytes(home[1:])) for home in homes]

    def pages(self) -> bytes:
        return self.column("Q", *self.fields(_COUNT)).tobytes()

    def form(self, page_lists: Sequence[bytes]) -> Form:
        itemsize, offset, dimensions, dtype_length = self.fields(_FORM)
        dtype = str(self.take(dtype_length), "latin-1")
        _require(itemsize and DTYPE.fullmatch(dtype), "a malformed dtype")
        _require(dimensions <= MAX_DIMENSIONS, f"more than {MAX_DIMENSIONS} dimensions")
        axes = []
        for size, stride, number in _AXIS.iter_unpack(self.take(dimensions * _AXIS.size)):
            _require(number <= len(page_lists), "a missing list of pages")
            pages = page_lists[number - 1] if number else None
            _require(pages is None or len(pages) == 8 * size, "a list of pages of the wrong size")
            axes.append(Axis(size, stride, pages))
        return Form(dtype, itemsize, tuple(axes), offset)

    def names(self, count: int) -> list[str]:
        try:
            *names, rest = str(self._rest, "utf-8").split("\0", count)
        except UnicodeError:
            raise _malformed("a name that is not UTF-8") from None
        _require(len(names) == count and not rest, "the wrong number of names")
        return names


def _swapped(numbers: "array[int]") -> "array[int]":
    """To big-endian or back, in place."""
    if sys.byteorder == "little":
        numbers.byteswap()
    return numbers


def _check_size(nbytes: int) -> None:
    if nbytes > MAX_BYTES:
        raise ValueError(f"a RemoteTensorSet has at most {MAX_BYTES} bytes, not {nbytes}")


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise _malformed(fault)


def _malformed(fault: str) -> ValueError:
    return ValueError(f"the RemoteTensorSet is malformed: it has {fault}")
