# The receive queue: a ring of our own buffers, or the user's. Both complete in posting order.
# On an SRQ it only counts the messages that its `SrqMember` holds.

cdef struct Arrival:
    uint32_t nbytes
    uint32_t imm
    bint has_imm
    bint is_write

# What a completion says of a datagram's sender.
cdef struct Origin:
    uint32_t qp_num
    uint32_t lid
    bint has_grh


@cython.final
cdef class RecvQueue:
    cdef QueuePair qp
    cdef CompletionQueue cq
    cdef int sges
    cdef uint64_t depth
    cdef uint64_t taken, arrived, completed, posted  # rising; `completed` counts failures too
    cdef list works                                  # the user's receives; None with a ring
    cdef Arrival* arrivals
    cdef Origin* origins                             # beside those, on a datagram QP; else NULL
    cdef uint64_t ring, slot_size
    cdef uint32_t ring_lkey
    cdef WaitQueue receivers
    cdef uint64_t nbytes
    cdef SrqMember member  # on an SRQ, which counts as one posted receive; else None

    # Widening: from `first_wide` on, each receive goes to a block in place of the ring's slot.
    cdef list blocks
    cdef uint64_t first_wide
    cdef object on_wide  # not None while widening

    def __init__(self, QueuePair qp, CompletionQueue cq, capacity, ring, slot_size, lkey, member):
        self.qp, self.cq = qp, cq
        self.depth = capacity.recv_depth
        self.sges = min(capacity.recv_sges, MAX_SGES)
        self.receivers = WaitQueue(qp.reactor, cq)
        self.ring, self.ring_lkey = ring, lkey
        if member is not None:
            self.member, self.slot_size, self.posted = member, slot_size, 1
            self.member.qp = qp
            self.arrivals = <Arrival*>allocate(1, sizeof(Arrival))
        elif slot_size is None:
            self.works = [None] * <Py_ssize_t>self.depth
        else:
            self.arrivals = <Arrival*>allocate(self.depth, sizeof(Arrival))
            self.slot_size = slot_size
        if qp.driver_qp.is_datagram:
            self.origins = <Origin*>allocate(self.depth, sizeof(Origin))

    def __dealloc__(self):
        PyMem_Free(self.arrivals)
        PyMem_Free(self.origins)

    cdef post(self, abi.ibv_sge* sges, int count):
        if not count:
            count = self.qp.sends.fill_empty_entry(sges)
        cdef abi.ibv_recv_wr wr = abi.ibv_recv_wr(
            self.qp.wr_id_base | RECV_BIT | (self.posted & SEQUENCE_MASK), NULL, sges, count
        )
        self.posted += 1
        cdef int error = self.qp.driver_qp.c_post_recv(&wr)
        if error:
            self.qp.fail_to_post("ibv_post_recv", error)

    cdef inline abi.ibv_sge slot_at(self, uint64_t sequence) noexcept:
        cdef uint64_t index = sequence % self.depth
        cdef FreeBlock place
        if self.blocks is None or sequence < self.first_wide:
            return abi.ibv_sge(self.ring + index * self.slot_size, self.slot_size, self.ring_lkey)
        place = (<Block>self.blocks[index]).place
        return abi.ibv_sge(place.addr, BLOCK_SIZE, place.lkey)

    cdef refill(self):
        cdef abi.ibv_sge sge
        if self.member is not None:
            return
        while self.posted - self.taken < self.depth and self.qp.error is None:
            sge = self.slot_at(self.posted)
            self.post(&sge, 1 if sge.length else 0)

    cdef go_on_widening(self):
        """Take the blocks; then, once all narrow receives are consumed, call `on_wide`."""
        cdef BlockPool pool = self.qp.blocks
        if self.blocks is None:
            if pool.has_or_asks_for(self.depth):
                self.blocks = [pool.take() for _ in range(self.depth)]
                self.first_wide = self.posted
        elif self.taken >= self.first_wide:
            on_wide, self.on_wide = self.on_wide, None
            on_wide(BLOCK_SIZE)

    cdef post_work(self, Work work):
        cdef abi.ibv_sge sges[MAX_SGES]
        cdef int count = 0
        work.claim()
        if self.qp.error is not None:
            work.fail_unposted()
            return
        for i in range(work.count):
            if work.pieces[i].length:
                sges[count] = abi.ibv_sge(
                    work.pieces[i].addr, work.pieces[i].length, work.pieces[i].lkey
                )
                count += 1
        work.outstanding = 1
        self.works[self.posted % self.depth] = work
        self.post(sges, count)

    cdef complete(self, abi.ibv_wc* entry):
        if (entry.wr_id ^ self.completed) & SEQUENCE_MASK or self.completed == self.posted:
            return
        if entry.status != abi.IBV_WC_SUCCESS:
            self.qp.fail_with_status("a receive", entry)
            if self.completed < self.posted:
                self.fail_oldest()
            return
        cdef Arrival arrival = Arrival(
            entry.byte_len, ntohl(entry.imm_data), entry.wc_flags & abi.IBV_WC_WITH_IMM,
            entry.opcode == abi.IBV_WC_RECV_RDMA_WITH_IMM,
        )
        cdef uint64_t slot = self.completed % self.depth
        cdef Work work
        self.completed += 1
        if self.works is not None:
            self.arrived += 1
            self.nbytes += entry.byte_len
            work = <Work>self.works[slot]
            work.nbytes, work.imm, work.has_imm = arrival.nbytes, arrival.imm, arrival.has_imm
            work.is_write = arrival.is_write
            self.taken += 1
            self.retire(slot)
            return
        self.arrivals[slot] = arrival
        if self.origins != NULL:
            self.origins[slot] = Origin(entry.src_qp, entry.slid, entry.wc_flags & abi.IBV_WC_GRH)
        self.note_arrival(entry.byte_len)

    cdef inline note_arrival(self, uint64_t nbytes):
        self.arrived += 1
        self.nbytes += nbytes
        if self.qp.is_closing:
            self.discard()
        elif self.qp.on_message is not None:
            self.qp.need_delivery()
        else:
            self.receivers.wake_one()

    cdef end_shared(self):
        """Nothing more will come from the SRQ."""
        self.completed = self.posted
        self.qp.note_progress()

    cdef retire(self, uint64_t slot):
        cdef Work work = <Work>self.works[slot]
        self.works[slot] = None
        work.outstanding = 0
        work.settle()

    cdef fail_oldest(self):
        cdef uint64_t slot = self.completed % self.depth
        self.completed += 1
        if self.works is not None:
            (<Work>self.works[slot]).has_failed = True
            self.retire(slot)

    cdef discard(self):
        """Drop what has arrived and repost the slots, so that the peer's last sends can finish."""
        if self.member is not None:
            self.member.unread.clear()
        if self.works is None:
            self.taken = self.arrived
            self.refill()

    cdef inline bint has_ended(self) noexcept:
        return self.qp.error is not None and self.completed == self.posted

    cdef inline bint is_readable(self) noexcept:
        return self.taken < self.arrived or self.qp.is_closing or self.has_ended()

    cdef first_wait(self):
        """What a receiving task awaits before it looks: a wake-up, a checkpoint or nothing."""
        self.qp.reactor.check()
        if self.works is not None:
            raise ValueError("this QP has recv_size=None: use post_recv(), or give a recv_size")
        if self.qp.is_closing:
            raise self.qp.refusal()
        if self.member is not None and self.member.must_hurry():
            return None
        return self.receivers.pace() if self.is_readable() else self.receivers.wait()

    cdef Arrival* peek(self) except NULL:
        if self.qp.is_closing or self.taken == self.arrived:
            # Tasks that were waiting when it failed get that cause, even if it is closed now.
            raise self.qp.failure() if self.qp.failed_before_closing else self.qp.refusal()
        if self.member is not None:
            return self.member.peek(self.arrivals)
        return &self.arrivals[self.taken % self.depth]

    cdef bytes take(self, Arrival* arrival):
        if self.member is not None:
            self.taken += 1
            return (<Message>self.member.unread.popleft()).data
        cdef abi.ibv_sge slot = self.slot_at(self.taken)
        cdef bytes data = PyBytes_FromStringAndSize(
            <char*>slot.addr, 0 if arrival.is_write else min(arrival.nbytes, slot.length)
        )
        self.taken += 1
        self.refill()
        return data

    cdef take_frame(self):
        """The next message. A wide one stays in its block, if another can be posted instead."""
        cdef BlockPool pool = self.qp.blocks
        cdef Block block
        if self.on_wide is not None:
            self.go_on_widening()
        cdef Arrival* arrival = self.peek()
        if (
            arrival.nbytes <= self.slot_size
            or arrival.is_write
            or self.blocks is None
            or self.taken < self.first_wide
            or pool.lent >= MOST_LENT
            or not pool.has_or_asks_for(1)
        ):
            return self.take(arrival)
        block = <Block>self.blocks[self.taken % self.depth]
        self.blocks[self.taken % self.depth] = pool.take()
        frame = block.lend(min(arrival.nbytes, <uint32_t>BLOCK_SIZE))
        self.taken += 1
        self.refill()
        return frame
