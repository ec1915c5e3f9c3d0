# Registered blocks of one size, which a Device's connections share for their wide frames.

cdef enum:
    # 16 KiB and headers. It is no power of two, so blocks begin in different cache sets.
    BLOCK_SIZE = (16 << 10) + 256
    MOST_LENT = 64          # received blocks that may wait for the application, in one pool
    MISSES_PER_REQUEST = 4096  # misses to ignore after asking to grow, unless the pool does grow

BLOCK_BYTES = BLOCK_SIZE

cdef struct FreeBlock:
    uint64_t addr
    uint32_t lkey


@cython.final
cdef class BlockPool:
    """Starts empty, and calls `on_shortage(count)` when it could have used that many more.

    While it is empty, connections use narrow frames or copy; none waits for another.
    """

    cdef FreeBlock* stack  # the block that was used last is the likeliest to be in the cache
    cdef readonly Py_ssize_t free, total, lent
    cdef Py_ssize_t misses_to_ignore
    cdef list slabs
    cdef object on_shortage

    def __init__(self, on_shortage):
        self.slabs = []
        self.on_shortage = on_shortage

    def __dealloc__(self):
        PyMem_Free(self.stack)

    def add(self, memoryview slab not None, uint32_t lkey):
        cdef Py_ssize_t count = len(slab) // BLOCK_SIZE, i
        cdef void* grown = PyMem_Realloc(self.stack, (self.total + count) * sizeof(FreeBlock))
        if grown == NULL:
            raise MemoryError
        self.stack = <FreeBlock*>grown
        self.slabs.append(slab)
        for i in range(count):
            self.stack[self.free + i] = FreeBlock(address_of(slab) + i * BLOCK_SIZE, lkey)
        self.free += count
        self.total += count
        self.misses_to_ignore = 0

    def close(self):
        """Give out no more. The memory stays mapped for as long as a block is held."""
        self.on_shortage = None

    cdef inline bint has(self, Py_ssize_t count) noexcept:
        return self.free >= count and self.on_shortage is not None

    cdef bint has_or_asks_for(self, Py_ssize_t count) except -1:
        if self.has(count):
            return True
        if self.misses_to_ignore:
            self.misses_to_ignore -= 1
        elif self.on_shortage is not None:
            self.misses_to_ignore = MISSES_PER_REQUEST
            self.on_shortage(count - self.free)
        return False

    cdef inline Block take(self):
        """Only after `has`."""
        cdef Block block = Block.__new__(Block)
        self.free -= 1
        block.pool, block.place = self, self.stack[self.free]
        return block


@cython.final
@cython.no_gc
@cython.freelist(64)
cdef class Block:
    """Goes back to its pool with its last reference. So whatever the NIC may touch must be held.

    Its buffer exposes the frame that was received into it, read-only.
    """

    cdef BlockPool pool
    cdef FreeBlock place
    cdef Py_ssize_t length
    cdef bint is_lent

    def __dealloc__(self):
        if self.pool is not None:
            self.pool.stack[self.pool.free] = self.place
            self.pool.free += 1
            self.pool.lent -= self.is_lent

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, <void*>self.place.addr, self.length, True, flags)

    cdef inline memoryview lend(self, Py_ssize_t length):
        self.length, self.is_lent = length, True
        self.pool.lent += 1
        return PyMemoryView_FromObject(self)


@cython.final
cdef class Gather:
    """Some `bytes` and flat views, to be copied out in order. Its length is what is left."""

    cdef list sources
    cdef Py_ssize_t index, offset, left

    def __init__(self, list sources not None):
        self.sources = sources
        for source in sources:
            if type(source) is not bytes and not is_flat(<memoryview?>source):
                raise ValueError("a view must be flat to be gathered")
            self.left += len(source)

    def __len__(self):
        return self.left

    cpdef bytes take(self, Py_ssize_t nbytes):
        self.check_has(nbytes)
        cdef bytes data = PyBytes_FromStringAndSize(NULL, nbytes)
        self.copy_to(PyBytes_AS_STRING(data), nbytes)
        return data

    def take_into(self, memoryview target not None):
        if target.readonly or not is_flat(target):
            raise ValueError("the target must be flat and writable")
        self.check_has(len(target))
        self.copy_to(<char*>address_of(target), len(target))

    def clear(self):
        self.sources, self.left = [], 0

    cdef inline check_has(self, Py_ssize_t nbytes):
        if not 0 <= nbytes <= self.left:
            raise ValueError(f"cannot take {nbytes} bytes of {self.left}")

    cdef copy_to(self, char* target, Py_ssize_t nbytes):
        cdef Py_ssize_t length, step
        cdef char* start
        self.left -= nbytes
        while nbytes:
            source = self.sources[self.index]
            length = len(source)  # raises if the view was released
            if type(source) is bytes:
                start = PyBytes_AS_STRING(source)
            else:
                start = <char*>address_of(source)
            step = min(nbytes, length - self.offset)
            memcpy(target, start + self.offset, step)
            target += step
            nbytes -= step
            self.offset += step
            if self.offset == length:
                self.index, self.offset = self.index + 1, 0


def gather_if_flat(data, Py_ssize_t most):
    """A `Gather` of bytes, a bytearray, a view of bytes or a list of those. None for anything else,
    or if a part has more than `most` bytes."""
    cdef Gather gather = Gather.__new__(Gather)
    gather.sources = []
    for part in <list>data if type(data) is list else [data]:
        if type(part) is bytearray:
            part = PyMemoryView_FromObject(part)
        elif type(part) is memoryview:
            if (<memoryview>part).ndim != 1 or not is_flat(<memoryview>part):
                return None
        elif type(part) is not bytes:
            return None
        if len(part) > most:
            return None
        gather.sources.append(part)
        gather.left += len(part)
    return gather


cdef inline bint is_flat(memoryview view) except -1:
    return is_contiguous(view) and len(view) == PyMemoryView_GET_BUFFER(view).len


def uninitialized_bytes(Py_ssize_t nbytes):
    """For a message that will overwrite every byte before anyone sees it."""
    return PyBytes_FromStringAndSize(NULL, nbytes)
