# A read or a write of one piece of a long message, which its task need not await at once. So the
# task can pin the next piece while the NIC is busy with this one.

@cython.final
cdef class Transfer:
    """From `Link.start_read` or `Link.start_write`.

    Its task must see it done, or `abort` it, best after `cancel_transfers`.
    """

    cdef Work work

    @property
    def nbytes(self):
        return self.work.nbytes

    @property
    def is_done(self):
        return self.work.is_done

    @property
    def has_succeeded(self):
        cdef Work work = self.work
        return work.is_done and not work.has_failed and work.next_piece == work.count

    def wait(self):
        """Await this to sleep until it is done. Cancelling ends only the wait."""
        return self.work.watchers.wait()

    def abort(self):
        """Take its buffer back from the NIC now, by aborting the QP if it is still posted."""
        if not self.work.reactor.forked:
            self.work.interrupted()


async def cancel_transfers(transfers):
    """Post no more of one QP's transfers, and wait up to `cancel_grace` for those posted."""
    cdef Work last = None
    for transfer in reversed(transfers):  # or an earlier one would make room for a later one
        work = (<Transfer?>transfer).work
        if (not work.stop_posting() or work.is_unpinning) and last is None:
            last = work
    if last is not None:  # they complete in order
        await last.watchers.until(lambda: last.is_done, seconds=last.qp.cancel_grace, shield=True)


cdef Transfer new_transfer(QueuePair qp, int opcode, local, remote):
    cdef Transfer transfer = Transfer.__new__(Transfer)
    transfer.work = plan_transfer(qp, opcode, local, remote, None)
    transfer.work.watchers = WaitQueue(qp.reactor, qp.sends.cq)
    return transfer


cdef post_now(Work work):
    work.is_preparing = False
    work.qp.sends.submit(work)
    work.qp.sends.ring()


async def start_read(QueuePair qp, local, remote):
    cdef Transfer read = new_transfer(qp, abi.IBV_WR_RDMA_READ, local, remote)
    if read.work.spans is not None:
        await read.work._pin()
    if not read.work.is_done:
        post_now(read.work)
    return read


cdef Transfer start_write(QueuePair qp, local, remote, pin):
    cdef Transfer write = new_transfer(qp, abi.IBV_WR_RDMA_WRITE, local, remote)
    if write.work.spans is not None:
        write.work.take_pin(pin)
    elif pin is not None:  # so short that it is staged
        pin.destroy_now()
    post_now(write.work)
    return write
