cimport cython

cdef object _pack_header
cdef Py_ssize_t INLINE_BUFFER_BYTES, SEARCHED_VALUES

cpdef bint _is_searched(value) except -1


@cython.final
cdef class Packer:
    cdef public object _encode
    cdef public list _attachments
    cdef public Py_ssize_t _search_budget, _depth
    cdef public object _max_size, _features, _nbytes

    cpdef frame(self, kind, call_id, bytes prefix, value)
    cpdef bytes _body(self, value, Py_ssize_t search_budget)
    cpdef _detach(self, value)


@cython.final
cdef class Extensions:
    cdef public object attachments
    cdef public dict used

    cdef _bytes_at(self, where)
    cdef _take(self, index)


@cython.final
cdef class Unpacker:
    cdef public object _kind, _decode
    cdef public list _idle

    cpdef unpack(self, body, attachments)
