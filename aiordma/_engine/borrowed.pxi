# The borrower's side of leases: refusing work on those that have ended, and draining the rest.
#
# A lender reuses a slot only after the borrower has given it back, and always with a higher serial.
# So one number for each slot says which of all its leases, past and future, have ended.

cdef str LEASE_ENDED = (
    "the peer has ended the lease on this memory, most often because its call was cancelled or "
    "timed out. Give up the transfer; the connection still works."
)


@cython.final
cdef class Borrowed:
    """What one connection's peer has lent to this end."""

    cdef uint64_t lender
    cdef dict ended    # by slot, the serial of the newest lease that has ended
    cdef dict users    # by slot, the unfinished work on its lease
    cdef set draining  # work on ended leases that the NIC still has
    cdef object on_drained

    def __init__(self, uint64_t lender):
        self.lender = lender
        self.ended, self.users = {}, {}

    def end(self, leases, on_drained):
        """End these `(slot, serial)`, and call `on_drained` once no work on them is posted.

        What is not yet posted never will be. Call it again only after `on_drained`.
        """
        cdef Work work
        cdef set works = set()
        for slot, serial in leases:
            self.ended[slot] = max(serial, self.ended.get(slot, 0))
            works.update(self.users.get(slot, ()))
        if not works:
            on_drained()
            return
        self.draining, self.on_drained = works.copy(), on_drained
        for work in works:  # all of them first, or one could be posted in another's place
            if work.line is not None:
                work.has_lost_lease = True
                work.leave_line()
        for work in works:
            work.settle()
        work.qp.sends.advance()

    cdef add_user(self, slot, Work work):
        users = self.users.get(slot)
        if users is None:
            users = self.users[slot] = set()
        (<set>users).add(work)

    cdef remove_user(self, Work work):
        for slot in work.lease_slots:
            users = self.users[slot]
            (<set>users).remove(work)
            if not users:
                del self.users[slot]
        if self.draining is not None:
            self.draining.discard(work)
            if not self.draining:
                on_drained, self.draining, self.on_drained = self.on_drained, None, None
                work.reactor.loop.call_soon(on_drained)  # it posts, and we may be in the drain


cdef use_lease(Work work, LeaseId lease):
    """Raise unless the lease is open on the work's connection; then count the work as its user."""
    cdef Borrowed borrowed = work.qp.link.borrowed
    if borrowed is None or lease.lender != borrowed.lender:
        raise ValueError(
            "this memory was lent on another connection, or by this end. "
            "Only the peer that it was lent to can use it, on that connection"
        )
    slot = <object>lease.slot
    if lease.serial <= <uint64_t>borrowed.ended.get(slot, 0):
        raise LeaseEndedError(LEASE_ENDED)
    if work.lease_slots is None:
        work.lease_slots = set()
    work.lease_slots.add(slot)
    if work.is_claimed:
        borrowed.add_user(slot, work)
