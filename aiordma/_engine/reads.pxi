# A read of a long message's bytes, which its task need not await at once. So the task can pin and
# post the next read while the NIC is busy with this one.

@cython.final
cdef class Read:
    """From `Link.start_read`.

    Its task must see it done, or `abort` it, best after `cancel_reads`.
    """

    cdef Work work

    @property
    def nbytes(self):
        return self.work.nbytes

    @property
    def is_done(self):
        return self.work.is_done

    @property
    def has_filled(self):
        cdef Work work = self.work
        return work.is_done and not work.has_failed and work.next_piece == work.count

    def wait(self):
        """Await this to sleep until it is done. Cancelling ends only the wait."""
        return self.work.watchers.wait()

    def abort(self):
        """Take its buffer back from the NIC now, by aborting the QP if it is still posted."""
        if not self.work.reactor.forked:
            self.work.interrupted()


async def cancel_reads(reads):
    """Post no more of one QP's reads, and wait up to `cancel_grace` for those that are posted."""
    cdef Work last = None
    for read in reversed(reads):  # or an earlier one would make room for a later one
        work = (<Read?>read).work
        if (not work.stop_posting() or work.is_unpinning) and last is None:
            last = work
    if last is not None:  # they complete in order
        await last.watchers.until(lambda: last.is_done, seconds=last.qp.cancel_grace, shield=True)


async def start_read(QueuePair qp, local, remote):
    cdef Read read = Read.__new__(Read)
    cdef Work work = plan_transfer(qp, abi.IBV_WR_RDMA_READ, local, remote, None)
    read.work = work
    work.watchers = WaitQueue(qp.reactor, qp.sends.cq)
    if work.spans is not None:
        await work._pin()
    if not work.is_done:
        work.is_preparing = False
        qp.sends.submit(work)
        qp.sends.ring()
    return read
