cimport cython
from libc.stdint cimport uint64_t

from .._pipe.pipe cimport MessagePipe
from ._framer cimport Framer
from ._codec cimport Packer, Unpacker

cdef int CALL, CODED_ERROR, END, ERROR, ITEM, KEYWORDS, MORE, RESULT, STREAM_WINDOW, WELCOME
cdef Unpacker UNTYPED
cdef object _get_current


@cython.final
cdef class OpenCall:
    cdef public object id, changes, items, arrivals, error
    cdef public tuple result
    cdef public int window, input_window
    cdef public bint is_over, is_being_sent, has_input, may_have_run

    cpdef finish(self, error)


@cython.final
cdef class Caller:
    cdef public object line, _streams, error, reactor, _stream_line
    cdef public object on_goodbye, after_end, refusal, goodbye, _last_timeout, _timeout_field
    cdef public Py_ssize_t places
    cdef public Framer framer
    cdef public dict calls, _names
    cdef public MessagePipe pipe
    cdef public Packer _packer
    cdef public uint64_t _last_id
    cdef public bint _always_yields, has_services

    cpdef bint try_send(self, frame, timeout) except -1
    cpdef new_id(self)

    @cython.locals(call=OpenCall)
    cpdef OpenCall new_call(self, call_id, bint is_sent)

    cpdef request(self, int kind, call_id, method, args, kwargs)
    cpdef plain_request(self, call_id, method, args, kwargs)
    cpdef result_of(self, OpenCall call, method, Unpacker unpacker)
    cpdef _free_place(self, OpenCall call)

    @cython.locals(call=OpenCall)
    cpdef on_frame(self, int kind, call_id, body, attachments)


cdef class MakesCalls:
    cdef public Caller _caller
    cdef public object _route, _counters
    cdef public bint _is_direct

    cdef inline _count(self, method, outcome, started)
