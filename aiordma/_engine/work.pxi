# One operation, from its arguments to its result. It may take many requests, and is itself the
# waiter of the task that awaits it.

cdef enum:
    RECEIVE = -1  # beside verbs' own opcodes

cdef struct Piece:
    uint64_t addr
    uint64_t length
    uint64_t remote_addr
    uint32_t lkey
    uint32_t rkey
    bint staged   # copied to the staging area as it is posted
    bint joined   # continues the piece before it, so may share its request
    bint opaque   # the CPU must not read it, so never inline


@cython.final
cdef class Work(Waiter):
    cdef QueuePair qp
    cdef int opcode
    cdef Piece only_piece
    cdef Piece* pieces
    cdef Py_ssize_t count, room
    cdef Py_ssize_t next_piece    # how far posting has come
    cdef uint64_t next_offset
    cdef int outstanding          # requests in the send queue
    cdef uint64_t nbytes, operand, swap, old_value
    cdef uint64_t most_bytes      # while planning: past this size, it will be refused
    cdef uint32_t imm
    cdef bint has_imm, is_write, is_done, has_failed, is_claimed
    cdef bint is_zero_copy        # the NIC touches the caller's memory
    cdef bint exposes_memory      # and the caller could change that memory
    cdef bint is_pinning          # it has its place in line, but may not be posted yet
    cdef bint was_cut_short
    cdef Memory region            # what must outlive the NIC's access: most often one region,
    cdef object held              # or one buffer
    cdef list also_held
    cdef list unpinned            # (index, buffer) of the pieces that have no lkey yet
    cdef WaitQueue watchers
    cdef object grace

    def __cinit__(self):
        self.pieces = &self.only_piece
        self.room = 1

    def __dealloc__(self):
        if self.pieces != &self.only_piece:
            PyMem_Free(self.pieces)

    cdef reserve(self, Py_ssize_t room):
        cdef bint is_inline = self.pieces == &self.only_piece
        if room <= self.room:
            return
        cdef void* grown = PyMem_Realloc(NULL if is_inline else self.pieces, room * sizeof(Piece))
        if grown == NULL:
            raise MemoryError
        self.pieces = <Piece*>grown
        self.room = room
        if is_inline:
            self.pieces[0] = self.only_piece

    cdef inline Piece* add_piece(self, uint64_t addr, uint64_t length) except NULL:
        if self.count == self.room:
            self.reserve(4 * self.room)
        cdef Piece* piece = &self.pieces[self.count]
        piece[0] = Piece(addr, length, 0, 0, 0, False, False, False)
        self.count += 1
        self.nbytes += length
        return piece

    cdef inline hold_region(self, Memory memory):
        if self.region is None:
            self.region = memory
        elif self.region is not memory:
            self.also_hold(memory)

    cdef inline hold_buffer(self, buffer):
        if self.held is None:
            self.held = buffer
        else:
            self.also_hold(buffer)

    cdef also_hold(self, thing):
        if self.also_held is None:
            self.also_held = [thing]
        elif self.also_held[-1] is not thing:
            self.also_held.append(thing)

    cdef bint uses(self, Memory memory) except -1:
        return self.region is memory or any([thing is memory for thing in self.also_held or ()])

    cdef inline claim(self):
        """From now on, closing a region waits for this work."""
        self.is_claimed = True
        if self.region is not None:
            self.region._uses += 1
        if self.also_held is not None:
            for thing in self.also_held:
                if isinstance(thing, Memory):
                    (<Memory>thing)._uses += 1

    cdef release(self):
        cdef Memory region = self.region
        also_held = self.also_held
        self.region = self.held = self.also_held = self.unpinned = None
        if not self.is_claimed:
            return
        if region is not None:
            region.let_go()
        if also_held is not None:
            for thing in also_held:
                if isinstance(thing, Memory):
                    (<Memory>thing).let_go()

    cdef take_pin(self, Py_ssize_t index, Memory memory):
        """Own a registration that was made for one piece; it ends with this work."""
        if self.is_done:
            memory.abort()
            return
        memory.is_temporary = True
        memory._uses += 1
        self.also_hold(memory)
        self.pieces[index].lkey = memory.lkey
        self.pieces[index].addr = memory.addr  # a bounce buffer is elsewhere

    cdef inline bint writes_locally(self) noexcept:
        return self.opcode == RECEIVE or self.opcode == abi.IBV_WR_RDMA_READ

    cdef pin_now(self):
        self.claim()
        try:
            for index, buffer in self.unpinned or ():
                self.take_pin(index, self.qp._pin_now(buffer, self.writes_locally()))
        except BaseException:
            self.release()
            raise
        self.unpinned = None

    async def _pin_then_run(self):
        # It takes its place in line first, so that later calls do not overtake it.
        self.claim()
        self.is_pinning = True
        self.qp.sends.backlog.append(self)
        try:
            for index, buffer in self.unpinned:
                self.take_pin(index, await self.qp._pin(buffer, self.writes_locally()))
                if self.is_done:
                    break
        except BaseException:
            self.interrupted()
            raise
        self.unpinned = None
        await self

    def __await__(self):
        if self.unpinned is not None:
            return self._pin_then_run().__await__()
        if self.reactor.asyncio_loop is None:
            return self.reactor.loop.park(self).__await__()
        return self

    cdef bint start(self) except -1:
        if self.is_done:
            return False
        self.is_pinning = False
        self.qp.sends.submit(self)
        if self.qp.sends.ring_now_or_soon() and self.reactor.may_skip_yield():
            self.qp.sends.cq.poll_once()
            while not self.is_done and self.reactor.spinner.poll(self.qp.sends.cq):
                pass
        if not self.is_done:
            return True
        if self.reactor.asyncio_loop is None or self.reactor.may_skip_yield():
            self.reactor.immediate_results += 1
            return False
        self.reactor.resume_soon(self)  # it had nothing to post, and the loop is owed a turn
        return True

    cdef inline settle(self):
        """Rule 4: the result is in place; drop the buffers, and only then tell anyone."""
        if self.outstanding or self.line is not None or self.is_done:
            return
        self.is_done = True
        try:
            self.release()
        finally:
            if self.grace is not None:
                self.grace.cancel()
                self.grace = None
            if self.watchers is not None:
                self.watchers.wake_all()
            self.wake()

    cdef inline fail_unposted(self):
        self.has_failed = True
        self.settle()

    cpdef end(self):
        if self.has_failed:
            raise self.qp.failure()
        if self.was_cut_short:  # and the cancellation was taken back before it was raised
            raise RdmaError("the operation was cancelled before all of it was posted")

    cdef bint stop_posting(self) except -1:
        """Post no more of it. True if the caller's memory is out of the NIC's reach."""
        if self.line is not None:
            self.was_cut_short = True
            self.leave_line()
            self.qp.sends.advance()
        return not (self.outstanding and self.exposes_memory)

    cpdef bint withdraw(self) except -1:
        if self.is_done:
            return False  # it is on its way to being resumed
        if self.stop_posting():
            self.state = CANCELLED
            self.settle()
            return True
        if self.grace is None:
            self.grace = self.reactor.loop.call_later(self.qp.cancel_grace, self._abandon)
        return False

    cpdef interrupted(self):
        self.state = CANCELLED
        if self.stop_posting():
            self.settle()
        else:
            self._abandon()

    def _abandon(self):
        self.qp.sends.cq._drain()  # the loop may merely have been busy
        if not self.is_done:
            self.qp._abort_with(ConnectionLostError(
                "the QP was aborted, as the only way to take a cancelled operation's memory back "
                "from the NIC. The peer is slow or gone: connect again, or raise cancel_grace."
            ))
