cimport cython

from ..messages._protocol cimport Protocol

cdef int ATTACHED, _HEADER_BYTES


@cython.final
cdef class Channel:
    cdef public Py_ssize_t max_calls
    cdef public bint _is_fetching, _has_ended
    cdef public object _connection, _end, _on_frame
    cdef public Protocol _protocol

    @cython.locals(protocol=Protocol, frame=bytes, kind=int)
    cpdef _drain(self)
