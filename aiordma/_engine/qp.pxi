# A QP's operations, and how it fails: stop posting, move to the error state, poll for a bounded
# time, destroy, fail what remains, and only then let go of the buffers.

# How well a cause explains a failure. A better one replaces it, as long as nobody has been told.
cdef enum Rank:
    UNEXPLAINED
    DISCONNECTED
    EXPLAINED

cdef double FLUSH_SECONDS = 1.0
cdef uint32_t last_token = 0


cdef class QueuePair:
    cdef Reactor reactor
    cdef DriverQp port  # None once destroyed
    cdef SendQueue sends
    cdef RecvQueue receives
    cdef object domain
    cdef object pool  # a view that keeps the ring and the staging area mapped
    cdef uint32_t token
    cdef uint64_t wr_id_base
    cdef int64_t window
    cdef double cancel_grace
    cdef bint has_atomics, is_closing, ended_before_closing, delivery_is_due
    cdef object cause
    cdef Rank rank
    cdef object flush_timer
    cdef object on_message, on_end
    cdef readonly WaitQueue _progress
    cdef public bint _connected

    def __init__(
        self, DriverQp port not None, domain, *, CompletionQueue send_cq not None,
        CompletionQueue recv_cq not None, capacity, max_message, has_atomics,
        RegionSlice staging not None, RegionSlice ring, double busy_poll, double cancel_grace,
    ):
        global last_token
        last_token = self.token = (last_token + 1) & TOKEN_MASK
        self.wr_id_base = WR_TAG << TAG_SHIFT | <uint64_t>self.token << TOKEN_SHIFT
        self.reactor = send_cq.reactor
        self.port, self.domain = port, domain
        self.pool = staging.memory().view
        self.window = <int64_t>(busy_poll * 1e9)
        self.cancel_grace = cancel_grace
        self.has_atomics = has_atomics
        self._progress = WaitQueue(self.reactor)
        self.sends = SendQueue(self, send_cq, capacity, max_message, staging)
        self.receives = RecvQueue(self, recv_cq, capacity, ring)
        send_cq.attach(self)
        recv_cq.attach(self)
        if ring is not None:
            self.receives.refill()

    async def send(self, data, *, imm=None):
        """Send one message: a buffer, a region slice, or a list of them.

        On return the buffer is reusable and the peer's NIC has the message. After an error or a
        cancellation it has gone whole or not at all. `imm` is a 32-bit number sent beside it.
        """
        await plan_send(self, data, imm)

    async def write(self, local, remote, *, imm=None):
        """Copy `local` (a buffer, a region slice, or a list) to `remote`, of the same length.

        With `imm`, the peer learns of it through `recv_message`, once all the data is there.
        """
        await plan_transfer(self, abi.IBV_WR_RDMA_WRITE, local, remote, imm)

    async def read(self, local, remote):
        """Fill `local` (a writable buffer, a region slice, or a list) from `remote`."""
        await plan_transfer(self, abi.IBV_WR_RDMA_READ, local, remote, None)

    async def write_many(self, pairs):
        """`write` any number of `(local, remote)` pairs, or `Pages`, with one wake-up.

        Every pair is checked first. After an error or a cancellation, some may have been written.
        """
        await plan_many(self, abi.IBV_WR_RDMA_WRITE, pairs)

    async def read_many(self, pairs):
        """`read` any number of `(local, remote)` pairs, or `Pages`, with one wake-up."""
        await plan_many(self, abi.IBV_WR_RDMA_READ, pairs)

    async def fetch_add(self, remote, value):
        """Add to the 64-bit number at `remote`, atomically; return what it was, unsigned."""
        cdef Work work = plan_atomic(
            self, abi.IBV_WR_ATOMIC_FETCH_AND_ADD, remote, operand_of(value, "value"), 0
        )
        await work
        return work.old_value

    async def compare_swap(self, remote, expected, new):
        """Store `new` at `remote` if it holds `expected`, atomically; return what it held."""
        cdef Work work = plan_atomic(
            self, abi.IBV_WR_ATOMIC_CMP_AND_SWP, remote, operand_of(expected, "expected"),
            operand_of(new, "new"),
        )
        await work
        return work.old_value

    async def recv(self):
        """The next message's bytes. Cancelling loses nothing.

        After a disconnect it delivers all that arrived, then raises `PeerClosedError`. If a write
        with immediate is next, it raises `RdmaError` and leaves that for `recv_message`.
        """
        cdef RecvQueue queue = self.receives
        wait = queue.first_wait()
        while wait is not None:
            await wait
            wait = None if queue.has_news() else queue.receivers.wait()
        cdef Arrival* arrival = queue.peek()
        if arrival.is_write:
            queue.receivers.wake_one()
            raise RdmaError("a write with immediate is next. Take it with recv_message().")
        return queue.take(arrival)

    async def recv_message(self):
        """The next `Message`: a send, or a write with immediate. Otherwise as `recv`."""
        cdef RecvQueue queue = self.receives
        wait = queue.first_wait()
        while wait is not None:
            await wait
            wait = None if queue.has_news() else queue.receivers.wait()
        cdef Message message = Message.__new__(Message)
        cdef Arrival* arrival = queue.peek()
        message.is_write = arrival.is_write
        message.nbytes = arrival.nbytes
        message.imm = arrival.imm if arrival.has_imm else None
        message.data = queue.take(arrival)
        return message

    def post_send(self, data, *, imm=None):
        """Post a send now, and return its `Pending`. Leave the buffer alone until that is done.

        Raises `QueueFullError` instead of waiting for a slot.
        """
        cdef SendQueue queue = self.sends
        cdef Work work = plan_send(self, data, imm)
        if queue.backlog.first is not None:
            raise QueueFullError(
                "earlier operations are waiting to be posted, and this send may not overtake them. "
                "Await them, or use send(), which waits."
            )
        if queue.built - queue.retired == queue.depth:
            raise QueueFullError(
                f"all {queue.depth} send slots are in use. Await earlier work, "
                "raise send_depth, or use send(), which waits."
            )
        if not queue.can_stage(min(work.nbytes + 8 * work.count, queue.staging_size)):
            work = plan_send(self, data, imm, False)
        pending = handle_for(work)
        work.pin_now()
        queue.submit(work)
        queue.ring()
        return pending

    def post_recv(self, local):
        """Post a receive into a region slice, a writable buffer or a list; return its `Pending`.

        Needs `recv_size=None`. Raises `QueueFullError` instead of waiting for a slot.
        """
        cdef RecvQueue queue = self.receives
        if queue.works is None:
            raise ValueError("this QP posts its own receives: use recv(), or give recv_size=None")
        cdef Work work = plan_receive(self, local)
        if queue.posted - queue.completed == queue.depth:
            raise QueueFullError(
                f"all {queue.depth} receive slots are in use. Await one, or raise recv_depth."
            )
        pending = handle_for(work)
        work.pin_now()
        queue.post_work(work)
        return pending

    def _was_connected_by_owner(self):
        """Only a borrowed QP can be connected behind our back."""
        return False

    # For a protocol on top, which has no task of its own.

    def _push(self, bytes data not None):
        """Send in turn, with nobody waiting. The caller bounds how many; `on_end` tells failure."""
        if self.cause is not None or self.is_closing:
            return
        cdef Work work = plan_send(self, data, None)
        work.pin_now()
        self.sends.submit(work)
        self.sends.ring_now_or_soon()

    async def _read_noting(self, local, remote, on_filled):
        """As `read`, and call `on_filled()` if every byte came, though a cancellation follows."""
        cdef Work work = plan_transfer(self, abi.IBV_WR_RDMA_READ, local, remote, None)
        try:
            await work
        finally:
            if work.is_done and not work.has_failed and work.next_piece == work.count:
                on_filled()

    def _deliver_to(self, on_message, on_end):
        """Call `on_message(bytes)` for each message, then `on_end(error)` once, from the loop."""
        self.on_message, self.on_end = on_message, on_end
        self.need_delivery()

    cdef inline need_delivery(self):
        if not self.delivery_is_due:
            self.delivery_is_due = True
            self.reactor.deliveries.append(self)
            self.reactor.schedule()

    cdef deliver(self):
        cdef RecvQueue queue = self.receives
        self.delivery_is_due = False
        if self.cause is not None and self.rank == UNEXPLAINED:
            self._find_cause()
        while self.on_message is not None and queue.taken < queue.arrived and not self.is_closing:
            self.on_message(queue.take(queue.peek()))
        if self.on_end is not None and (self.is_closing or queue.has_ended()):
            on_end, self.on_message, self.on_end = self.on_end, None, None
            on_end(self.refusal())

    # Failing and closing.

    cdef failure(self):
        return copy.copy(self.cause)  # each task gets its own traceback

    cdef refusal(self):
        return ClosedError("the QP is closed") if self.is_closing else self.failure()

    cdef fail(self, error, Rank rank):
        cdef bint was_well = self.cause is None
        if was_well or rank > self.rank:
            self.cause, self.rank = error, rank
        if not was_well:
            return
        self.sends.fail_unposted()
        self.need_delivery()
        if self.port is None:
            return
        try:
            self.port.to_error()
        except OSError:
            self._destroy(error)  # the device is gone, and flushes nothing
            return
        self.flush_timer = self.reactor.loop.call_later(FLUSH_SECONDS, self._give_up_flushing)
        # Some NICs make flush entries only while they are polled.
        self.sends.cq.need_turn()
        self.receives.cq.need_turn()
        self.note_progress()

    cdef fail_with_status(self, str operation, abi.ibv_wc* entry):
        cdef Rank rank = UNEXPLAINED if entry.status == abi.IBV_WC_WR_FLUSH_ERR else EXPLAINED
        if self.cause is None or rank > self.rank:
            self.fail(completion_error(operation, entry.status, entry.vendor_err), rank)

    cdef fail_to_post(self, str verb, int code):
        # Nobody can say how much of a failed chain the NIC took.
        self._destroy(ConnectionLostError(
            f"{verb} failed ({os.strerror(code)}): the device is gone, or someone else has filled "
            "or closed this QP. Connect again."
        ))

    cdef note_progress(self):
        if self.receives.has_ended():
            self.receives.receivers.wake_all()
            self.need_delivery()
        if self.flush_timer is not None and not self._has_work():
            self.flush_timer.cancel()
            self.flush_timer = None
        self._progress.wake_all()

    def _give_up_flushing(self):
        self.sends.cq._drain()  # the loop may merely have been busy
        self.receives.cq._drain()
        if self._has_work():
            self._destroy(self.cause)

    def _fail(self, error):
        self.fail(error, EXPLAINED)

    def _disconnected(self, error):
        self.fail(error, DISCONNECTED)

    def _abort_with(self, error):
        """Destroy an open QP, but first take what has arrived: some NICs would delete that."""
        self.fail(error, EXPLAINED)
        self.sends.cq._drain()
        self.receives.cq._drain()
        self._destroy(error)

    def _start_closing(self):
        if not self.is_closing and self.receives.taken == self.receives.arrived:
            self.ended_before_closing = self.cause is not None
        self.is_closing = True
        self.receives.receivers.wake_all()
        self.receives.discard()
        self.need_delivery()

    cpdef _destroy(self, error):
        """End all work at once: when the QP is gone, the NIC has let go of every buffer."""
        cdef DriverQp port = self.port
        if port is None:
            return
        self.port = None
        if self.cause is None or (self.rank == UNEXPLAINED and type(error) is not ClosedError):
            self.fail(error, EXPLAINED)
        try:
            self._destroy_port(port)
        finally:
            self.sends.cq.detach(self)
            self.receives.cq.detach(self)
            self.sends.fail_posted()
            while self.receives.completed < self.receives.posted:
                self.receives.fail_oldest()
            self.note_progress()

    def _drop_buffers(self):
        """After `_start_closing` and `_destroy`, when nothing reads them any more."""
        self.pool = None

    cpdef bint _has_work(self):
        return not self.sends.is_idle() or self.receives.completed < self.receives.posted

    def _has_sent_all(self):
        return self.sends.is_idle()

    def _uses(self, Memory memory):
        for work in self.sends.unfinished() + (self.receives.works or []):
            if work is not None and (<Work>work).uses(memory):
                return True
        return False

    @property
    def _cause(self):
        return None if self.cause is None else self.failure()

    def _counters(self):
        cdef SendQueue queue = self.sends
        return {
            "sends": queue.operations[<int>abi.IBV_WR_SEND],
            "writes": queue.operations[<int>abi.IBV_WR_RDMA_WRITE],
            "reads": queue.operations[<int>abi.IBV_WR_RDMA_READ],
            "atomics": (
                queue.operations[<int>abi.IBV_WR_ATOMIC_CMP_AND_SWP]
                + queue.operations[<int>abi.IBV_WR_ATOMIC_FETCH_AND_ADD]
            ),
            "receives": self.receives.arrived,
            "bytes_sent": queue.nbytes[<int>abi.IBV_WR_SEND],
            "bytes_written": queue.nbytes[<int>abi.IBV_WR_RDMA_WRITE],
            "bytes_read": queue.nbytes[<int>abi.IBV_WR_RDMA_READ],
            "bytes_received": self.receives.nbytes,
            "doorbells": queue.doorbells,
            "slot_waits": queue.slot_waits,
        }
