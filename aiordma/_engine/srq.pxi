# A shared receive queue: one ring of our own buffers, for any number of QPs.
#
# A message is copied out as it is polled, and its slot is posted again at once. So no QP holds a
# slot, whether it reads or not, and all the CQs together never have more than `depth` receives.
# The wr_id names the SRQ and the slot. The QP comes from `qp_num`, which failures have too.

cdef uint64_t SRQ_TAG = 0xA1E
cdef uint32_t last_srq_token = 0


cdef class SharedRecvQueue:
    cdef DriverSrq driver_srq  # None once it has failed or is closed
    cdef uint32_t token, lkey
    cdef uint64_t ring
    cdef readonly uint64_t depth, slot_size
    cdef set members
    # Receives are numbered from 1 as they are posted.
    cdef uint64_t* numbers  # by slot
    cdef uint64_t posted, completed, newest_completed

    def __init__(self, DriverSrq driver_srq not None, depth, slot_size, memoryview ring, lkey):
        global last_srq_token
        last_srq_token = self.token = (last_srq_token + 1) & TOKEN_MASK
        self.driver_srq = driver_srq
        self.depth, self.slot_size = depth, slot_size
        self.ring, self.lkey = address_of(ring), lkey
        self.members = set()
        self.numbers = <uint64_t*>allocate(self.depth, sizeof(uint64_t))

    def __dealloc__(self):
        PyMem_Free(self.numbers)

    def fill(self):
        for slot in range(self.depth):
            self.post(slot)

    def stop(self):
        """Post no more, and do not touch the ring again."""
        self.driver_srq = None

    def on_failure(self, error):
        """Overridden by the core, which fails the SRQ and its QPs."""

    cdef post(self, uint64_t slot):
        if self.driver_srq is None:
            return
        # Never an empty entry: some NICs take a length of 0 for 2 GiB.
        cdef abi.ibv_sge sge = abi.ibv_sge(
            self.ring + slot * self.slot_size, self.slot_size, self.lkey
        )
        cdef abi.ibv_recv_wr wr = abi.ibv_recv_wr(
            SRQ_TAG << TAG_SHIFT | <uint64_t>self.token << TOKEN_SHIFT | slot, NULL, &sge, 1
        )
        self.posted += 1
        self.numbers[slot] = self.posted
        cdef int error = self.driver_srq.c_post_recv(&wr)
        if error:
            self.on_failure(ConnectionLostError(
                f"ibv_post_srq_recv failed ({os.strerror(error)}): the SRQ has failed, or the "
                "device is gone. Close it and its QPs, and connect again."
            ))

    cdef complete(self, SrqMember member, abi.ibv_wc* entry):
        """`member` is None for what a destroyed QP has left."""
        cdef uint64_t slot = entry.wr_id & SEQUENCE_MASK
        cdef Message message = None
        if self.driver_srq is None:
            return
        self.completed += 1
        self.newest_completed = max(self.newest_completed, self.numbers[slot])
        try:
            if member is not None:
                member.newest_completed = self.numbers[slot]
                if entry.status == abi.IBV_WC_SUCCESS:
                    message = self.copy_out(slot, entry)
        finally:
            self.post(slot)
        if member is None or member.qp is None:
            return
        if message is None:
            member.fail(entry)
        else:
            member.add(message)

    cdef inline Message copy_out(self, uint64_t slot, abi.ibv_wc* entry):
        cdef Message message = Message.__new__(Message)
        message.is_write = entry.opcode == abi.IBV_WC_RECV_RDMA_WITH_IMM
        message.nbytes = entry.byte_len
        if entry.wc_flags & abi.IBV_WC_WITH_IMM:
            message.imm = ntohl(entry.imm_data)
        message.data = PyBytes_FromStringAndSize(
            <char*>self.ring + slot * self.slot_size,
            0 if message.is_write else min(message.nbytes, self.slot_size),
        )
        return message

    @property
    def overtaken(self):
        """Receives older than one that has completed: they are being filled, unpolled, or lost."""
        return self.newest_completed - self.completed

    def recover_lost(self):
        """Post again the receives that ended QPs took and never completed.

        Only for a NIC that takes receives in order. A QP completes them in order too, so none
        holds one older than its newest completion. An idle QP thus puts recovery off.
        """
        cdef uint64_t floor = self.newest_completed, slot
        if floor == self.completed:
            return
        for member in self.members:
            floor = min(floor, (<SrqMember>member).newest_completed)
        for slot in range(self.depth):
            if self.numbers[slot] < floor:
                self.completed += 1
                self.post(slot)


@cython.final
cdef class SrqMember:
    """One QP's place on an SRQ, and its unread messages. It lasts until the NIC's QP is gone."""

    cdef SharedRecvQueue srq
    cdef CompletionQueue cq
    cdef uint32_t qp_num
    cdef QueuePair qp  # None once it takes no more messages
    cdef object unread
    cdef uint64_t newest_completed

    def __init__(self, SharedRecvQueue srq not None, CompletionQueue cq not None, qp_num):
        cq.drain()  # a destroyed QP may have had this number
        self.srq, self.cq, self.qp_num = srq, cq, qp_num
        self.unread = collections.deque()
        self.newest_completed = srq.newest_completed
        srq.members.add(self)
        cq.members[qp_num] = self

    cdef add(self, Message message):
        cdef RecvQueue queue = self.qp.receives
        if queue.has_ended():
            return
        if queue.arrived - queue.taken < queue.depth:
            self.unread.append(message)
            queue.note_arrival(message.nbytes)
            return
        # No NIC can hold back one sender of an SRQ alone. Later messages are dropped too, so that
        # those delivered have no gap.
        qp, self.qp = self.qp, None
        qp.fail(ConnectionLostError(
            f"the peer sent more than recv_depth={queue.depth} messages that were not read, and a "
            "QP on an SRQ cannot make its peer wait. Read sooner, or raise recv_depth."
        ), EXPLAINED)
        qp.receives.end_shared()

    cdef Arrival* peek(self, Arrival* arrival) except NULL:
        cdef Message message = self.unread[0]
        arrival[0] = Arrival(
            message.nbytes, message.imm or 0, message.imm is not None, message.is_write
        )
        return arrival

    cdef inline bint must_hurry(self) except -1:
        """Whether a reader is so far behind that it should not yield to the loop."""
        return (
            self.qp is not None
            and self.qp.reactor.asyncio_loop is not None
            and 4 * <uint64_t>len(self.unread) > self.qp.receives.depth
        )

    cdef fail(self, abi.ibv_wc* entry):
        cdef QueuePair qp = self.qp
        if not (entry.status == abi.IBV_WC_WR_FLUSH_ERR and qp.await_cause()):
            qp.release_flushes()
            qp.fail_with_status("a receive", entry)

    def end(self):
        """The QP has failed, and all its receives have been polled."""
        qp, self.qp = self.qp, None
        if qp is not None:
            qp.receives.end_shared()

    def leave(self):
        """The NIC's QP is gone, and the CQ has been drained since."""
        self.srq.members.discard(self)
        if self.cq.members.get(self.qp_num) is self:
            del self.cq.members[self.qp_num]
