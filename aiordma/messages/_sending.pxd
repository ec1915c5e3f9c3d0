from .._pipe.pipe cimport MessagePipe


cdef class SendsAndReceives:
    cdef public MessagePipe _pipe
