cimport cython

from .protocol cimport LongMessage, Protocol
from .sender cimport Sender


@cython.final
cdef class MessagePipe:
    cdef object __weakref__
    cdef public object runtime, device, peer, local, where, max_size, cancel_grace, ownership
    cdef public object features, lending, own_max_size
    cdef public bint closed, _is_closing
    cdef public Protocol _protocol
    cdef public object _check_loop, _arrivals, _receiving, _ending, _receiver
    cdef public Sender _sender
    cdef public object _link, _direct, _keepalive, _flush_seconds

    cpdef bint try_send(self, data) except -1
    cpdef sending(self, data)
    cpdef bint has_spare_credits(self) except -1
    cpdef wait_queue(self)
    cpdef _lock_receiving(self)
    cdef _first_wait(self)
    cdef _ready(self)
