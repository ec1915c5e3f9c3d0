cimport cython
from libc.stdint cimport int64_t, uint64_t

cdef int HEADER_BYTES, SIZE_BYTES, WHOLE, BEGIN, PART, PARTS_BEFORE_WIDENING
cdef list _WHOLE_HEADERS, _PART_HEADERS


@cython.final
cdef class LongMessage:
    cdef public uint64_t size, taken
    cdef public object parts, store
    cdef public bint is_being_read, is_dropped, has_offers, is_fully_copied


@cython.final
cdef class Protocol:
    cdef public object ours, theirs, inbox, on_arrival, consumer, control_handlers, features
    cdef public object _outlet, _emit, _has_room, _on_room, _on_end, _on_audit
    cdef public LongMessage _newest
    cdef public bint has_ended, _awaits_pong, send_closed, wants_room, watches_credits
    cdef public bint _has_heard_widen
    cdef public Py_ssize_t body_bytes, _wide_body_bytes, whole_limit
    cdef public int64_t credits, few_credits, offers_out, _offers_in, _owed
    cdef public int64_t _max_size, _their_window, _half_window, _peer_credits
    cdef public uint64_t _missing, _parts_received
    cdef public uint64_t _next_audit, frames_sent, messages_received, bytes_received
    cdef public uint64_t messages_sent, bytes_sent

    cpdef bint try_send(self, data) except -1
    cpdef send_whole(self, bytes data)

    @cython.locals(size=Py_ssize_t, body=Py_ssize_t)
    cpdef bint try_send_copy(self, data) except -1
    cpdef bint may_send_part(self) except -1

    @cython.locals(body=Py_ssize_t)
    cpdef send_parts(self, data)
    cdef _send_begin(self, Py_ssize_t size, first, Py_ssize_t body)
    cdef _send_copy(self, bytes head, data, Py_ssize_t most)
    cdef int64_t _spend_credit(self) except -1

    @cython.locals(wide=Py_ssize_t, frames=Py_ssize_t)
    cdef Py_ssize_t _body_bytes_for(self, Py_ssize_t nbytes) except -1

    @cython.locals(kind=int, returned=int64_t, data=bytes, pointer="const unsigned char*")
    cpdef receive(self, frame)
    cdef _receive_other(self, int kind, body)
    cdef _spend_peer_credit(self)
    cdef _receive_begin(self, body)
    cdef _receive_part(self, body)

    @cython.locals(message=LongMessage)
    cdef _add_part(self, part)

    @cython.locals(data=bytes)
    cpdef bytes take_whole(self)
    cpdef _note_taken(self, bytes data)
    cpdef bint should_await_all_parts(self, LongMessage message) except -1
    cpdef bytes take_joined(self, LongMessage message)
    cpdef take_parts(self, LongMessage message)
    cpdef take_into(self, LongMessage message, view)
    cdef _finish_taking(self, LongMessage message)
    cdef _note_long_taken(self, LongMessage message)
    cpdef take_bytes(self, LongMessage message, uint64_t nbytes)
    cdef _retire(self, part)
    cpdef _return_credit(self)
