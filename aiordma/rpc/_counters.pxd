cimport cython

cdef object bisect_left, monotonic


@cython.final
cdef class Tally:
    cdef public dict outcomes
    cdef public list buckets
    cdef public double seconds


@cython.final
cdef class Counters:
    cdef public dict tallies

    @cython.locals(tally=Tally)
    cpdef count(self, method, outcome, started)
