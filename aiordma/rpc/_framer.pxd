cimport cython
from libc.stdint cimport uint64_t

from .._pipe.pipe cimport MessagePipe

cdef int ATTACHED, _HEADER_BYTES


@cython.final
cdef class Framer:
    cdef public Py_ssize_t max_calls
    cdef public object _handler, _on_frame
    cdef public MessagePipe _pipe

    @cython.locals(frame="const unsigned char*", size=Py_ssize_t, kind=int, call_id=uint64_t, i=int)
    cpdef on_message(self, bytes message)
