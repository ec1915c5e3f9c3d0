cimport cython
from libc.stdint cimport int64_t

from ..messages._protocol cimport Protocol
from ._channel cimport Channel
from ._codec cimport Packer, Unpacker

cdef int CALL, KEYWORDS, RESULT, STREAM, STREAM_WINDOW

cdef class Call


@cython.final
cdef class Handlers:
    cdef public object context, reactor, loop, line
    cdef public Py_ssize_t free
    cdef public bint is_stopping
    cdef public dict methods
    cdef public Call spare

    cpdef bint try_enter(self) except -1
    cpdef leave(self)
    cpdef make_spare(self)


cdef class Dispatcher:
    cdef public object _connection
    cdef public Channel _channel
    cdef public Handlers _handlers
    cdef public dict _unanswered
    cdef public Py_ssize_t _tasks, _replies_out
    cdef public bint _has_ended, _is_dismissed
    cdef public Protocol _protocol
    cdef public Packer _packer

    @cython.locals(call=Call, calls=dict)
    cpdef _on_frame(self, int kind, call_id, body, attachments)


@cython.final
cdef class Call:
    cdef public Handlers _handlers
    cdef public Dispatcher _session
    cdef public object _task, _next_interruption, _changes, _id, _attachments
    cdef public bytes _body
    cdef public int _kind
    cdef public int64_t _window
    cdef public bint _has_request, _has_slot, _is_sending, _is_cancelled, _reply_is_out

    cpdef start(self)
    cpdef take(self, Dispatcher session, int kind, call_id, bytes body, attachments)
    cpdef _forget(self)
    cpdef _free_slot(self)

    @cython.locals(body="const unsigned char*", name_ends=Py_ssize_t, size=Py_ssize_t)
    cpdef _find_method(self)

    @cython.locals(unpacker=Unpacker, body=bytes, is_plain=bint, has_keywords=bint)
    cpdef _invoke(self, method)
