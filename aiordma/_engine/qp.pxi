# A QP's operations, and its state once it has failed. link.pxi has the steps of closing.

# How well an error explains a failure. A better one replaces it, as long as nobody has been told.
cdef enum Rank:
    UNEXPLAINED
    DISCONNECTED
    EXPLAINED

cdef double CAUSE_SECONDS = 1.0  # how long an iWARP QP waits to learn why it was flushed
cdef uint32_t last_token = 0


cdef class QueuePair:
    cdef Reactor reactor
    cdef Link link
    cdef object control      # the core's `QpControl`, which makes the calls that may block
    cdef DriverQp driver_qp  # None once it is being destroyed
    cdef SendQueue sends
    cdef RecvQueue receives
    cdef object domain
    cdef object pool  # a view that keeps the ring and the staging area mapped
    cdef BlockPool blocks
    cdef uint32_t token
    cdef uint64_t wr_id_base
    cdef int64_t window
    cdef double cancel_grace
    cdef bint has_atomics, has_send_immediates, has_write_immediates, is_iwarp
    cdef bint is_connected, is_closing, failed_before_closing, delivery_is_due
    cdef object error
    cdef Rank rank
    cdef object timer        # for the flush, or before that for the cause
    cdef list held_flushes   # the wr_ids of flushed work, while the cause is awaited; else None
    cdef object on_message, on_end
    cdef WaitQueue progress

    def __init__(
        self, Link link not None, control, DriverQp driver_qp not None, domain, *,
        CompletionQueue send_cq not None, CompletionQueue recv_cq not None, capacity, capabilities,
        max_message, memoryview pool not None, uint32_t lkey, staging_size, recv_size,
        double busy_poll, double cancel_grace, SrqMember srq_member,
    ):
        """`pool` is registered with `lkey`, and holds the staging area and then the ring."""
        global last_token
        last_token = self.token = (last_token + 1) & TOKEN_MASK
        self.wr_id_base = WR_TAG << TAG_SHIFT | <uint64_t>self.token << TOKEN_SHIFT
        self.reactor = send_cq.reactor
        self.link, self.control, self.driver_qp, self.domain = link, control, driver_qp, domain
        link.qp = self
        self.pool = pool
        self.blocks = domain.blocks.pool
        self.window = <int64_t>(busy_poll * 1e9)
        self.cancel_grace = cancel_grace
        self.has_atomics = capabilities.atomics
        self.has_send_immediates = capabilities.send_immediates
        self.has_write_immediates = capabilities.write_immediates
        self.is_iwarp = capabilities.transport == "iwarp"
        self.progress = WaitQueue(self.reactor)
        self.sends = SendQueue(
            self, send_cq, capacity, capabilities.read_sges, max_message, address_of(pool),
            staging_size, lkey,
        )
        self.receives = RecvQueue(
            self, recv_cq, capacity, address_of(pool) + staging_size, recv_size, lkey, srq_member
        )
        send_cq.attach(self)
        recv_cq.attach(self)
        if recv_size is not None:
            self.receives.refill()

    async def send(self, data, *, imm=None):
        """Send one message: a buffer, a region slice, or a list of them.

        On return the buffer is reusable and the peer's NIC has the message; on iWARP, it may still
        be on its way. `imm` is a 32-bit number sent beside it. After an error or a cancellation it
        has gone whole or not at all. Cancelling waits only if the NIC is reading mutable memory.

        Raises:
            ValueError: It is larger than the port's message limit.
            UnsupportedError: `imm` is given, and the device's sends have no immediates.
            PeerClosedError, ConnectionLostError, CompletionError, ClosedError: The QP has ended.
        """
        await plan_send(self, data, imm)

    async def write(self, local, remote, *, imm=None):
        """Copy `local` (a buffer, a region slice, or a list) to `remote`, of the same length.

        With `imm`, the peer learns of it through `recv_message`, once all the data is there. Raises
        as `send`, and `ValueError` if the lengths differ. After an error or a cancellation, any
        part may have been written.
        """
        await plan_transfer(self, abi.IBV_WR_RDMA_WRITE, local, remote, imm)

    async def read(self, local, remote):
        """Fill `local` (a writable buffer, a region slice, or a list) from `remote`.

        Raises as `write`. Cancelling waits until the NIC has stopped filling `local`, and after
        `cancel_grace` aborts the QP.
        """
        await plan_transfer(self, abi.IBV_WR_RDMA_READ, local, remote, None)

    async def write_many(self, pairs):
        """`write` any number of `(local, remote)` pairs, or `Pages`, with one wake-up.

        Every pair is checked first, and it raises as `write`. After an error or a cancellation,
        some may have been written.
        """
        await transfer_many(self, abi.IBV_WR_RDMA_WRITE, pairs)

    async def read_many(self, pairs):
        """`read` any number of `(local, remote)` pairs, or `Pages`, with one wake-up.

        Every pair is checked first, and it raises as `read`. After an error or a cancellation,
        some may have been read.
        """
        await transfer_many(self, abi.IBV_WR_RDMA_READ, pairs)

    async def fetch_add(self, remote, value):
        """Add to the 64-bit number at `remote`, atomically; return what it was, unsigned.

        Raises as `write`, and `UnsupportedError` if the device has no atomics. If cancelled, it may
        still take effect.
        """
        cdef Work work = plan_atomic(
            self, abi.IBV_WR_ATOMIC_FETCH_AND_ADD, remote, operand_of(value, "value"), 0
        )
        await work
        return work.old_value

    async def compare_swap(self, remote, expected, new):
        """Store `new` at `remote` if it holds `expected`, atomically; return what it held.

        Errors and cancellation are as for `fetch_add`.
        """
        cdef Work work = plan_atomic(
            self, abi.IBV_WR_ATOMIC_CMP_AND_SWP, remote, operand_of(expected, "expected"),
            operand_of(new, "new"),
        )
        await work
        return work.old_value

    async def recv(self):
        """Wait for the next message, and return its bytes. Cancelling loses nothing.

        After a disconnect it delivers all that arrived, then raises `PeerClosedError`. If a write
        with immediate is next, it raises `RdmaError` and leaves that for `recv_message`.
        """
        cdef RecvQueue queue = self.receives
        wait = queue.first_wait()
        while wait is not None:
            await wait
            wait = None if queue.is_readable() else queue.receivers.wait()
        cdef Arrival* arrival = queue.peek()
        if arrival.is_write:
            queue.receivers.wake_one()
            raise RdmaError("a write with immediate is next. Take it with recv_message().")
        return queue.take(arrival)

    async def recv_message(self):
        """Wait for the next send or write with immediate, and return it as a `Message`.

        Errors and cancellation are as for `recv`.
        """
        cdef RecvQueue queue = self.receives
        wait = queue.first_wait()
        while wait is not None:
            await wait
            wait = None if queue.is_readable() else queue.receivers.wait()
        cdef Message message = Message.__new__(Message)
        cdef Arrival* arrival = queue.peek()
        message.is_write = arrival.is_write
        message.nbytes = arrival.nbytes
        message.imm = arrival.imm if arrival.has_imm else None
        message.data = queue.take(arrival)
        return message

    def post_send(self, data, *, imm=None):
        """Post a send now, and return its `Pending`. Leave the buffer alone until that is done.

        Raises as `send`, and `QueueFullError` instead of waiting for a slot.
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

    # Delivering to a protocol on top, which has no task of its own.

    cdef inline need_delivery(self):
        if not self.delivery_is_due:
            self.delivery_is_due = True
            self.reactor.deliveries.append(self)
            self.reactor.schedule()

    cdef deliver(self):
        cdef RecvQueue queue = self.receives
        self.delivery_is_due = False
        if self.error is not None and self.rank == UNEXPLAINED:
            self.control.read_events()
        while self.on_message is not None and queue.taken < queue.arrived and not self.is_closing:
            self.on_message(queue.take_frame())
        if self.on_end is not None and (self.is_closing or queue.has_ended()):
            on_end, self.on_message, self.on_end = self.on_end, None, None
            on_end(self.refusal())

    # Completing and failing.

    cdef inline complete(self, abi.ibv_wc* entry):
        try:
            if entry.wr_id & RECV_BIT:
                self.receives.complete(entry)
            else:
                self.sends.complete(entry)
        finally:
            if self.error is not None:
                self.note_progress()

    cdef bint defers_flush(self, abi.ibv_wc* entry) except -1:
        """Set a flush completion aside and return True, if its cause is not known yet.

        On iWARP a peer's close flushes our work before rdma_cm reports it. Waiting for that report
        lets the work fail with the right error.
        """
        if entry.status == abi.IBV_WC_WR_FLUSH_ERR and self.await_cause():
            self.held_flushes.append(entry.wr_id)
            return True
        self.release_flushes()  # they came first
        return False

    cdef bint await_cause(self) except -1:
        """On a healthy iWARP QP, start or go on waiting for an explanation, and return True."""
        if self.error is not None or not (self.is_iwarp and self.control.has_cm_id):
            return False
        if self.held_flushes is None:
            self.held_flushes = []
            self.set_timer(CAUSE_SECONDS, self.link.stop_awaiting_cause)
        return True

    cdef release_flushes(self):
        cdef abi.ibv_wc entry
        wr_ids, self.held_flushes = self.held_flushes, None
        entry.status, entry.vendor_err = abi.IBV_WC_WR_FLUSH_ERR, 0
        for wr_id in wr_ids or ():
            entry.wr_id = wr_id
            self.complete(&entry)

    cdef set_timer(self, double seconds, callback):
        if self.timer is not None:
            self.timer.cancel()
        self.timer = None if callback is None else self.reactor.loop.call_later(seconds, callback)

    cdef failure(self):
        return copy.copy(self.error)  # each task gets its own traceback

    cdef refusal(self):
        """The error for a new call on a QP that is closing or has failed."""
        return ClosedError("the QP is closed") if self.is_closing else self.failure()

    cdef fail(self, error, Rank rank):
        """Post no more, and have the NIC flush what is posted."""
        cdef bint is_first_failure = self.error is None
        if is_first_failure or rank > self.rank:
            self.error, self.rank = error, rank
        if not is_first_failure:
            return
        self.set_timer(0, None)
        self.sends.fail_unposted()
        self.need_delivery()
        if self.driver_qp is not None:
            self.control.move_to_error()
        self.release_flushes()
        self.note_progress()

    cdef fail_with_status(self, str operation, abi.ibv_wc* entry):
        cdef Rank rank = UNEXPLAINED if entry.status == abi.IBV_WC_WR_FLUSH_ERR else EXPLAINED
        if self.error is None or rank > self.rank:
            error = completion_error(operation, entry.status, entry.vendor_err, self.is_iwarp)
            self.fail(error, rank)

    cdef fail_to_post(self, str verb, int code):
        if code == ENOTCONN and self.await_cause():
            return
        # It is unknown how much of a failed chain the NIC took, so the QP cannot go on.
        self.link.destroy(ConnectionLostError(
            f"{verb} failed ({os.strerror(code)}): the device is gone, or someone else has filled "
            "or closed this QP. Connect again."
        ))

    cdef inline bint has_work(self) noexcept:
        return not self.sends.is_idle() or self.receives.completed < self.receives.posted

    cdef note_progress(self):
        if self.receives.has_ended():
            self.receives.receivers.wake_all()
            self.need_delivery()
        if self.error is not None and not self.has_work():
            self.set_timer(0, None)
        self.progress.wake_all()
