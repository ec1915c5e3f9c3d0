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
    int span      # if it has no lkey yet: its place in `Work.spans`, counted from 1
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
    cdef uint64_t request_bytes   # if not 0, the most for each request
    cdef size_t ah                # a datagram's address handle
    cdef uint32_t imm, remote_qp_num, remote_qkey
    cdef bint has_imm, is_write, is_done, has_failed, is_claimed
    cdef bint is_zero_copy        # the NIC touches the caller's memory
    cdef bint exposes_memory      # and the caller could change that memory
    cdef bint is_preparing        # it has its place in line, but may not be posted yet
    cdef bint has_gpu             # it has CUDA memory, and a `GpuWork` must run it
    cdef bint is_unpinning, was_cut_short, has_lost_lease
    cdef Memory region            # what must outlive the NIC's access: most often one region,
    cdef object held              # or one buffer
    cdef list also_held
    cdef list spans               # (address, size, owner) of what must be pinned for it
    cdef dict sinks               # for each region among those, its place there
    cdef object pin               # their registration
    cdef set lease_slots          # of the leases on the peer's memory that it uses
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
        piece[0] = Piece(addr, length, 0, 0, 0, 0, False, False, False)
        self.count += 1
        self.nbytes += length
        return piece

    cdef inline hold_region(self, Memory memory):
        if self.region is None:
            self.region = memory
        elif self.region is memory or not self.also_hold(memory):
            return
        memory._uses += self.is_claimed

    cdef inline hold_buffer(self, buffer):
        if self.held is None:
            self.held = buffer
        else:
            self.also_hold(buffer)

    cdef bint also_hold(self, thing) except -1:
        if self.also_held is None:
            self.also_held = []
        elif self.also_held[-1] is thing:
            return False
        self.also_held.append(thing)
        return True

    cdef list memory(self):
        """All that holds the memory which the NIC may touch for it."""
        things = [self.region, self.held, *(self.also_held or ()), *(self.spans or ())]
        return [(<Memory>one)._owner if isinstance(one, Memory) else one for one in things]

    cdef bint uses(self, Memory memory) except -1:
        return self.region is memory or any([thing is memory for thing in self.also_held or ()])

    cdef inline claim(self):
        """From now on, closing a region waits for this work, as does the end of a lease."""
        self.is_claimed = True
        if self.lease_slots is not None:
            for slot in self.lease_slots:
                self.qp.link.borrowed.add_user(slot, self)
        if self.region is not None:
            self.region._uses += 1
        if self.also_held is not None:
            for thing in self.also_held:
                if isinstance(thing, Memory):
                    (<Memory>thing)._uses += 1

    cdef drop_memory(self):
        cdef Memory region = self.region
        also_held = self.also_held
        self.region = self.held = self.also_held = self.spans = self.sinks = None
        if not self.is_claimed:
            return
        if region is not None:
            region.release()
        if also_held is not None:
            for thing in also_held:
                if isinstance(thing, Memory):
                    (<Memory>thing).release()

    cdef inline bint writes_locally(self) noexcept:
        return self.opcode == RECEIVE or self.opcode == abi.IBV_WR_RDMA_READ

    # Pinning, for buffers that are neither registered nor copied.

    cdef int add_span(self, uint64_t addr, uint64_t length, owner) except -1:
        if self.spans is None:
            self.spans = []
        self.spans.append((addr, length, owner))
        return len(self.spans)

    cdef int cover(self, key, Memory memory, uint64_t addr, uint64_t length) except -1:
        """Add these bytes to the span for `key`, making one if needed. Return its number."""
        if self.sinks is None:
            self.sinks = {}
        if key not in self.sinks:
            self.sinks[key] = self.add_span(addr, length, memory._owner)
        cdef int span = self.sinks[key]
        start, size, owner = self.spans[span - 1]
        if addr < start or addr + length > start + size:
            first = min(addr, start)
            self.spans[span - 1] = first, max(addr + length, start + size) - first, owner
        return span

    cdef pin_arguments(self):
        return self.spans, self.writes_locally(), self.opcode == abi.IBV_WR_RDMA_READ

    cdef take_pin(self, pin):
        cdef list lkeys = pin.lkeys
        cdef dict moved = pin.moved
        cdef Piece* piece
        self.pin = pin
        for i in range(self.count):
            piece = &self.pieces[i]
            if piece.span:
                piece.lkey = lkeys[piece.span - 1]
                if moved:
                    piece.addr = piece.addr + moved.get(piece.span - 1, 0)

    cdef pin_now(self):
        if self.spans is not None:
            self.take_pin(self.qp.domain.pins.for_work_now(*self.pin_arguments()))

    async def _pin_then_run(self):
        if self.has_gpu:
            await run_on_gpu(self)
            return
        await self._pin()
        await self

    async def _pin(self):
        self.wait_in_line()
        try:
            pin = await self.qp.domain.pins.for_work(*self.pin_arguments())
        except BaseException:
            self.interrupted()
            raise
        if self.is_done:
            pin.destroy_now()
        else:
            self.take_pin(pin)

    cdef wait_in_line(self):
        """Take a place before it can be posted, so that later calls do not overtake it."""
        if not self.is_claimed:
            self.claim()
            self.is_preparing = True
            self.qp.sends.backlog.append(self)

    cdef bint unpin(self) except -1:
        """Start deregistering. False if the work must wait for that; `_on_unpinned` follows."""
        if not self.is_unpinning:
            job = self.pin.destroy()
            if job.is_done or not self.exposes_memory:
                self.pin = None
                return True
            self.is_unpinning = True
            job.then(self._on_unpinned)
        return self.pin is None

    def _on_unpinned(self):
        self.pin = None
        self.settle()

    def __await__(self):
        if self.spans is not None and self.pin is None:
            return self._pin_then_run().__await__()
        if self.reactor.asyncio_loop is None:
            return self.reactor.loop.park(self).__await__()
        return self

    cdef bint start(self) except -1:
        if self.is_done:
            return False
        self.is_preparing = False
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
        try:
            if self.pin is not None and not self.unpin():
                return
        except BaseException:  # such as Ctrl-C, as unpinning runs Python code
            self.publish()
            raise
        self.publish()

    cdef inline publish(self):
        self.is_done = True
        try:
            if self.lease_slots is not None and self.is_claimed:
                self.qp.link.borrowed.remove_user(self)
            self.drop_memory()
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
        if self.has_lost_lease:
            raise LeaseEndedError(LEASE_ENDED)
        if self.was_cut_short:  # by a cancellation that was then withdrawn, so is not raised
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
        if not self.stop_posting():
            if self.grace is None:
                self.grace = self.reactor.loop.call_later(
                    self.qp.cancel_grace, self._abort_if_posted
                )
            return False
        if self.pin is not None and not self.outstanding and not self.unpin():
            return False
        self.state = CANCELLED
        self.settle()
        return True

    cpdef interrupted(self):
        self.state = CANCELLED
        if self.stop_posting():
            self.settle()
        else:
            self._abort_if_posted()
        if self.is_unpinning and self.pin is not None:  # the task cannot wait for the worker
            self.pin.destroy_now()
            self._on_unpinned()

    def _abort_if_posted(self):
        self.qp.sends.cq.drain()  # the loop may merely have been busy
        if self.outstanding:
            self.qp.link.abort(ConnectionLostError(
                "the QP was aborted, as the only way to take a cancelled operation's memory back "
                "from the NIC. The peer is slow or gone: connect again, or raise cancel_grace."
            ))
