cimport cython
from libc.stdint cimport int64_t

from .._pipe.pipe cimport MessagePipe
from ._framer cimport Framer
from ._codec cimport Packer, Unpacker

cdef int CALL, KEYWORDS, OPTIONS, RESULT, STREAM, STREAM_WINDOW
cdef object _set_current

cdef class ServedCall


@cython.final
cdef class Handlers:
    cdef public object context, reactor, loop, line, threads, deadlines, counters
    cdef public tuple interceptors
    cdef public Py_ssize_t free
    cdef public bint is_stopping
    cdef public dict methods
    cdef public ServedCall spare

    cpdef bint try_acquire(self) except -1
    cpdef release(self)
    cpdef make_spare(self)


@cython.final
cdef class Dispatcher:
    cdef public object connection, deadline, on_idle
    cdef public Framer framer
    cdef public Handlers _handlers
    cdef public dict unanswered
    cdef public Py_ssize_t tasks, replies_out
    cdef public bint has_ended, has_services, is_evicted, _is_closing
    cdef public MessagePipe pipe
    cdef public Packer packer

    @cython.locals(call=ServedCall, calls=dict)
    cpdef on_frame(self, int kind, call_id, body, attachments)


@cython.final
cdef class ServedCall:
    cdef public Handlers _handlers
    cdef public Dispatcher _dispatcher
    cdef public object task, _next_interruption, _changes, _id, _attachments
    cdef public object deadline, _first_deadline, _options, _input, _method, _description
    cdef public object _arrival, _outcome
    cdef public bytes _body
    cdef public int _kind
    cdef public int64_t _window
    cdef public bint _has_request, _has_slot, _is_sending, _is_cancelled, _reply_is_out
    cdef public bint _has_expired, _is_cut_short, _is_stream

    cpdef start(self)
    cpdef take(self, Dispatcher dispatcher, int kind, call_id, bytes body, attachments)
    cpdef _forget(self)
    cpdef _free_slot(self)

    @cython.locals(body="const unsigned char*", name_ends=Py_ssize_t, size=Py_ssize_t)
    cpdef _find_method(self)

    @cython.locals(unpacker=Unpacker, body=bytes, is_plain=bint, has_keywords=bint)
    cpdef _invoke(self, method)
