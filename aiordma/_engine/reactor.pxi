# The engine's state on one loop, and its one callback, the tick, which rings doorbells, drains the
# active CQs and resumes tasks. With nothing to do it is not scheduled, so an idle process sleeps.

cdef extern from "Python.h":
    int PyContext_Enter(object) except -1
    int PyContext_Exit(object) except -1

# How many awaits may finish without yielding before the loop gets a turn.
cdef enum:
    IMMEDIATE_RESULTS = 64


cdef inline int64_t monotonic_ns() noexcept:
    cdef timespec now
    clock_gettime(CLOCK_MONOTONIC, &now)  # uvloop's own clock counts milliseconds
    return now.tv_sec * <int64_t>1000000000 + now.tv_nsec


@cython.final
cdef class Reactor:
    cdef readonly object loop
    cdef object asyncio_loop
    cdef object scheduled_tick, loop_getter, resolved_future
    cdef list doorbells   # send queues with requests built but not posted
    cdef list active      # CQs that are owed a turn
    cdef list deliveries  # QPs with messages, or an end, to pass to a protocol on top
    cdef list woken       # waiters whose asyncio tasks are to be resumed
    cdef Py_ssize_t resuming, left_to_resume  # how many of those this tick takes, and has left
    cdef Spinner spinner
    cdef int immediate_results
    cdef unsigned long thread
    cdef bint tick_is_pending, ticking, is_delivering
    cdef readonly bint forked

    def __init__(self, loop):
        self.loop = loop
        self.asyncio_loop = loop.asyncio_loop
        self.scheduled_tick = self._on_schedule
        self.loop_getter = itertools.repeat(self.asyncio_loop).__next__
        if self.asyncio_loop is not None:
            self.resolved_future = self.asyncio_loop.create_future()
            self.resolved_future.set_result(None)
        self.spinner = Spinner(self)
        self.doorbells, self.active, self.deliveries, self.woken = [], [], [], []

    def disown(self):
        """In a forked child, everything here belongs to the parent."""
        self.forked = True

    cpdef check(self):
        """Refuse a caller on another loop or in a forked child."""
        if self.forked:
            raise RdmaError(
                "this object belongs to the parent process. Open a new one after the fork."
            )
        if self.ticking and self.thread == <unsigned long>PyThread_get_thread_ident():
            return
        if not self.loop.is_current():
            raise RdmaError(
                "this object belongs to another event loop. Use it on the loop that made it; "
                "in pytest-asyncio, give the fixture and the test the same loop scope."
            )

    cdef inline bint may_skip_yield(self) noexcept:
        return self.asyncio_loop is not None and self.immediate_results < IMMEDIATE_RESULTS

    cdef inline schedule(self):
        if not (self.ticking or self.tick_is_pending or self.forked):
            self.tick_is_pending = True
            self.loop.call_soon(self.scheduled_tick)

    cdef inline resume_soon(self, Waiter waiter):
        self.woken.append(waiter)
        self.schedule()

    def _on_schedule(self):
        self.tick_is_pending = False
        self.tick()

    cdef tick(self):
        self.ticking = True
        self.thread = PyThread_get_thread_ident()
        self.immediate_results = 0
        self.spinner.start_turn()
        try:
            self.ring_doorbells()
            self.turn_cqs()
            while len(self.active) == 1 and self.spinner.poll(self.active[0]):
                pass
            if self.active and not (self.woken or self.deliveries):
                sched_yield()  # the poll found nothing, and the peer may need this CPU
            self.deliver()
            self.resume_tasks()
            self.ring_doorbells()
        finally:
            self.ticking = False
            if self.active or self.woken or self.doorbells or self.deliveries:
                self.schedule()

    cdef ring_doorbells(self):
        cdef SendQueue queue
        while self.doorbells:
            queue = <SendQueue>self.doorbells.pop()
            queue.doorbell_is_due = False
            queue.ring()

    cdef turn_cqs(self):
        cdef CompletionQueue cq
        cdef Py_ssize_t i = len(self.active)
        while i:
            i -= 1
            cq = <CompletionQueue>self.active[i]
            if not cq.turn():
                cq.turn_is_pending = False
                self.active[i] = self.active[-1]
                self.active.pop()

    cdef deliver(self):
        self.is_delivering = True
        try:
            while self.deliveries:
                (<QueuePair>self.deliveries.pop()).deliver()
        finally:
            self.is_delivering = False

    cdef resume_tasks(self):
        """Run the woken tasks from this callback. A future would cost another turn of the loop."""
        cdef Py_ssize_t count = len(self.woken)
        self.resuming = self.left_to_resume = count
        try:
            while self.left_to_resume:
                self.left_to_resume -= 1
                (<Waiter>self.woken[count - 1 - self.left_to_resume]).resume()
        finally:  # a task may raise KeyboardInterrupt or SystemExit through us
            del self.woken[:count - self.left_to_resume]
            self.resuming = self.left_to_resume = 0
