cimport cython
from libc.stdint cimport uint64_t

from .protocol cimport LongMessage, Protocol

cdef Py_ssize_t LARGEST_READ, READS_AHEAD


@cython.final
cdef class Receiver:
    cdef public object _link, _ending, _arrivals
    cdef public Protocol _protocol
    cdef public Py_ssize_t _piece_bytes, pinned_bytes


cdef _offered_after(LongMessage message, uint64_t skip, uint64_t most)
