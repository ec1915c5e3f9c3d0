cimport cython
from libc.stdint cimport uint64_t

from .._pipe.pipe cimport MessagePipe

cdef int ABANDON, ATTACHED, OPEN, SMALL_BYTES, _HEADER_BYTES


@cython.final
cdef class Framer:
    cdef public Py_ssize_t max_calls
    cdef public object _handler, _on_frame, _sender, _assembler
    cdef public bint _has_pieces
    cdef public MessagePipe _pipe

    cpdef bint try_send(self, frame) except -1
    cdef _get_sender(self)
    cdef bint _is_of_transfer(self, int kind) except -1

    @cython.locals(frame="const unsigned char*", size=Py_ssize_t, kind=int, call_id=uint64_t, i=int)
    cpdef on_message(self, bytes message)
