# A QP as the layers above see it. `_pipe` is given a Link and never the QP itself.
#
# A QP ends in this order: stop posting, move to the error state, poll for a bounded time, destroy
# the QP, fail what remains, and only then release the buffers.

cdef double FLUSH_SECONDS = 1.0


@cython.final
cdef class Link:
    cdef QueuePair qp
    cdef list on_destroyed_callbacks
    cdef readonly bint is_destroyed
    cdef public Borrowed borrowed  # set by a pipe that has leases
    cdef public object ownership, pinned_bytes  # the QP's, which sets them

    # Sending and receiving, for a protocol that has no task of its own.

    def push(self, bytes head not None, Gather rest=None, Py_ssize_t nbytes=0):
        """Queue a send of `head` and the next `nbytes` of `rest`, which are copied now.

        It never waits. The queue has no limit; a failure goes to `on_end`.
        """
        cdef QueuePair qp = self.qp
        cdef Py_ssize_t head_size = PyBytes_GET_SIZE(head)
        cdef Work work
        if nbytes:
            (<Gather?>rest).check_has(nbytes)
        if qp.error is not None or qp.is_closing:
            if nbytes:
                rest.take(nbytes)
            return
        work = new_work(qp, abi.IBV_WR_SEND, None)
        cdef char* frame = qp.sends.make_room(work, head_size + nbytes)
        if frame == NULL:
            work = plan_send(qp, head + rest.take(nbytes) if nbytes else head, None)
            work.pin_now()
        else:
            memcpy(frame, PyBytes_AS_STRING(head), head_size)
            if nbytes:
                rest.copy_to(frame + head_size, nbytes)
        qp.sends.submit(work)
        qp.sends.ring_now_or_soon()

    def has_room(self, Py_ssize_t frames, uint64_t nbytes):
        """Whether registered memory is free for that many wide frames, of `nbytes` in all."""
        if frames > 1:  # one may not fit before the end of the staging area
            nbytes += BLOCK_SIZE + 8 * frames
        return self.qp.sends.can_stage_now(frames, nbytes) or self.qp.blocks.has_or_asks_for(frames)

    def widen(self, on_wide):
        """Replace the ring's slots with the pool's blocks as they are reposted, if it has enough.

        Calls `on_wide(size)` once every posted receive has that size.
        """
        if self.qp.receives.slot_size < BLOCK_SIZE and self.qp.receives.member is None:
            self.qp.receives.on_wide = on_wide

    @property
    def recv_size(self):
        return self.qp.receives.slot_size

    @property
    def widest_frame(self):
        return min(<uint64_t>BLOCK_SIZE, self.qp.sends.max_message)

    @property
    def wide_ring_bytes(self):
        return BLOCK_SIZE * len(self.qp.receives.blocks or ())

    def read(self, local, remote):
        return self.qp.read(local, remote)

    def write(self, local, remote):
        return self.qp.write(local, remote)

    def read_many(self, pairs):
        return self.qp.read_many(pairs)

    def write_many(self, pairs):
        return self.qp.write_many(pairs)

    def start_read(self, local, remote):
        """Await this to pin `local`, if it is not a region, and post a read: a `Transfer`."""
        return start_read(self.qp, local, remote)

    def start_write(self, local, remote, pin):
        """Post a write from a region; or from a flat buffer, whose `pin` it destroys when done."""
        return start_write(self.qp, local, remote, pin)

    def deliver_to(self, on_message, on_end):
        """Call `on_message` for each message, then `on_end(error)` once, from the loop.

        A message is `bytes`; or, after `widen`, it may be a view, which can be kept.
        """
        self.qp.on_message, self.qp.on_end = on_message, on_end
        self.qp.need_delivery()

    def can_use(self, RegionSlice part not None):
        """Whether the slice is of a region on this QP's device."""
        return part.memory().domain is self.qp.domain

    def peer_can_read(self, RegionSlice part not None):
        """Raises `ClosedError` if its region is closed."""
        part.memory().check_open()
        return part.memory().peer_can_read and self.can_use(part)

    def wait_queue(self):
        """Make a queue for tasks that await a message. Its first may spin on the receive CQ."""
        return WaitQueue(self.qp.reactor, self.qp.receives.cq)

    def poll(self):
        """Dispatch the completions that are there now."""
        self.qp.sends.cq.drain()
        self.qp.receives.cq.drain()

    # Its state.

    @property
    def has_qp(self):
        """False while the QP is being created. Until then, nothing else may be used."""
        return self.qp is not None

    @property
    def device(self):
        return self.qp.device

    @property
    def peer(self):
        return self.qp.peer

    @property
    def local(self):
        return self.qp.local

    @property
    def private_data(self):
        return self.qp.private_data

    @property
    def needs_fence(self):
        """Whether a send can complete before the peer has it, as on iWARP."""
        return self.qp.control.needs_fence

    @property
    def is_connected(self):
        return self.qp.is_connected

    @is_connected.setter
    def is_connected(self, bint value):
        self.qp.is_connected = value

    @property
    def is_iwarp(self):
        return self.qp.is_iwarp

    @property
    def error(self):
        return None if self.qp.error is None else self.qp.failure()

    @property
    def cancel_grace(self):
        return self.qp.cancel_grace

    @property
    def control(self):
        return self.qp.control

    @property
    def pins(self):
        return self.qp.domain.pins

    @property
    def progress(self):
        """Woken as a failed or closing QP's work ends, and when the QP is destroyed."""
        return self.qp.progress

    def has_work(self):
        return self.qp.has_work()

    def has_sent_all(self):
        return self.qp.sends.is_idle()

    def uses(self, Memory memory):
        return any([(<Work>work).uses(memory) for work in self.unfinished()])

    def counters(self):
        cdef SendQueue queue = self.qp.sends
        return {
            "sends": queue.operations[<int>abi.IBV_WR_SEND],
            "writes": queue.operations[<int>abi.IBV_WR_RDMA_WRITE],
            "reads": queue.operations[<int>abi.IBV_WR_RDMA_READ],
            "atomics": (
                queue.operations[<int>abi.IBV_WR_ATOMIC_CMP_AND_SWP]
                + queue.operations[<int>abi.IBV_WR_ATOMIC_FETCH_AND_ADD]
            ),
            "receives": self.qp.receives.arrived,
            "bytes_sent": queue.nbytes[<int>abi.IBV_WR_SEND],
            "bytes_written": queue.nbytes[<int>abi.IBV_WR_RDMA_WRITE],
            "bytes_read": queue.nbytes[<int>abi.IBV_WR_RDMA_READ],
            "bytes_received": self.qp.receives.nbytes,
            "doorbells": queue.doorbells,
            "slot_waits": queue.slot_waits,
        }

    cdef list unfinished(self):
        receives = [work for work in self.qp.receives.works or () if work is not None]
        return self.qp.sends.unfinished() + receives

    # Failing.

    def fail(self, error):
        self.qp.fail(error, EXPLAINED)

    def on_disconnected(self, error):
        cdef QueuePair qp = self.qp
        if qp.is_iwarp:  # a fault also ends the connection there, and explains more
            qp.control.read_events()
            self.poll()
        qp.fail(error, DISCONNECTED)
        if qp.is_iwarp and qp.has_work():  # it was flushed already, and will not be again
            self.destroy_soon(error)

    def stop_awaiting_cause(self):
        """`CAUSE_SECONDS` have passed: fail the flushed work, explained or not."""
        self.qp.control.read_events()
        self.qp.fail(completion_error("the QP", abi.IBV_WC_WR_FLUSH_ERR, 0, True), UNEXPLAINED)

    def on_error_state(self, bint is_reached):
        """`QpControl.move_to_error` is done: give the NIC a bounded time to flush the work."""
        cdef QueuePair qp = self.qp
        if qp.driver_qp is None:
            return
        if not is_reached:  # the device is gone, and flushes nothing
            self.destroy_soon(qp.error)
            return
        qp.set_timer(FLUSH_SECONDS, self.stop_flushing)
        # Some NICs make flush entries only while they are polled.
        qp.sends.cq.need_turn()
        qp.receives.cq.need_turn()
        qp.note_progress()

    def stop_flushing(self):
        """`FLUSH_SECONDS` have passed: destroy the QP if the NIC has not flushed all its work."""
        self.poll()  # the loop may merely have been busy
        if self.qp.has_work():
            self.destroy_soon(self.qp.error)

    def abort(self, error):
        """Poll, and then destroy the QP. Some NICs delete its completions when it is destroyed."""
        self.qp.fail(error, EXPLAINED)
        self.poll()
        self.destroy(error)

    # Closing.

    def start_closing(self, bint fence=False):
        """Take no more work, and discard what arrives.

        With `fence`, post a last, empty read, which completes only when the peer has all that was
        sent. On iWARP a send's own completion does not show that.
        """
        cdef QueuePair qp = self.qp
        if qp.is_closing:
            return
        if fence and qp.error is None and not qp.sends.ends_with_a_read():
            qp.sends.submit(plan_closing_read(qp))
            qp.sends.ring()
        qp.failed_before_closing = qp.error is not None and qp.receives.taken == qp.receives.arrived
        qp.is_closing = True
        qp.receives.receivers.wake_all()
        qp.receives.discard()
        qp.need_delivery()

    def aclose(self, seconds):
        """Await this to close in good order, giving what was sent `seconds` to arrive."""
        return self.qp.control.aclose(seconds)

    def destroy_soon(self, error, then=None):
        """Have the QP destroyed off the loop. After that its work fails, and `then` is called."""
        cdef QueuePair qp = self.qp
        if self.is_destroyed:
            if then is not None:
                then()
            return
        if then is not None:
            self.on_destroyed_callbacks = [*(self.on_destroyed_callbacks or ()), then]
        if qp.driver_qp is None:
            return
        qp.driver_qp = None
        if qp.error is None or (qp.rank == UNEXPLAINED and type(error) is not ClosedError):
            qp.fail(error, EXPLAINED)
        in_use = [(<Work>work).memory() for work in self.unfinished()]
        qp.control.destroy([qp.pool, *(qp.receives.blocks or ()), *in_use])

    def destroy(self, error):
        """Destroy the QP and fail its work now. Blocks if the NIC can reach the user's memory."""
        self.destroy_soon(error)
        if not self.is_destroyed:
            if self.pins.is_exposed or any([(<Work>w).exposes_memory for w in self.unfinished()]):
                self.qp.control.finish_destroying()
            self.on_destroyed()

    def on_destroyed(self):
        """`QpControl.destroy` is done: fail the remaining work, and release its buffers."""
        cdef QueuePair qp = self.qp
        if self.is_destroyed:
            return
        self.is_destroyed = True
        qp.sends.cq.detach(qp)
        qp.receives.cq.detach(qp)
        qp.sends.fail_posted()
        while qp.receives.completed < qp.receives.posted:
            qp.receives.fail_oldest()
        qp.note_progress()
        callbacks, self.on_destroyed_callbacks = self.on_destroyed_callbacks, None
        for callback in callbacks or ():
            callback()

    def drop_pool(self):
        """Release the ring and the staging area. Only after `start_closing` and `destroy`."""
        self.qp.pool = self.qp.receives.blocks = None


def qp_of(Link link not None):
    """The public `QP`, for the layers that deal in those."""
    return link.qp
