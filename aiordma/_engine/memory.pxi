# Local and remote memory, as the hot path sees them.

cdef object REMOTE_LAYOUT = struct.Struct("!QQI")
cdef object LEASE_LAYOUT = struct.Struct("!BQIQ")  # its version, and a LeaseId
cdef object FIELD_NAME = re.compile(":[^:]*:")
cdef str HOLDS_POINTERS = "an array of Python objects holds pointers, not data"
cdef dict FORMAT_KINDS = {
    **dict.fromkeys("bhilqn", "int"), **dict.fromkeys("BHILQN", "uint"),
    **dict.fromkeys("efd", "float"), "?": "bool",
}
cdef object LARGEST_32 = 0xFFFF_FFFF
cdef object LARGEST_64 = 0xFFFF_FFFF_FFFF_FFFF


cpdef memoryview plain_view(buffer):
    """A view of any buffer of plain data, or DLPack tensor, in its own shape and memory."""
    return view_in_host(buffer, False)


def view_unless_cuda(buffer):
    """As `plain_view`, but None for a CUDA tensor."""
    return view_in_host(buffer, True)


cdef inline memoryview view_in_host(buffer, bint may_be_cuda):
    try:
        view = memoryview(buffer)
    except (TypeError, BufferError) as error:  # JAX has a buffer for only some of its dtypes
        if hasattr(type(buffer), "__dlpack__"):
            view = None
        elif isinstance(error, BufferError):
            raise
        else:
            raise TypeError(
                f"expected a bytes-like object or a tensor, not {type(buffer).__name__}"
            ) from None
    except ValueError:
        # The buffer protocol has no format for some of NumPy's dtypes, such as datetime64.
        numpy = sys.modules.get("numpy")
        if numpy is None or not isinstance(buffer, numpy.ndarray):
            raise
        if buffer.dtype.hasobject:
            raise TypeError(HOLDS_POINTERS) from None
        return memoryview(numpy.asarray(buffer).view(f"V{buffer.itemsize}"))
    if view is None:
        return host_view(buffer, may_be_cuda)
    if "O" in view.format and "O" in FIELD_NAME.sub("", view.format):
        raise TypeError(HOLDS_POINTERS)
    return view


cdef inline bint is_contiguous(memoryview view) noexcept:
    return PyBuffer_IsContiguous(PyMemoryView_GET_BUFFER(view), b"C")


cpdef object byte_view(buffer, bint copy_if_scattered=False):
    """A flat view of a buffer's bytes, in C order. Check its size first, if it may be copied."""
    return flattened(plain_view(buffer), copy_if_scattered)


cpdef memoryview flattened(memoryview view, bint copy_if_scattered):
    """`byte_view`, for what `plain_view` gave."""
    if not PyMemoryView_GET_BUFFER(view).len:
        return memoryview(b"" if view.readonly else bytearray())
    if is_contiguous(view):
        return view.cast("B")
    if not copy_if_scattered:
        raise ValueError(
            "the buffer must be C-contiguous, and not transposed, strided or expanded; "
            "see numpy.ascontiguousarray or Tensor.contiguous"
        )
    return memoryview(view.tobytes())


def dtype_of(buffer, memoryview view not None):
    """The name of the elements' type, given the buffer and its `plain_view`."""
    if type(view.obj) is ExportedTensor:
        return (<ExportedTensor>view.obj).dtype
    dtype = getattr(buffer, "dtype", None)
    if hasattr(dtype, "isnative"):
        return numpy_dtype_name(dtype)
    kind = FORMAT_KINDS.get(view.format.lstrip("@="))
    return view.format if kind is None else kind if kind == "bool" else f"{kind}{8 * view.itemsize}"


@functools.lru_cache(maxsize=256)
def numpy_dtype_name(dtype):
    return str(dtype)  # which is slow, and gives the byte order unless that is this host's


cpdef size_t address_of(memoryview view):
    return <size_t>PyMemoryView_GET_BUFFER(view).buf


cdef uint64_t in_range(value, largest, str name) except? 0:
    value = operator.index(value)
    if not 0 <= value <= largest:
        raise ValueError(f"{name} must be from 0 to {largest}, not {value}")
    return value


cdef (uint64_t, uint64_t) span_of(index, uint64_t length) except *:
    """The offset and size of a slice. Unlike a list's, it is not cut to fit."""
    if type(index) is not slice or (<slice>index).step not in (None, 1):
        raise TypeError("a region takes a slice of bytes, without a step: region[start:stop]")
    start, stop = (<slice>index).start, (<slice>index).stop
    start = 0 if start is None else operator.index(start)
    stop = length if stop is None else operator.index(stop)
    first = start + length if start < 0 else start
    last = stop + length if stop < 0 else stop
    if not 0 <= first <= last <= length:
        raise ValueError(f"[{start}:{stop}] is out of range for a region of {length} bytes")
    return first, last - first


cdef struct LeaseId:
    uint64_t lender  # one end of one connection
    uint32_t slot
    uint64_t serial  # 0 for no lease

LEASE_BYTES = LEASE_LAYOUT.size


def pack_lease(lender, slot, serial):
    return LEASE_LAYOUT.pack(1, lender, slot, serial)


def check_lease(bytes data not None):
    """Raise `ValueError` unless these are a lease's bytes."""
    unpack_lease(data)


cdef LeaseId unpack_lease(bytes data) except *:
    """None is no lease."""
    if data is None:
        return LeaseId(0, 0, 0)
    version, lender, slot, serial = LEASE_LAYOUT.unpack(data)
    if version != 1 or not serial:
        raise ValueError("the lease is malformed, or from a newer aiordma")
    return LeaseId(lender, slot, serial)


@cython.final
@cython.freelist(64)
cdef class RemoteRegion:
    """What a peer needs to reach a region: its `addr`, `length` and `rkey`.

    Frozen, hashable and picklable. Slices count bytes, and one out of range raises `ValueError`.
    One from a `Lease` also names that lease, as do its slices and its bytes.
    """

    cdef readonly uint64_t addr
    cdef readonly uint64_t length
    cdef readonly uint32_t rkey
    cdef bint is_set
    cdef LeaseId lease

    NBYTES = 20

    def __init__(self, *, addr, length, rkey):
        if self.is_set:
            raise TypeError("a RemoteRegion is frozen")
        self.addr = in_range(addr, LARGEST_64, "addr")
        self.length = in_range(length, min(LARGEST_64 - self.addr, LARGEST_64 >> 1), "length")
        self.rkey = in_range(rkey, LARGEST_32, "rkey")
        self.is_set = True

    def to_bytes(self):
        """`NBYTES` (20) bytes, big-endian: the address (8), the length (8) and the rkey (4).

        A lease's has 21 more.
        """
        data = REMOTE_LAYOUT.pack(self.addr, self.length, self.rkey)
        if self.lease.serial:
            data += pack_lease(self.lease.lender, self.lease.slot, self.lease.serial)
        return data

    @classmethod
    def from_bytes(cls, data):
        """The reverse of `to_bytes`. Raises `ValueError` for any other size."""
        cdef RemoteRegion remote
        data = plain_view(data)
        if data.nbytes != cls.NBYTES and data.nbytes != cls.NBYTES + LEASE_BYTES:
            raise ValueError(
                f"a RemoteRegion is {cls.NBYTES} bytes, not {data.nbytes}; "
                f"a lease's is {cls.NBYTES + LEASE_BYTES}"
            )
        data = data.tobytes()
        addr, length, rkey = REMOTE_LAYOUT.unpack_from(data)
        remote = cls(addr=addr, length=length, rkey=rkey)
        remote.lease = unpack_lease(data[cls.NBYTES:] or None)
        return remote

    def __getitem__(self, index):
        offset, length = span_of(index, self.length)
        cdef RemoteRegion part = new_remote(self.addr + offset, length, self.rkey)
        part.lease = self.lease
        return part

    def __len__(self):
        return self.length

    def __eq__(self, other):
        if type(other) is not RemoteRegion:
            return NotImplemented
        return self.to_bytes() == other.to_bytes()

    def __hash__(self):
        return hash(self.to_bytes())

    def __reduce__(self):
        return _unpickle_remote_region, (self.to_bytes(),)

    def __repr__(self):
        text = f"RemoteRegion(addr={self.addr:#x}, length={self.length}, rkey={self.rkey:#x})"
        return f"<{text} under lease {self.lease.serial}>" if self.lease.serial else text


def _unpickle_remote_region(data):
    return RemoteRegion.from_bytes(data)


_unpickle_remote_region.__module__ = "aiordma"  # stored pickles name it, so it must never move


cdef RemoteRegion new_remote(uint64_t addr, uint64_t length, uint32_t rkey):
    cdef RemoteRegion remote = RemoteRegion.__new__(RemoteRegion)
    remote.addr, remote.length, remote.rkey, remote.is_set = addr, length, rkey, True
    return remote


cdef class RegionSlice:
    """A part of a region, from `region[start:stop]`. It can be sliced again."""

    cdef Memory parent  # None in a whole region: a cycle would keep its memory until a collection
    cdef readonly uint64_t addr
    cdef uint64_t length

    def __init__(self):
        raise TypeError("slice a region to get one: region[start:stop]")

    cdef inline Memory memory(self):
        return <Memory?>self if self.parent is None else self.parent

    @property
    def view(self):
        """A `memoryview` of these bytes. It keeps the memory alive, also after closing."""
        offset = self.addr - self.memory().addr
        return self.memory().whole_view()[offset:offset + self.length]

    @property
    def remote(self):
        """The `RemoteRegion` to give to a peer."""
        self.memory().check_open()
        if self.memory()._gpu is not None:
            self.memory()._gpu.check_reachable()
        return new_remote(self.addr, self.length, self.memory().rkey)

    def __getitem__(self, index):
        cdef RegionSlice part = RegionSlice.__new__(RegionSlice)
        offset, part.length = span_of(index, self.length)
        part.addr = self.addr + offset
        part.parent = self.memory()
        return part

    def __len__(self):
        return self.length

    def __repr__(self):
        return f"<{type(self).__name__} of {self.length} bytes at {self.addr:#x}>"


def point_slice_at(RegionSlice part not None, Memory memory not None):
    """Make a new instance of a subclass of `RegionSlice` stand for all of a region."""
    part.parent, part.addr, part.length = memory, memory.addr, memory.length


cdef class Memory(RegionSlice):
    """A registration, and the count of the work and the loans that use it."""

    cdef readonly uint32_t lkey
    cdef readonly uint32_t rkey
    cdef readonly Py_ssize_t _uses
    cdef readonly WaitQueue _unused
    cdef public object _owner  # what holds the memory in place
    cdef public object _gpu    # the core's `GpuMemory`, if it has CUDA tensors
    cdef object domain
    cdef object source  # the buffer; None for memory that the CPU may be unable to read
    cdef set loans
    cdef void** guard   # a borrowed region's owner sets this pointer to NULL on closing
    cdef bint writable, peer_can_read, can_be_read_into, is_open

    def __init__(
        self, Reactor reactor, domain, *, uint64_t addr, uint64_t length, uint32_t lkey,
        uint32_t rkey, bint writable, bint peer_can_read, bint can_be_read_into, source, owner,
        size_t guard=0,
    ):
        self.addr, self.length, self.lkey, self.rkey = addr, length, lkey, rkey
        self.domain, self.source, self._owner = domain, source, owner
        self.writable, self.peer_can_read = writable, peer_can_read
        self.can_be_read_into = can_be_read_into
        self.guard = <void**>guard
        self._unused = WaitQueue(reactor)
        self.loans = set()
        self.is_open = True

    def _refuse_work(self):
        self.is_open = False

    def _recall_loans(self):
        for loan in list(self.loans):
            if loan in self.loans:  # an earlier one's callback may have released it
                (<Loan>loan).on_close()

    cdef inline check_open(self):
        if not self.is_open or (self.guard != NULL and self.guard[0] == NULL):
            raise ClosedError("the region is closed. Keep it open for as long as work uses it.")

    cdef whole_view(self):
        if self.source is None:
            raise TypeError("a region that is on a GPU, or was registered by address, has no view")
        if self.guard != NULL:
            self.check_open()  # its owner may have freed the memory
        return byte_view(self.source)

    cdef inline release(self):
        self._uses -= 1
        if self._uses == 0:
            self._unused.wake_all()


@cython.final
cdef class Loan:
    """A use of a region besides posted work. Closing the region waits for `release`, as it does
    for work, and then calls `on_close`. Raises `ClosedError` if the region is closed already."""

    cdef Memory memory
    cdef object on_close

    def __init__(self, RegionSlice part not None, on_close):
        part.memory().check_open()
        self.memory, self.on_close = part.memory(), on_close
        self.memory.loans.add(self)
        self.memory._uses += 1

    def release(self):
        cdef Memory memory = self.memory
        if memory is not None:
            self.memory = self.on_close = None
            memory.loans.remove(self)
            memory.release()
