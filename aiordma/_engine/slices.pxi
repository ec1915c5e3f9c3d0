# A strided transfer that is cut into slices for several QPs, with no task for any of them.
#
# A slice is a range of the transfer's bytes, in the order of its loops. So the caller keeps only
# ranges, and can post a failed one again on another QP, cut in another way.

cdef enum:
    RUNS_PER_SLICE = 4096
    NESTS_PER_SLICE = 512  # each may have to be pinned


@cython.final
cdef class Slicer:
    """Takes over a `Strided` whose keys are indices into the tables that are given to `post`."""

    cdef Strided strided
    cdef list starts  # of each nest, and then the end of the last

    def __init__(self, Strided strided not None):
        cdef LoopNest nest
        cdef uint64_t nbytes
        cdef int level
        self.strided, self.starts = strided, [0]
        for nest in strided.nests:
            nbytes = nest.nbytes
            for level in range(nest.depth):
                nbytes *= nest.loops[level].count
            self.starts.append(self.starts[-1] + nbytes)

    @property
    def nbytes(self):
        return self.starts[-1]

    def post(
        self, Link link not None, bint is_write, Memory memory not None,
        bytes lkeys not None, bytes rkeys not None, start, uint64_t most, on_done,
    ):
        """Post up to `most` bytes from `start`, and return how many; 0 if the QP has failed.

        The loop later calls `on_done(has_moved, error)`, once the NIC has finished with them. The
        error is None unless they could not be pinned.
        """
        cdef QueuePair qp = link.qp
        cdef Py_ssize_t i
        if qp.error is not None or qp.is_closing:
            return 0
        if not (most and 0 <= start < self.starts[-1]):
            raise IndexError("the slice is empty, or past the end")
        cdef Work work = new_work(
            qp, abi.IBV_WR_RDMA_WRITE if is_write else abi.IBV_WR_RDMA_READ, None
        )
        add_slice(work, memory[:0])  # for its checks, and to hold the memory
        work.count = 0
        self.plan(work, self.seek(start), most)
        for i in range(work.count):
            work.pieces[i].lkey = key_at(lkeys, work.pieces[i].lkey)
            work.pieces[i].rkey = key_at(rkeys, work.pieces[i].rkey)
            work.pieces[i].opaque = work.has_gpu
        cdef SliceWatcher watcher = SliceWatcher(work, on_done)
        if needs_own_pin(work, memory):
            pin_pieces(work, 0, memory)
            work.wait_in_line()
            qp.reactor.loop.spawn(watcher.pin_and_submit, watcher.after_pinning)
        else:
            qp.sends.submit(work)
            qp.sends.ring()
        return work.nbytes

    cdef uint64_t seek(self, start) except? 0:
        """Move the loops to the run that has byte `start`, and return its offset in that run."""
        cdef Strided strided = self.strided
        cdef int level
        strided.current = bisect.bisect_right(self.starts, start) - 1
        cdef LoopNest nest = <LoopNest>strided.nests[strided.current]
        cdef uint64_t offset = start - self.starts[strided.current]
        cdef uint64_t run = offset // nest.nbytes
        memset(strided.steps, 0, sizeof(strided.steps))
        for level in range(nest.depth - 1, -1, -1):
            strided.steps[level] = run % nest.loops[level].count
            run //= nest.loops[level].count
        return offset % nest.nbytes

    cdef plan(self, Work work, uint64_t skip, uint64_t most):
        """Add whole runs, and then trim the first and the last."""
        cdef Strided strided = self.strided
        cdef Py_ssize_t runs = RUNS_PER_SLICE, added
        cdef uint64_t end = skip + most, run_bytes, wanted
        while runs > 0 and work.nbytes < end and not strided.is_done():
            run_bytes = (<LoopNest>strided.nests[strided.current]).nbytes
            wanted = (end - work.nbytes - 1) // run_bytes + 1
            added = strided.expand(work, min(wanted, <uint64_t>runs), run_bytes)
            runs -= max(added, RUNS_PER_SLICE // NESTS_PER_SLICE)
        if work.nbytes > end:
            work.pieces[work.count - 1].length -= work.nbytes - end
            work.nbytes = end
        work.pieces[0].addr += skip
        work.pieces[0].remote_addr += skip
        work.pieces[0].length -= skip
        work.nbytes -= skip


cdef inline uint32_t key_at(bytes keys, uint32_t index) except? 0:
    """`keys` are native 32-bit numbers."""
    if index >= PyBytes_GET_SIZE(keys) // 4:
        raise IndexError("the table has no such key")
    return (<const uint32_t*>PyBytes_AS_STRING(keys))[index]


@cython.final
cdef class SliceWatcher(Waiter):
    """Waits for a slice's work, and is resumed as a callback, on every loop."""

    cdef Work work
    cdef object on_done, error

    def __init__(self, Work work, on_done):
        self.reactor, self.work, self.on_done = work.reactor, work, on_done
        work.watchers = WaitQueue(work.reactor)
        work.watchers.append(self)

    async def pin_and_submit(self):
        cdef Work work = self.work
        if work.is_done:  # its QP failed before this task ran
            return
        try:
            await work._pin()
        except RdmaError as error:
            self.error = error
        if not work.is_done:
            work.is_preparing = False
            work.qp.sends.submit(work)
            work.qp.sends.ring()

    def after_pinning(self):
        if self.work.is_preparing and not self.work.is_done:  # its task was cancelled unstarted
            self.work.interrupted()

    cdef wake(self):
        self.reactor.resume_soon(self)

    cdef resume(self):
        cdef Work work = self.work
        if work.was_cut_short and work.qp.error is None:
            self.on_done(False, self.error or RdmaError("pinning for the transfer was cancelled"))
        else:
            self.on_done(not (work.has_failed or work.was_cut_short), None)
