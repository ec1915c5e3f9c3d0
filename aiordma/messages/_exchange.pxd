from ._protocol cimport Protocol


cdef class Exchange:
    cdef public Protocol _protocol
    cdef public object device, _check_loop, _arrivals, _error, _sender, _receiver, _receiving
    cdef public bint _is_closing, _has_dropped_inbox

    cpdef _turn_to_receive(self)
