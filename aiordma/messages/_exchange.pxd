from ._protocol cimport Protocol


cdef class Exchange:
    cdef public Protocol _protocol
    cdef public object device, _check_loop, _arrivals, _error, _sender, _receiver
    cdef public bint _is_closing
