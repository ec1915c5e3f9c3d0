# The send queue: work waits in line for slots, becomes requests, and is retired in order.

cdef enum:
    MAX_SGES = 4
    MAX_CHAIN = 64
    FIRST_CHAIN = 4  # a quiet QP never needs room for more
    # When many tasks post in one turn, the NIC starts on this many while the others still run.
    EARLY_CHAIN = 24

cdef struct Request:
    abi.ibv_send_wr wr
    abi.ibv_sge sges[MAX_SGES]


cdef void* allocate(size_t count, size_t size) except NULL:
    cdef void* memory = PyMem_Calloc(count, size)
    if memory == NULL:
        raise MemoryError
    return memory


@cython.final
cdef class SendQueue:
    cdef QueuePair qp
    cdef CompletionQueue cq
    cdef WaitQueue backlog
    cdef dict parked  # on a datagram QP, the sends that wait for each address handle; else None
    cdef int sges, read_sges
    cdef uint64_t depth, max_message, max_inline, copy_limit

    # A request's slot is its sequence number, masked; so is the end of its part of the staging.
    cdef list works
    cdef uint64_t* staging_ends
    cdef uint64_t mask, retired, built
    cdef uint64_t reads_end  # the sequence number after the last read's

    # Requests built since the last doorbell.
    cdef Request* chain
    cdef int chain_length, chain_room, longest_chain
    cdef bint doorbell_is_due

    # Small unregistered buffers are copied to a ring, which empties in the order that it fills.
    cdef uint64_t staging, staging_size, staged, unstaged
    cdef uint32_t staging_lkey

    cdef uint64_t doorbells, slot_waits
    cdef uint64_t operations[8]  # by opcode
    cdef uint64_t nbytes[8]

    def __init__(
        self, QueuePair qp, CompletionQueue cq, capacity, read_sges, max_message, staging,
        staging_size, lkey,
    ):
        self.qp, self.cq = qp, cq
        self.backlog = WaitQueue(qp.reactor)
        self.parked = {} if qp.driver_qp.is_datagram else None
        self.depth = capacity.send_depth
        self.sges = min(capacity.send_sges, MAX_SGES)
        self.read_sges = min(read_sges, self.sges)
        self.max_inline = capacity.inline
        self.max_message = min(max_message, 1 << 31)
        self.mask = (1 << (capacity.send_depth - 1).bit_length()) - 1
        self.works = [None] * <Py_ssize_t>(self.mask + 1)
        self.staging_ends = <uint64_t*>allocate(self.mask + 1, sizeof(uint64_t))
        # Half the queue at most, so that the NIC works on one chain while we refill the other.
        self.longest_chain = max(1, min(<int>self.depth // 2, <int>MAX_CHAIN))
        self.chain_room = min(self.longest_chain, <int>FIRST_CHAIN)
        self.chain = <Request*>allocate(self.chain_room, sizeof(Request))
        self.staging, self.staging_size, self.staging_lkey = staging, staging_size, lkey
        self.copy_limit = min(self.staging_size // MAX_SGES, self.max_message)

    def __dealloc__(self):
        PyMem_Free(self.staging_ends)
        PyMem_Free(self.chain)

    cdef inline bint is_idle(self) noexcept:
        return self.retired == self.built and self.backlog.first is None and not self.parked

    cdef inline bint ends_with_a_read(self) noexcept:
        """Or has had no request at all."""
        return self.reads_end == self.built and self.backlog.first is None

    cdef inline submit(self, Work work):
        if not work.is_claimed:
            work.claim()
        if self.qp.error is None and self.backlog.first is None and self.build_all(work):
            self.finish_posting(work)
            return
        if self.qp.error is not None:  # also if a finalizer or an iterator has closed the QP
            work.leave_line()
            work.fail_unposted()
            return
        if work.line is None:
            self.backlog.append(work)
        else:
            self.fill()
        if work.line is not None:
            self.slot_waits += 1

    cdef advance(self):
        """Something has left the queue or the line: let the next work in."""
        if self.qp.error is None:
            self.fill()
            self.ring_soon()
        if self.qp.is_closing:
            self.qp.note_progress()

    cdef fill(self):
        cdef Work work
        while self.backlog.first is not None:
            work = <Work>self.backlog.first
            if work.is_preparing or not self.build_all(work):
                return
            self.backlog.remove(work)
            self.finish_posting(work)

    cdef inline bint build_all(self, Work work) except -1:
        """Make as many of its requests as there is room for. True if that was all."""
        cdef bint has_built = False
        while work.next_piece < work.count:
            if self.chain_length == self.chain_room and not self.grow_chain():
                self.ring()
                if self.qp.error is not None:
                    return False
            if self.built - self.retired == self.depth or not self.build(work):
                break
            has_built = True
        # Signal the end of each work, so that none waits on the fate of a later one.
        if has_built and self.chain_length:
            self.chain[self.chain_length - 1].wr.send_flags |= abi.IBV_SEND_SIGNALED
        return work.next_piece == work.count

    cdef bint grow_chain(self) noexcept:
        """Make room for the longest chain. False if there is that already, or no memory."""
        if self.chain_room == self.longest_chain:
            return False
        cdef Request* chain = <Request*>PyMem_Calloc(self.longest_chain, sizeof(Request))
        if chain == NULL:
            return False
        for i in range(self.chain_length):
            chain[i] = self.chain[i]
            chain[i].wr.next, chain[i].wr.sg_list = &chain[i + 1].wr, chain[i].sges
        PyMem_Free(self.chain)
        self.chain, self.chain_room = chain, self.longest_chain
        return True

    cdef inline finish_posting(self, Work work):
        self.operations[work.opcode] += 1
        self.nbytes[work.opcode] += work.nbytes
        if not work.is_zero_copy:
            work.drop_memory()
        work.settle()  # only work with nothing to post ends here

    cdef inline bint can_stage(self, uint64_t size) noexcept:
        cdef uint64_t to_end = self.staging_size - self.staged % self.staging_size
        if size > to_end and self.staged != self.unstaged:
            size += to_end
        return self.staged + size - self.unstaged <= self.staging_size

    cdef inline uint64_t stage(self, uint64_t size) noexcept:
        """Take a stretch that `can_stage` has allowed, and give its address."""
        cdef uint64_t offset = self.staged % self.staging_size
        if size > self.staging_size - offset:
            if self.staged == self.unstaged:
                self.unstaged += self.staging_size - offset
            self.staged += self.staging_size - offset
            offset = 0
        self.staged += size
        return self.staging + offset

    cdef inline bint can_stage_now(self, uint64_t requests, uint64_t size) noexcept:
        """The staging area empties in order, so only what is built at once may take from it."""
        return (
            self.backlog.first is None
            and self.built - self.retired + requests <= self.depth
            and self.can_stage(aligned(size))
        )

    cdef inline bint has_block(self) except -1:
        """A staging area that is too small for a window of narrow frames makes the pool grow."""
        if self.staging_size < BLOCK_SIZE:
            return self.qp.blocks.has_or_asks_for(1)
        return self.qp.blocks.has(1)

    cdef char* make_room(self, Work work, uint64_t size) except? NULL:
        """Give a send that is about to be submitted `size` registered bytes, or return NULL."""
        cdef Piece* piece
        cdef Block block
        if size > self.max_message:
            return NULL
        if self.can_stage_now(1, size):
            piece = work.add_piece(self.stage(aligned(size)), size)
            piece.lkey = self.staging_lkey
        elif self.max_inline < size <= BLOCK_SIZE and self.has_block():
            work.held = block = self.qp.blocks.take()
            work.is_zero_copy = True
            piece = work.add_piece(block.place.addr, size)
            piece.lkey = block.place.lkey
        else:
            return NULL
        return <char*>piece.addr

    cdef int fill_empty_entry(self, abi.ibv_sge* entry) noexcept:
        """Prepare a request that has no data, and give its number of entries.

        irdma and erdma use the first entry even if there are none. With none, siw refuses a receive
        and reads into what its slot last held. Some RoCE NICs take a length of 0 for 2 GiB.
        """
        entry[0] = abi.ibv_sge(self.staging, 0, self.staging_lkey)
        return 1 if self.qp.is_iwarp else 0

    cdef bint build(self, Work work) except -1:
        """Make the work's next request; False if the staging area has no room for it."""
        cdef Request* request = &self.chain[self.chain_length]
        cdef abi.ibv_send_wr* wr = &request.wr
        cdef Piece* first = &work.pieces[work.next_piece]
        cdef Piece* piece = first
        cdef Piece* end = work.pieces + work.count
        cdef uint64_t offset = work.next_offset
        cdef uint64_t total = 0, to_stage = 0, length, copy
        cdef uint64_t longest = min(work.request_bytes or self.max_message, self.max_message)
        cdef bint is_opaque = work.opcode == abi.IBV_WR_RDMA_READ
        cdef bint staged[MAX_SGES]
        cdef int most = self.read_sges if work.opcode == abi.IBV_WR_RDMA_READ else self.sges
        cdef int count = 0, i

        while True:
            length = min(piece.length - offset, longest - total)
            if length:  # some NICs read an empty entry as one of 2 GiB
                request.sges[count] = abi.ibv_sge(piece.addr + offset, length, piece.lkey)
                staged[count] = piece.staged
                to_stage += aligned(length) if piece.staged else 0
                is_opaque |= piece.opaque
                total += length
                count += 1
            offset += length
            if offset < piece.length:
                break
            offset = 0
            piece += 1
            if piece == end or not piece.joined or count == most:
                break

        if to_stage:
            if not self.can_stage(to_stage):
                return False
            copy = self.stage(to_stage)
            for i in range(count):
                if staged[i]:
                    memcpy(<void*>copy, <void*>request.sges[i].addr, request.sges[i].length)
                    request.sges[i].addr = copy
                    request.sges[i].lkey = self.staging_lkey
                    copy += aligned(request.sges[i].length)

        wr.wr_id = self.qp.wr_id_base | (self.built & SEQUENCE_MASK)
        wr.next = &request[1].wr
        wr.sg_list = request.sges
        wr.num_sge = count if count else self.fill_empty_entry(request.sges)
        wr.opcode = work.opcode
        wr.send_flags = abi.IBV_SEND_INLINE if 0 < total <= self.max_inline and not is_opaque else 0
        if work.opcode == abi.IBV_WR_RDMA_READ:
            self.reads_end = self.built + 1
        elif self.qp.is_iwarp and self.reads_end > self.retired:
            # Else siw completes it before an earlier read, which we would then take as done.
            wr.send_flags |= abi.IBV_SEND_FENCE
        if work.opcode >= abi.IBV_WR_ATOMIC_CMP_AND_SWP:
            wr.wr.atomic.remote_addr, wr.wr.atomic.rkey = first.remote_addr, first.rkey
            wr.wr.atomic.compare_add, wr.wr.atomic.swap = work.operand, work.swap
            first.addr = request.sges[0].addr  # where the old value will land
        elif self.parked is not None:
            wr.wr.ud.ah = <abi.ibv_ah*>work.ah
            wr.wr.ud.remote_qpn, wr.wr.ud.remote_qkey = work.remote_qp_num, work.remote_qkey
        else:
            wr.wr.rdma.remote_addr = first.remote_addr + work.next_offset
            wr.wr.rdma.rkey = first.rkey
        if work.has_imm and piece == end:
            wr.opcode += 1  # each opcode with an immediate follows its plain twin
            wr.imm_data = htonl(work.imm)

        work.next_piece = piece - work.pieces
        work.next_offset = offset
        work.outstanding += 1
        self.works[self.built & self.mask] = work
        self.staging_ends[self.built & self.mask] = self.staged
        self.built += 1
        self.chain_length += 1
        return True

    cdef inline ring_soon(self):
        if self.chain_length and not self.doorbell_is_due:
            self.doorbell_is_due = True
            self.qp.reactor.doorbells.append(self)
            self.qp.reactor.schedule()

    cdef inline bint ring_now_or_soon(self) except -1:
        """Ring at once for an idle NIC; else once for much of what is posted in this turn."""
        if (
            self.built - self.retired == <uint64_t>self.chain_length
            and not self.doorbell_is_due
            and not self.qp.reactor.left_to_resume
        ):
            self.ring()
            return True
        if self.chain_length >= EARLY_CHAIN:
            self.ring()
        self.ring_soon()
        return False

    cdef ring(self):
        if not self.chain_length or self.qp.driver_qp is None:
            return
        cdef abi.ibv_send_wr* last = &self.chain[self.chain_length - 1].wr
        last.next = NULL
        last.send_flags |= abi.IBV_SEND_SIGNALED
        self.chain_length = 0
        self.doorbells += 1
        cdef int error = self.qp.driver_qp.c_post_send(&self.chain[0].wr)
        if error:
            self.qp.fail_to_post("ibv_post_send", error)

    cdef complete(self, abi.ibv_wc* entry):
        """Retire a request, and the unsignaled ones before it, which succeeded."""
        cdef uint64_t last = self.retired + ((entry.wr_id - self.retired) & SEQUENCE_MASK)
        cdef Work work
        if last >= self.built - self.chain_length:
            return
        if entry.status != abi.IBV_WC_SUCCESS:
            work = <Work>self.works[last & self.mask]
            work.has_failed = True
            self.qp.fail_with_status(OPERATION_NAMES[work.opcode], entry)
        while self.retired <= last and self.retired < self.built:
            self.retire()
        if self.backlog.first is not None or self.qp.is_closing:
            self.advance()

    cdef inline retire(self):
        """Rule 4: copy the result out, free the slot, and only then publish."""
        cdef uint64_t slot = self.retired & self.mask
        cdef Work work = <Work>self.works[slot]
        if work.opcode >= abi.IBV_WR_ATOMIC_CMP_AND_SWP and not work.has_failed:
            work.old_value = (<uint64_t*>work.pieces[0].addr)[0]
        self.works[slot] = None
        self.unstaged = max(self.unstaged, self.staging_ends[slot])
        self.retired += 1
        work.outstanding -= 1
        work.settle()

    cdef fail_unposted(self):
        cdef Work work
        if self.parked:
            self.parked.clear()
        while self.chain_length:
            self.chain_length -= 1
            self.built -= 1
            work = <Work>self.works[self.built & self.mask]
            self.works[self.built & self.mask] = None
            work.outstanding -= 1
            work.fail_unposted()
        while self.backlog.first is not None:
            work = <Work>self.backlog.first
            self.backlog.remove(work)
            work.fail_unposted()

    cdef fail_posted(self):
        while self.retired < self.built:
            (<Work>self.works[self.retired & self.mask]).has_failed = True
            self.retire()

    cdef list unfinished(self):
        cdef list works = [work for work in self.works if work is not None]
        cdef Waiter waiting = self.backlog.first
        while waiting is not None:
            works.append(waiting)
            waiting = waiting.behind
        return works


cdef inline uint64_t aligned(uint64_t size) noexcept:
    return (size + 7) & ~<uint64_t>7


cdef dict OPERATION_NAMES = {
    abi.IBV_WR_SEND: "a send",
    abi.IBV_WR_RDMA_WRITE: "a write",
    abi.IBV_WR_RDMA_READ: "a read",
    abi.IBV_WR_ATOMIC_CMP_AND_SWP: "compare_swap",
    abi.IBV_WR_ATOMIC_FETCH_AND_ADD: "fetch_add",
}
