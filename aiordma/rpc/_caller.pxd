cimport cython
from libc.stdint cimport uint64_t

from ..messages._protocol cimport Protocol
from ._channel cimport Channel
from ._codec cimport Packer, Unpacker

cdef int CALL, END, ERROR, ITEM, KEYWORDS, RESULT, STREAM_WINDOW, WELCOME
cdef Unpacker UNTYPED


@cython.final
cdef class OpenCall:
    cdef public object id, changes, items, error
    cdef public tuple result
    cdef public int window
    cdef public bint is_over, is_being_sent


cdef class Caller:
    cdef public object _connection, _line, _streams, _error, _reactor, _cq, _stream_line
    cdef public Channel _channel
    cdef public dict _calls, _names
    cdef public Protocol _protocol
    cdef public Packer _packer
    cdef public uint64_t _last_id
    cdef public bint _always_yields

    cpdef _new_id(self)
    cpdef OpenCall _new_call(self, call_id)
    cpdef _request(self, int kind, call_id, method, args, kwargs)
    cpdef _free_place(self, OpenCall call)

    @cython.locals(call=OpenCall)
    cpdef _on_frame(self, int kind, call_id, body, attachments)
