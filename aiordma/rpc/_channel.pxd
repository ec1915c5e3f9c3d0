cimport cython
from libc.stdint cimport uint64_t

from ..messages._protocol cimport Protocol

cdef int ATTACHED, _HEADER_BYTES


@cython.final
cdef class Channel:
    cdef public Py_ssize_t max_calls
    cdef public bint _is_fetching, _has_ended
    cdef public object _connection, _end, _on_frame
    cdef public Protocol _protocol

    @cython.locals(protocol=Protocol)
    cpdef _drain(self)

    @cython.locals(frame="const unsigned char*", size=Py_ssize_t, kind=int, call_id=uint64_t, i=int)
    cpdef _hand_on(self, bytes message)
