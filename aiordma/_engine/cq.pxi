# The drain: from a completion channel's fd to each completion's QP.
#
# An event disarms its CQ and puts it on the reactor's active list. Each tick then gives it a
# `turn`, until it is empty and armed again. "Rule N" is in docs/completions.md, with its race.

# A wr_id, from the top: a 12-bit tag, the QP's token (30), the queue (1), a sequence number (21).
# A token recurs only after 2**30 QPs, so what a destroyed QP left in the CQ matches nothing.
cdef uint64_t WR_TAG = 0xA1D
cdef enum:
    TAG_SHIFT = 52
    TOKEN_SHIFT = 22
    TOKEN_MASK = (1 << 30) - 1
    RECV_BIT = 1 << 21
    SEQUENCE_MASK = RECV_BIT - 1

cdef enum:
    POLL_BATCH = 32
    POLLS_PER_TURN = 8


@cython.final
cdef class CompletionChannel:
    """A completion channel's fd on the loop, for any number of CQs."""

    cdef Reactor reactor
    cdef object channel
    cdef set cqs
    cdef Py_ssize_t armed  # how many of those are armed
    cdef bint is_watched

    def __init__(self, Reactor reactor not None, channel):
        self.reactor = reactor
        self.channel = channel
        self.cqs = set()
        reactor.loop.add_reader(channel.fd, self._on_readable)
        self.is_watched = True

    def unwatch(self):
        if self.is_watched:
            self.is_watched = False
            self.reactor.loop.remove_reader(self.channel.fd)

    def _on_readable(self):
        cdef CompletionQueue cq
        try:
            while (driver_cq := self.channel.get_event()) is not None:
                cq = (<DriverCq?>driver_cq).owner
                cq.events_fetched += 1
                driver_cq.ack_event()  # rule 5
                cq.set_armed(False)
                cq.need_turn(False)  # rule 1; the tick below gives the turn
                # With no CQ armed there should be no more events, so skip the read that would end
                # in EAGAIN. If one is left after all, the loop calls us again.
                if not self.armed:
                    break
        except OSError as error:
            self.unwatch()
            for cq in list(self.cqs):
                cq.fail(ConnectionLostError(
                    f"the completion channel failed ({error.strerror}): the device was removed, "
                    "or the channel closed by its owner. Open the device again."
                ))
        self.reactor.tick()


cdef class CompletionQueue:
    """Polls and arms one CQ, and passes each completion to its QP."""

    cdef Reactor reactor
    cdef CompletionChannel channel
    cdef DriverCq driver_cq  # None once closed or failed
    cdef dict qps
    cdef QueuePair recent_qp
    cdef dict srqs, members  # by token; and their QPs' places, by QP number
    cdef SharedRecvQueue recent_srq
    cdef int room
    cdef bint is_armed, turn_is_pending, is_dispatching
    # Busy polling, in nanoseconds: after a completion, it is polled for a while before it is armed.
    cdef int64_t window         # the limit: the largest `busy_poll` of any QP that has used it
    cdef int64_t fitted_window  # the length in use, which `renew_window` fits to the traffic
    cdef int64_t window_ends, last_entry
    cdef readonly object error
    cdef readonly uint64_t events_fetched
    cdef readonly uint64_t arms, completions

    def __init__(self, CompletionChannel channel not None, DriverCq driver_cq not None):
        self.reactor = channel.reactor
        self.channel = channel
        self.driver_cq = driver_cq
        self.qps, self.srqs, self.members = {}, {}, {}
        self.room = driver_cq.size
        driver_cq.owner = self
        channel.cqs.add(self)
        self.need_turn()

    cdef inline need_turn(self, bint schedule=True):
        """Have the reactor's next tick call `turn`. With `schedule`, see that there is a tick."""
        if not self.turn_is_pending:
            self.turn_is_pending = True
            self.reactor.active.append(self)
            if schedule:
                self.reactor.schedule()

    cdef inline void set_armed(self, bint armed) noexcept:
        self.channel.armed += armed - self.is_armed
        self.is_armed = armed

    cdef bint turn(self) except -1:
        """Drain, re-arm, drain again. True if it needs another turn before it may sleep."""
        cdef int budget = POLLS_PER_TURN
        cdef int error
        while self.driver_cq is not None:
            if self.poll_once():
                budget -= 1
                if not budget:
                    return True
            elif self.driver_cq is None:
                break
            elif self.window_ends and monotonic_ns() < self.window_ends:
                return True
            elif self.is_armed:
                return False  # the only way to sleep: armed, and polled since (rule 2)
            else:
                self.window_ends = 0
                error = self.driver_cq.c_arm()
                if error:
                    self.fail_in("ibv_req_notify_cq", error)
                else:
                    self.arms += 1
                    self.set_armed(True)
        return False

    cdef int poll_once(self) except -1:
        """Poll one batch and dispatch all of it, whatever goes wrong with a part."""
        cdef abi.ibv_wc entries[POLL_BATCH]
        cdef int count, i
        # Dropping a buffer can run a finalizer, whose poll would overtake the rest of the batch.
        if self.driver_cq is None or self.is_dispatching:
            return 0
        count = self.driver_cq.c_poll(POLL_BATCH, entries)
        if count < 0:
            self.fail_in("ibv_poll_cq", -count)
        if count <= 0:
            return 0
        self.completions += count
        if self.window:
            self.renew_window()
        errors = None
        self.is_dispatching = True
        for i in range(count):
            try:
                self.dispatch(&entries[i])
            except BaseException as error:
                errors = [*(errors or ()), error]
        self.is_dispatching = False
        for failure in errors or ():
            if not isinstance(failure, Exception):
                raise failure
            logger.error("error while dispatching a completion", exc_info=failure)
        return count

    cdef inline void renew_window(self) noexcept:
        """Restart the busy-poll window, and fit it to the gap since the last completion.

        A gap past the limit halves it, as polling was useless. A gap that a longer window would
        have covered raises it to twice that gap.
        """
        cdef int64_t now = monotonic_ns()
        cdef int64_t gap = now - self.last_entry
        if gap > self.window:
            self.fitted_window //= 2
        elif gap > self.fitted_window:
            self.fitted_window = min(2 * gap, self.window)
        self.last_entry = now
        self.window_ends = now + self.fitted_window

    cdef inline dispatch(self, abi.ibv_wc* entry):
        """Pass a completion to its QP, found by the wr_id alone (rule 3)."""
        cdef uint32_t token = (entry.wr_id >> TOKEN_SHIFT) & TOKEN_MASK
        cdef QueuePair qp = self.recent_qp
        if entry.wr_id >> TAG_SHIFT != WR_TAG:
            if not (entry.wr_id >> TAG_SHIFT == SRQ_TAG and self.dispatch_shared(token, entry)):
                self.on_foreign((<char*>entry)[:sizeof(abi.ibv_wc)])
            return
        if qp is None or qp.token != token:
            qp = self.recent_qp = self.qps.get(token)
            if qp is None:
                return
        if entry.status == abi.IBV_WC_SUCCESS or not qp.defers_flush(entry):
            qp.complete(entry)

    cdef bint dispatch_shared(self, uint32_t token, abi.ibv_wc* entry) except -1:
        cdef SharedRecvQueue srq = self.recent_srq
        if srq is None or srq.token != token:
            srq = self.recent_srq = self.srqs.get(token)
            if srq is None:
                return False
        srq.complete(self.members.get(entry.qp_num), entry)
        return True

    def on_foreign(self, entry):
        """Take the `ibv_wc` of another library's work. Overridden for CQs adopted from pyverbs."""

    def busy_poll(self, double seconds):
        """Raise the limit of the busy-poll window to `seconds`."""
        self.window = max(self.window, <int64_t>(seconds * 1e9))

    cdef attach(self, QueuePair qp):
        self.qps[qp.token] = qp
        self.window = max(self.window, qp.window)

    cdef detach(self, QueuePair qp):
        self.qps.pop(qp.token, None)
        self.recent_qp = None

    def attach_srq(self, SharedRecvQueue srq not None):
        self.srqs[srq.token] = srq

    def detach_srq(self, SharedRecvQueue srq not None):
        del self.srqs[srq.token]
        self.recent_srq = None

    cdef fail_in(self, str verb, int code):
        self.fail(ConnectionLostError(
            f"the CQ failed in {verb} ({os.strerror(code)}): it overran, its owner closed it, or "
            "the device is gone. Close it and its QPs, and connect again."
        ))

    def fail(self, error):
        """Stop polling for good, and destroy its QPs, whose work could never complete."""
        if self.error is None:
            self.error = error
        self.driver_cq = None
        self.set_armed(False)
        self.channel.cqs.discard(self)
        for qp in list(self.qps.values()):
            (<QueuePair>qp).link.destroy(error)

    def count_async_event(self):
        """Count a CQ error event. The driver acknowledged it on fetching it."""
        self.events_fetched += 1

    def drain(self):
        """Poll all that is there now, without arming. False if it cannot, during a dispatch.

        It stops after one CQ's worth, as a peer can refill an SRQ's entries as fast as they go.
        """
        cdef int left = self.room, count
        while left > 0 and (count := self.poll_once()):
            left -= count
        return not self.is_dispatching
