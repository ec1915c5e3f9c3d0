cimport cython
from libc.stdint cimport uint64_t

from .protocol cimport Protocol

cdef int OFFERS_AHEAD


@cython.final
cdef class Turn:
    cdef public object changes, on_sent, copy, error

    cpdef wake(self)


@cython.final
cdef class Sender:
    cdef public object line, offers, _urgent, _reactor, _link, _pins, _ending, _pinning_limits
    cdef public object _copy_limit, _region_copy_limit, _max_size
    cdef public Protocol _protocol
    cdef public uint64_t enqueued, credit_waits
    cdef public bint _is_mid_message

    cpdef bint is_idle(self) except -1

    @cython.locals(turn=Turn, may_start=bint)
    cpdef on_room(self)
    cpdef bint try_send(self, data) except -1
    cdef _source_of(self, part, bint must_copy)
    cdef _next_change(self, Turn turn)
    cdef bint _may_send_part(self) except -1
    cdef _offer(self, offer)
