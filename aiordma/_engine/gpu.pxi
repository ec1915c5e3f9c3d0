# Work on CUDA memory. It is planned as any other, with the GPU's addresses in its pieces. It then
# waits for the caller's kernels, and is either posted as it is, or staged: cut into chunks, each of
# which is a work of its own on pinned host memory. The core's `GpuCopier` makes the CUDA calls.

cdef enum:
    PIECES_PER_CHUNK = 4096

ctypedef int (*CudaCopy)(uint64_t, uint64_t, size_t, void*) noexcept nogil


@cython.boundscheck(False)
def enqueue_copies(size_t function, const uint64_t[::1] triples, size_t stream):
    """Call a `cuMemcpy...Async` for each target, source and size. Gives the first error, or 0."""
    cdef Py_ssize_t i = 0
    cdef int result = 0
    with nogil:
        while i + 3 <= triples.shape[0] and not result:
            result = (<CudaCopy>function)(triples[i], triples[i + 1], triples[i + 2], <void*>stream)
            i += 3
    return result


cdef class OnGpu:
    """The base of the core's `GpuMemory`, by which the engine knows one."""


@cython.final
cdef class Ordered:
    """A work that holds this waits for its `Order`, which was taken when a longer call began."""

    cdef object order


cdef Ordered order_now(Memory memory):
    cdef Ordered ordered = Ordered.__new__(Ordered)
    ordered.order = memory._gpu.order()
    return ordered


def gpu_memory_of(RegionSlice part not None):
    """The `GpuMemory` of its region, or None."""
    return part.memory()._gpu


def is_writable(RegionSlice part not None):
    return part.memory().writable


cpdef bint is_on_gpu(value) except -1:
    """Whether it is a CUDA tensor, or a slice of a region of one."""
    kind = type(value)
    if kind is bytes or kind is memoryview or kind is bytearray:
        return False
    if isinstance(value, RegionSlice):
        return (<RegionSlice>value).memory()._gpu is not None
    if kind is getattr(sys.modules.get("numpy"), "ndarray", None):
        return False
    return isinstance(value, OnGpu) or (hasattr(kind, "__dlpack__") and is_cuda_tensor(value))


def any_on_gpu(values):
    for value in values:
        if is_on_gpu(value):
            return True
    return False


cdef mark_for_gpu(Work work):
    work.has_gpu = True
    if work.spans is None:
        work.spans = []  # so that awaiting it takes the slow way


cdef Piece* add_gpu_tensor(Work work, tensor) except NULL:
    most = work.most_bytes - work.nbytes if work.nbytes < work.most_bytes else 0
    buffer = work.qp.domain.pins.copier.buffer_of(tensor, work.writes_locally(), most)
    cdef Piece* piece = work.add_piece(buffer.addr, len(buffer))
    if piece.length:
        piece.opaque = work.is_zero_copy = work.exposes_memory = True
        work.hold_buffer(buffer)
        mark_for_gpu(work)
    return piece


cdef Work copy_of_pieces(Work source, Work target):
    target.reserve(source.count)
    memcpy(target.pieces, source.pieces, source.count * sizeof(Piece))
    target.count = source.count
    return target


@cython.final
cdef class GpuWork:
    """What a work on CUDA memory needs besides itself."""

    cdef Work work  # its `next_piece` and `next_offset` say how far staging has come
    cdef object pins, copier, order
    cdef list regions, memories  # all its regions; and the `GpuMemory` of those and of its tensors
    cdef list loans
    cdef bint fills, has_lost_region
    cdef uint64_t staged_bytes

    # The ranges that are staged.
    cdef const uint64_t[::1] starts, ends
    cdef list gpus

    # For posted work.
    cdef object host, job

    def __init__(self, Work work):
        cdef dict regions = {}, is_staged = {}
        cdef Py_ssize_t i
        self.work, self.fills = work, work.writes_locally()
        self.pins = work.qp.domain.pins
        self.copier = self.pins.copier
        for thing in (work.region, work.held, *(work.also_held or ())):
            if isinstance(thing, Memory):
                regions[thing] = None
                if (gpu := (<Memory>thing)._gpu) is not None:
                    is_staged[gpu] = gpu.why_staged is not None or needs_own_pin(work, thing)
            elif isinstance(thing, OnGpu):
                is_staged[thing] = True
            elif type(thing) is Ordered:
                self.order = (<Ordered>thing).order
        self.regions, self.memories = list(regions), list(is_staged)
        if self.order is None:
            self.order = self.copier.order_of(self.memories)
        staged = [memory for memory in is_staged if is_staged[memory]]
        self.starts, self.ends, self.gpus = self.copier.table_of(staged)
        for i in range(work.count):
            work.pieces[i].opaque |= not work.pieces[i].staged
        if staged:
            self.drop_staged_spans()
            self.count_staged_bytes()

    cdef gpu_at(self, uint64_t addr, uint64_t* length):
        """The GPU from which `addr` is staged, or None. Cuts `length` to where that changes."""
        cdef Py_ssize_t low = 0, high = len(self.gpus), middle
        while low < high:
            middle = (low + high) // 2
            if self.ends[middle] > addr:
                high = middle
            else:
                low = middle + 1
        if low == len(self.gpus) or not length[0]:
            return None
        if addr < self.starts[low]:
            length[0] = min(length[0], self.starts[low] - addr)
            return None
        length[0] = min(length[0], self.ends[low] - addr)
        return self.gpus[low]

    cdef count_staged_bytes(self):
        cdef uint64_t addr, end, length
        cdef Py_ssize_t i
        for i in range(self.work.count):
            addr = self.work.pieces[i].addr
            end = addr + self.work.pieces[i].length
            while addr < end:
                length = end - addr
                if self.gpu_at(addr, &length) is not None:
                    self.staged_bytes += length
                addr += length

    cdef drop_staged_spans(self):
        """An iWARP read has planned to pin its region again. GPU memory is staged instead."""
        cdef Work work = self.work
        cdef list kept = [], numbers = [0]
        cdef uint64_t length
        cdef Py_ssize_t i
        for span in work.spans:
            length = 1
            if self.gpu_at(span[0], &length) is None:
                kept.append(span)
                numbers.append(len(kept))
            else:
                numbers.append(0)
        if len(kept) < len(work.spans):
            work.spans = kept
            for i in range(work.count):
                work.pieces[i].span = numbers[work.pieces[i].span]

    cdef dict cut_chunk(self, Work chunk, uint64_t host, uint64_t room, uint32_t lkey, int span):
        """Move the next pieces to `chunk`, with the staged ones at `host`. Gives their copies."""
        cdef Work work = self.work
        cdef dict copies = {}
        cdef uint64_t end = host + room
        cdef uint64_t triple[3]
        cdef Piece piece
        cdef bint follows_staged = False
        cdef Py_ssize_t last = min(work.count, work.next_piece + PIECES_PER_CHUNK)
        while work.next_piece < last:
            piece = work.pieces[work.next_piece]
            piece.addr += work.next_offset
            piece.remote_addr += work.next_offset
            piece.length -= work.next_offset
            piece.joined = chunk.count and (piece.joined or work.next_offset)
            gpu = self.gpu_at(piece.addr, &piece.length)
            if gpu is not None:
                if host == end:
                    break
                piece.length = min(piece.length, end - host)
                triple[0] = piece.addr if self.fills else host
                triple[1] = host if self.fills else piece.addr
                triple[2] = piece.length
                if gpu not in copies:
                    copies[gpu] = array.array("Q")
                copies[gpu].frombytes((<char*>triple)[:sizeof(triple)])
                piece.addr, piece.lkey, piece.span = host, lkey, span
                host += piece.length
            if gpu is not None and follows_staged and piece.joined:
                chunk.pieces[chunk.count - 1].length += piece.length
                chunk.nbytes += piece.length
            else:
                chunk.add_piece(0, piece.length)[0] = piece
            follows_staged = gpu is not None
            work.next_offset += piece.length
            if work.next_offset == work.pieces[work.next_piece].length:
                work.next_piece, work.next_offset = work.next_piece + 1, 0
        return copies

    cdef flush(self):
        if self.fills:
            for memory in self.memories:
                memory.flush()

    # A call that is awaited.

    async def run(self):
        cdef Work work = self.work
        self.loans = []
        try:
            self.step_aside()
            await self.order.wait(self.pins.workers)
            self.check()
            if self.staged_bytes:
                await self.run_staged()
            else:
                await self.run_direct()
        finally:
            if not work.is_done:
                work.interrupted()
            for loan in self.loans:
                loan.release()
            self.flush()
            self.copier.trim(self.memories)

    cdef step_aside(self):
        """Wait in a line of its own, as the QP's keepalives and replies must not wait for kernels.

        In a line, the work holds its regions, and the end of a lease reaches it.
        """
        cdef Work work = self.work
        if work.line is not None:
            work.leave_line()
            work.qp.sends.advance()
        if not work.is_claimed:
            work.claim()
        WaitQueue(work.reactor).append(work)
        for region in self.regions:
            self.loans.append(Loan(region, self._on_region_closed))

    def _on_region_closed(self):
        self.has_lost_region = True

    cdef check(self):
        """After a wait: raise if the work may not go on."""
        cdef QueuePair qp = self.work.qp
        self.work.end()
        if qp.error is not None or qp.is_closing:
            raise qp.refusal()
        if self.has_lost_region:
            raise ClosedError("the region was closed while work used it. Await the work first.")

    async def run_direct(self):
        cdef Work work = self.work
        work.leave_line()
        work.is_preparing = True
        work.qp.sends.backlog.append(work)
        work.has_gpu = False
        work.spans = work.spans or None
        await work

    async def run_staged(self):
        """While the NIC moves the chunk in one half of a host buffer, CUDA copies the other."""
        cdef Work work = self.work
        cdef uint64_t room = self.staged_bytes
        if work.opcode != abi.IBV_WR_SEND:  # a message is one request
            room = min(room, self.copier.chunk_bytes(self.pins.context.locked_memory_limit()))
        is_whole = room == self.staged_bytes and work.count <= PIECES_PER_CHUNK
        size = room if is_whole else 2 * room
        host = await self.copier.host_buffer(self.gpus[0], size)
        self.check()
        spans = [*work.spans, (host.addr, size, host)]
        pin = await self.pins.for_work(spans, self.fills, self.fills)
        posted = collections.deque()
        may_wait = True
        try:
            work.take_pin(pin)
            work.pin = None  # the end of a lease finishes the work, but not at once its chunks
            await self.move_chunks(posted, host.addr, room, pin.lkeys[-1])
        except (GeneratorExit, KeyboardInterrupt):
            may_wait = False
            raise
        except BaseException:
            await cancel_transfers([transfer for transfer, _ in posted])
            raise
        finally:
            for transfer, _ in posted:
                transfer.abort()
            if may_wait:
                await pin.destroy().wait(shield=True)
            else:
                pin.destroy_now()
        work.leave_line()
        work.settle()

    async def move_chunks(self, posted, uint64_t host, uint64_t room, uint32_t lkey):
        cdef Work work = self.work, chunk
        cdef int half = 0
        while work.next_piece < work.count:
            if len(posted) == 2:
                await self.finish_oldest(posted)
            self.check()
            chunk = new_work(work.qp, work.opcode, None)
            copies = self.cut_chunk(chunk, host + half * room, room, lkey, 0)
            half ^= 1
            if not self.fills:
                await self.copier.copy(copies, False)
                self.check()
            posted.append((self.post(chunk), copies))
        while posted:
            await self.finish_oldest(posted)

    cdef Transfer post(self, Work chunk):
        cdef Work work = self.work
        cdef Transfer transfer = Transfer.__new__(Transfer)
        transfer.work = chunk
        chunk.has_imm, chunk.imm = work.has_imm and work.next_piece == work.count, work.imm
        chunk.is_zero_copy = chunk.exposes_memory = True
        chunk.lease_slots = work.lease_slots
        chunk.held = work.held, work.also_held
        for region in self.regions:
            chunk.hold_region(region)
        chunk.watchers = WaitQueue(work.reactor, work.qp.sends.cq)
        post_now(chunk)
        return transfer

    async def finish_oldest(self, posted):
        cdef Transfer transfer
        transfer, copies = posted[0]
        while not transfer.work.is_done:
            await transfer.wait()
        transfer.work.end()
        posted.popleft()
        if self.fills:
            await self.copier.copy(copies, True)

    # `post_send` and `post_recv`, which cannot wait, and so block.

    cdef prepare_now(self):
        cdef Work work = self.work, staged
        self.order.block()
        if self.staged_bytes:
            self.host = self.copier.host_buffer_now(self.gpus[0], self.staged_bytes)
            span = work.add_span(self.host.addr, self.staged_bytes, self.host)
            self.work = copy_of_pieces(work, Work.__new__(Work))
            staged = Work.__new__(Work)
            copies = self.cut_chunk(staged, self.host.addr, self.staged_bytes, 0, span)
            copy_of_pieces(staged, work)
            if not self.fills:
                self.copier.copy_now(copies, False)
        work.spans = work.spans or None

    async def finish_posted(self, uint64_t nbytes):
        """Make the first `nbytes` of a receive visible on the GPU, once for all who await it."""
        cdef Work work = self.work
        cdef Py_ssize_t i
        self.flush()
        if self.fills and self.host is not None and self.job is None:
            for i in range(work.count):
                work.pieces[i].length = min(work.pieces[i].length, nbytes)
                nbytes -= work.pieces[i].length
            work.next_piece = 0
            copies = self.cut_chunk(Work.__new__(Work), self.host.addr, self.staged_bytes, 0, 0)
            self.job = self.copier.start_copy(copies, (self.host, self.memories))
        self.host, self.memories = None, []
        if self.job is not None:
            await self.job.wait(shield=True)
            if self.job.error is not None:
                raise copy.copy(self.job.error)


async def run_on_gpu(Work work):
    try:
        await GpuWork(work).run()
    except BaseException:
        if work.is_claimed and not work.is_done:  # a long list is in line before it comes here
            work.interrupted()
        raise
