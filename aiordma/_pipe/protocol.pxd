cimport cython
from libc.stdint cimport int64_t, uint64_t

cdef int HEADER_BYTES, WHOLE
cdef list _WHOLE_HEADERS


@cython.final
cdef class Protocol:
    cdef public object ours, theirs, inbox, on_arrival, consumer, control_handlers, features
    cdef public object _emit, _on_room, _on_end, _on_audit, _newest, _missing
    cdef public bint has_ended, _awaits_pong, send_closed, wants_room
    cdef public Py_ssize_t body_bytes, whole_limit
    cdef public int64_t credits, offers_out, _offers_in, _owed
    cdef public int64_t _max_size, _their_window, _half_window, _peer_credits
    cdef public uint64_t _next_audit, frames_sent, messages_received, bytes_received
    cdef public uint64_t messages_sent, bytes_sent

    cpdef bint try_send(self, data) except -1
    cpdef send_whole(self, bytes data)

    @cython.locals(returned=int64_t, data=bytes, pointer="const char*")
    cpdef receive(self, bytes frame)

    @cython.locals(data=bytes)
    cpdef bytes take_whole(self)
    cpdef _note_taken(self, bytes data)
    cpdef _return_credit(self)
