cimport cython


@cython.final
cdef class _Job:
    cdef public object _task, _then
    cdef public set _running

    cpdef end(self)
