# A read of a long message's bytes, which its task need not await at once. So the task can pin and
# post the next read while the NIC is busy with this one.

@cython.final
cdef class Read:
    """From `Link.start_read`. Its task must see it done, or call `cancel` or `abort`."""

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

    async def cancel(self):
        """Wait until the NIC has stopped filling the buffer; after `cancel_grace`, abort the QP."""
        cdef Work work = self.work
        try:
            if not work.stop_posting() or work.is_unpinning:
                await work.watchers.until(self._is_done, seconds=work.qp.cancel_grace, shield=True)
        finally:
            work.interrupted()

    def abort(self):
        """As `cancel`, with no grace."""
        self.work.interrupted()

    def _is_done(self):
        return self.work.is_done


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
