# Transfers between strided layouts, described by loops and expanded to pieces a batch at a time.
#
# Batches keep the plan in the cache and the loop turning, whatever the number of pages, and let
# other work on the QP go between them. Addresses are unsigned, so a negative stride wraps around.

cdef enum:
    RUNS_PER_BATCH = 16384
    BYTES_PER_BATCH = 128 << 20
    # The peer answers a read in one burst, and after a lost packet sends all the rest again. On
    # Soft-RoCE between two hosts, a read of 150 MB then makes almost no progress.
    BYTES_PER_READ = 4 << 20

cdef struct Loop:
    uint64_t count
    uint64_t local_stride
    uint64_t remote_stride
    const uint64_t* local_pages  # step i is at pages[i] strides; if NULL, at i strides
    const uint64_t* remote_pages

cdef struct Placement:
    uint64_t local_addr
    uint64_t remote_addr
    uint32_t lkey
    uint32_t rkey


def page_numbers(values):
    """Any sequence, array or tensor of integers, as native 64-bit bytes; its least and its most."""
    cdef const int32_t[::1] narrow
    cdef const int64_t* numbers
    cdef int64_t least = 0, most = -1
    cdef Py_ssize_t i, count
    cdef bytes result
    if not hasattr(type(values), "__dlpack__"):
        if isinstance(values, (str, bytes)) or not hasattr(values, "__iter__"):
            raise TypeError(f"pages takes a list or an array, not {type(values).__name__}")
        values = list(values)
        if values and type(values[0]) is bool:
            raise TypeError("page numbers must be integers, not bool")
        try:
            result = array.array("q", values).tobytes()
        except OverflowError:
            raise ValueError("a page number is out of range, as it needs over 63 bits") from None
    else:
        view = plain_view(values)
        dtype = dtype_of(values, view)
        if view.ndim != 1:
            raise ValueError(f"page numbers must have one dimension, not {view.ndim}")
        if dtype == "int64" or not view.nbytes:
            result = view.tobytes()
        elif dtype == "int32":
            narrow = memoryview(view.tobytes()).cast("i")
            result = PyBytes_FromStringAndSize(NULL, 8 * narrow.shape[0])
            for i in range(narrow.shape[0]):
                (<int64_t*>PyBytes_AS_STRING(result))[i] = narrow[i]
        elif dtype in OTHER_INTEGERS:
            return page_numbers(memoryview(view.tobytes()).cast(OTHER_INTEGERS[dtype]))
        else:
            raise TypeError(f"page numbers must be integers, not {dtype}")
    numbers, count = <const int64_t*>PyBytes_AS_STRING(result), len(result) // 8
    if count:
        least = most = numbers[0]
    for i in range(count):
        least, most = min(least, numbers[i]), max(most, numbers[i])
    return result, least, most


cdef dict OTHER_INTEGERS = {
    "int8": "b", "uint8": "B", "int16": "h", "uint16": "H", "uint32": "I", "uint64": "Q",
}


@cython.final
cdef class LoopNest:
    """Nested loops, outermost first, each of whose steps moves a run of `nbytes`.

    A loop is `(count, local_stride, remote_stride, local_pages, remote_pages)`. Its pages are None,
    or the bytes that `page_numbers` gave. No count may be 0.
    """

    cdef Loop* loops
    cdef int depth
    cdef uint64_t nbytes
    cdef list held

    def __init__(self, uint64_t nbytes, list loops not None):
        assert self.loops == NULL and len(loops) <= MAX_DIMENSIONS
        self.held = list(loops) or [(1, 0, 0, None, None)]
        self.nbytes, self.depth = nbytes, len(self.held)
        self.loops = <Loop*>allocate(self.depth, sizeof(Loop))
        for i, (count, local_stride, remote_stride, here, there) in enumerate(self.held):
            self.loops[<int>i] = Loop(
                count, local_stride & LARGEST_64, remote_stride & LARGEST_64,
                pages_pointer(here, count), pages_pointer(there, count),
            )

    def __dealloc__(self):
        PyMem_Free(self.loops)


cdef const uint64_t* pages_pointer(bytes pages, count) except? NULL:
    if count < 1 or (pages is not None and len(pages) != 8 * count):
        raise ValueError("a loop's count must be positive, and that of its pages")
    if pages is None:
        return NULL
    return <const uint64_t*>PyBytes_AS_STRING(pages)


cdef inline uint64_t step_of(const uint64_t* pages, uint64_t step) noexcept:
    return step if pages == NULL else pages[step]


@cython.final
cdef class Strided:
    """Loop nests at given addresses, for one call of `write_many` or `read_many`.

    The caller answers for every local address being in `memory`, under the lkey given with it.
    """

    cdef Memory memory
    cdef LeaseId lease
    cdef Ordered ordered  # for CUDA memory, the kernels that were queued when the call began
    cdef list nests
    cdef Placement* placements
    cdef Py_ssize_t room
    cdef Py_ssize_t current              # the nest being expanded,
    cdef uint64_t steps[MAX_DIMENSIONS]  # how far each of its loops has come,
    cdef uint64_t offset                 # and how far into a run that is longer than a batch

    def __init__(self, Memory memory not None, Py_ssize_t room, bytes lease):
        assert self.placements == NULL
        self.lease = unpack_lease(lease)
        self.memory, self.nests, self.room = memory, [], room
        if memory._gpu is not None:
            self.ordered = order_now(memory)
        self.placements = <Placement*>allocate(room + 1, sizeof(Placement))

    def __dealloc__(self):
        PyMem_Free(self.placements)

    def add(
        self, LoopNest nest not None, uint64_t local_addr, uint32_t lkey, uint64_t remote_addr,
        uint32_t rkey,
    ):
        if len(self.nests) == self.room:
            raise IndexError("no room for another loop nest")
        self.placements[len(self.nests)] = Placement(local_addr, remote_addr, lkey, rkey)
        self.nests.append(nest)

    cdef inline bint is_done(self) noexcept:
        return self.current == len(self.nests)

    cdef plan_batch(self, Work work):
        cdef Py_ssize_t runs = RUNS_PER_BATCH, first
        add_slice(work, self.memory[:0])  # for its checks, and to hold the memory
        work.count = 0
        if work.opcode == abi.IBV_WR_RDMA_READ:
            work.request_bytes = BYTES_PER_READ
        if self.ordered is not None:
            work.hold_buffer(self.ordered)
        if self.lease.serial:
            use_lease(work, self.lease)
        while runs and work.nbytes < BYTES_PER_BATCH and not self.is_done():
            first = work.count
            runs -= self.expand(work, runs, BYTES_PER_BATCH)
            if needs_own_pin(work, self.memory):
                pin_pieces(work, first, self.memory)
                if len(work.spans) == BUFFERS_PER_TURN:
                    return

    cdef Py_ssize_t expand(self, Work work, Py_ssize_t most, uint64_t longest) except -1:
        """Add up to `most` runs of the current nest's innermost loop, and return how many.

        Of a run that is over `longest`, it adds the next part. Such a run must be over a batch too.
        """
        cdef LoopNest nest = <LoopNest>self.nests[self.current]
        cdef Placement at = self.placements[self.current]
        cdef int level, inner = nest.depth - 1
        cdef Loop* loop
        cdef uint64_t step, start = self.steps[inner]
        cdef uint64_t nbytes = min(nest.nbytes - self.offset, longest)
        at.local_addr += self.offset
        at.remote_addr += self.offset
        for level in range(inner):
            loop = &nest.loops[level]
            at.local_addr += step_of(loop.local_pages, self.steps[level]) * loop.local_stride
            at.remote_addr += step_of(loop.remote_pages, self.steps[level]) * loop.remote_stride
        loop = &nest.loops[inner]
        cdef uint64_t count = min(
            loop.count - start, <uint64_t>most, BYTES_PER_BATCH // nest.nbytes + 1
        )
        if work.count + <Py_ssize_t>count > work.room:
            work.reserve(min(max(2 * work.room, work.count + <Py_ssize_t>count), RUNS_PER_BATCH))
        for step in range(start, start + count):
            add_run(
                work, at.local_addr + step_of(loop.local_pages, step) * loop.local_stride, at.lkey,
                at.remote_addr + step_of(loop.remote_pages, step) * loop.remote_stride, at.rkey,
                nbytes,
            )
        work.nbytes += count * nbytes
        self.offset = (self.offset + nbytes) % nest.nbytes
        if self.offset:
            return count
        self.steps[inner] += count
        level = inner
        while level >= 0 and self.steps[level] == nest.loops[level].count:
            self.steps[level] = 0
            level -= 1
            if level >= 0:
                self.steps[level] += 1
        self.current += level < 0
        return count


cdef inline void add_run(
    Work work, uint64_t addr, uint32_t lkey, uint64_t remote_addr, uint32_t rkey, uint64_t nbytes
) noexcept:
    """Merge it with the last piece if adjacent on both sides; gather it if only on the peer's."""
    cdef Piece* last
    cdef bint continues = False
    if work.count:
        last = &work.pieces[work.count - 1]
        continues = last.remote_addr + last.length == remote_addr and last.rkey == rkey
        if continues and last.addr + last.length == addr and last.lkey == lkey:
            last.length += nbytes
            return
    work.pieces[work.count] = Piece(
        addr, nbytes, remote_addr, lkey, rkey, 0, False, continues, False
    )
    work.count += 1


cdef pin_pieces(Work work, Py_ssize_t first, Memory memory):
    """Cover the pieces from `first` on, and the one before, which may have grown.

    Pieces that share an lkey are in one registration, so one span may cover them all.
    """
    cdef Py_ssize_t i
    cdef Piece* piece
    for i in range(max(first - 1, 0), work.count):
        piece = &work.pieces[i]
        piece.span = work.cover(piece.lkey, memory, piece.addr, piece.length)


async def transfer_strided(QueuePair qp, int opcode, Strided strided):
    cdef Work work
    while True:
        work = new_work(qp, opcode, None)
        strided.plan_batch(work)
        await work
        if strided.is_done():
            return
        await new_checkpoint(qp.reactor)  # a fast NIC may have finished without a wait


def next_turn(Reactor reactor not None):
    """Await this to let the loop turn once."""
    return new_checkpoint(reactor)
