cimport cython


@cython.final
cdef class _Job:
    cdef public object _task, _then
    cdef public set _running

    cpdef end(self)


@cython.final
cdef class AsyncioLoop:
    cdef dict __dict__  # so that a test can watch its methods
    cdef public object asyncio_loop, _loop, _context
    cdef public set _tasks
