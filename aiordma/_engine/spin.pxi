# Spinning: polling without letting the loop turn, when an answer is likely to come sooner than a
# task could be suspended and resumed. It is counted in polls, so it scales with the machine.

cdef extern from "<sched.h>":
    int sched_yield()

cdef enum:
    SPINS_PER_TURN = 128
    LONGEST_REST = 255  # the most turns to go without spinning, after spins that found nothing


@cython.final
cdef class Spinner:
    cdef Reactor reactor
    cdef int polls_left, rest, rest_left
    cdef bint has_found_work
    cdef int64_t ends

    def __init__(self, Reactor reactor):
        self.reactor = reactor

    cdef inline void start_turn(self) noexcept:
        if self.ends:
            self.rest = 0 if self.has_found_work else min(2 * self.rest + 1, <int>LONGEST_REST)
            self.rest_left = self.rest
        elif self.rest_left:
            self.rest_left -= 1
        self.polls_left = 0 if self.rest_left else SPINS_PER_TURN
        self.has_found_work = False
        self.ends = 0

    cdef inline bint poll(self, CompletionQueue cq) except -1:
        """Poll once more, if nothing else of ours is waiting for the loop. False if it did not."""
        cdef Reactor reactor = self.reactor
        if (
            not self.polls_left
            or not (cq.window and cq.driver_cq is not None and cq.driver_cq.needs_no_loop)
            or not reactor.may_skip_yield()
            or reactor.left_to_resume
            or reactor.is_delivering
            or reactor.doorbells
            or reactor.deliveries
            or len(reactor.woken) > reactor.resuming
            or len(reactor.active) > cq.turn_is_pending
        ):
            return False
        self.polls_left -= 1
        if cq.poll_once():
            self.has_found_work = True
            return True
        cdef int64_t now = monotonic_ns()
        if not self.ends:
            self.ends = now + cq.window
        elif now > self.ends:
            self.polls_left = 0
            return False
        sched_yield()  # the work may be Soft-RoCE's, which needs this CPU
        return True
