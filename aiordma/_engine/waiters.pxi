# Waiting, the same on every loop. To asyncio a waiter is a future; to trio, a parked task. On both
# it may refuse a cancellation, which is then raised when the task is woken.

cdef enum WaitState:
    FRESH
    ASLEEP
    WOKEN
    CANCELLED


@cython.binding(False)  # plain C methods are the cheapest for a task to call
cdef class Waiter:
    cdef Reactor reactor
    cdef WaitState state
    cdef object task     # asyncio's wake-up callback, or trio's task
    cdef object context
    cdef object cancel_message
    cdef WaitQueue line  # the queue that it is in
    cdef Waiter ahead, behind
    cdef readonly bint shielded
    cdef public bint _asyncio_future_blocking

    # Subclasses override these. `Sleeper`, in _loops/interface.py, describes the last three.

    cdef bint start(self) except -1:
        """True if the task must sleep."""
        return True

    cpdef bint withdraw(self) except -1:
        if self.shielded:
            return False
        self.leave_line()
        self.state = CANCELLED
        return True

    cpdef interrupted(self):
        self.leave_line()
        self.state = CANCELLED

    cpdef end(self):
        pass

    # Sleeping and waking.

    cpdef bint begin(self, task) except -1:
        try:
            if not self.start():
                self.state = WOKEN
                return False
        except BaseException:  # it polls, and dispatching can be interrupted
            self.interrupted()
            raise
        self.state = ASLEEP
        self.task = task
        return True

    cdef inline leave_line(self):
        if self.line is not None:
            self.line.remove(self)

    cdef wake(self):
        if self.state != ASLEEP:
            return
        self.state = WOKEN
        if self.reactor.asyncio_loop is None:
            task, self.task = self.task, None
            self.reactor.loop.unpark(task)
        else:
            self.reactor.resume_soon(self)

    cdef resume(self):
        callback, context = self.task, self.context
        self.task = self.context = None
        if callback is None:  # its coroutine was driven by hand, and closed
            return
        PyContext_Enter(context)
        try:
            # A task asks what it is given for its result, and is quicker with a real future.
            callback(self if self.state == CANCELLED else self.reactor.resolved_future)
        finally:
            PyContext_Exit(context)

    def __await__(self):
        if self.reactor.asyncio_loop is None:
            return self.reactor.loop.park(self).__await__()
        return self

    def __iter__(self):
        return self

    def __next__(self):
        if self.state == FRESH and self.begin(None):
            self._asyncio_future_blocking = True
            return self
        self.end()
        raise StopIteration

    def throw(self, error, value=None, traceback=None):
        self.interrupted()
        raise error if value is None else value

    def close(self):
        if not self.reactor.forked:
            self.interrupted()

    # What an asyncio task asks of the future that it awaits.

    @property
    def get_loop(self):
        return self.reactor.loop_getter  # a method would be bound anew for every wait

    def add_done_callback(self, callback, *, context):
        self.task = callback
        self.context = context

    def cancel(self, msg=None):
        if self.state != ASLEEP or not self.withdraw():
            return False
        self.cancel_message = msg
        self.reactor.resume_soon(self)
        return True

    def result(self):
        if self.state == CANCELLED:
            if self.cancel_message is None:
                raise asyncio.CancelledError
            raise asyncio.CancelledError(self.cancel_message)

    def done(self):
        return self.state >= WOKEN

    def cancelled(self):
        return self.state == CANCELLED


@cython.final
cdef class Checkpoint(Waiter):
    """Lets the loop turn once."""

    cdef bint start(self) except -1:
        if self.reactor.asyncio_loop is None:
            return False
        self.reactor.resume_soon(self)
        return True

    cpdef bint withdraw(self) except -1:
        return False  # it is on its way to being resumed


cdef Checkpoint new_checkpoint(Reactor reactor):
    cdef Checkpoint checkpoint = Checkpoint.__new__(Checkpoint)
    checkpoint.reactor = reactor
    return checkpoint


@cython.final
cdef class Ticket(Waiter):
    """A place in a `WaitQueue`."""

    cdef WaitQueue queue

    cdef bint start(self) except -1:
        self.queue.append(self)
        if self.queue.source is not None and self.queue.first is self:
            while self.line is not None and self.reactor.spinner.poll(self.queue.source):
                self.reactor.deliver()
            if self.line is None:
                self.reactor.immediate_results += 1
                return False
        return True

    cpdef interrupted(self):
        cdef bint was_chosen = self.state == WOKEN
        Waiter.interrupted(self)
        if was_chosen:
            self.queue.wake_one()


@cython.final
cdef class WaitQueue:
    """Tasks that wait for a condition, in order. A wake-up carries nothing: the task looks again.

    One that is woken and then cancelled passes the wake-up on.
    """

    cdef Reactor reactor
    cdef Waiter first, last
    cdef CompletionQueue source  # where its wake-ups come from, if they are worth spinning for

    def __init__(self, Reactor reactor not None, CompletionQueue source=None):
        self.reactor = reactor
        self.source = source

    def __bool__(self):
        return self.first is not None

    cdef inline append(self, Waiter waiter):
        waiter.line = self
        waiter.ahead = self.last
        if self.last is None:
            self.first = waiter
        else:
            self.last.behind = waiter
        self.last = waiter

    cdef inline remove(self, Waiter waiter):
        if waiter.ahead is None:
            self.first = waiter.behind
        else:
            waiter.ahead.behind = waiter.behind
        if waiter.behind is None:
            self.last = waiter.ahead
        else:
            waiter.behind.ahead = waiter.ahead
        waiter.line = waiter.ahead = waiter.behind = None

    cpdef wait(self):
        """Await this to sleep until woken."""
        cdef Ticket ticket = Ticket.__new__(Ticket)
        ticket.reactor = self.reactor
        ticket.queue = self
        return ticket

    cpdef pace(self):
        """For a result that needs no wait: a checkpoint if the loop is due a turn, else None."""
        if self.reactor.may_skip_yield():
            self.reactor.immediate_results += 1
            return None
        return new_checkpoint(self.reactor)

    async def until(self, condition, *, seconds=None, bint shield=False):
        """Return once `condition()` holds, or False after `seconds`. Always a checkpoint on trio.

        With `shield`, a cancellation is raised only after that.
        """
        cdef Ticket ticket
        cdef list expired = []
        cancellation = timer = None

        if condition() and not shield:
            checkpoint = self.pace()
            if checkpoint is not None:
                try:
                    await checkpoint
                except BaseException:
                    self.wake_one()
                    raise
        try:
            while not (expired or condition()):
                if timer is None and seconds is not None:
                    # A closure here would be a cycle, and hold `condition` until a collection.
                    expire = functools.partial(self._expire, expired)
                    timer = self.reactor.loop.call_later(seconds, expire)
                ticket = self.wait()
                ticket.shielded = shield
                try:
                    await ticket
                except (Exception, GeneratorExit, KeyboardInterrupt, SystemExit):
                    raise
                except BaseException as error:  # what is left is the loop's own cancellation
                    if not shield:
                        raise
                    cancellation = error
        finally:
            if timer is not None:
                timer.cancel()
        if cancellation is not None:
            raise cancellation
        return bool(condition())

    def _expire(self, list expired):
        expired.append(True)
        self.wake_all()

    cpdef wake_one(self):
        cdef Waiter waiter = self.first
        if waiter is not None:
            self.remove(waiter)
            waiter.wake()

    cpdef wake_all(self):
        while self.first is not None:
            self.wake_one()


@cython.final
cdef class LockTicket(Waiter):
    """A place in a `Lock`'s line."""

    cdef Lock lock

    cdef bint start(self) except -1:
        if not self.lock.is_held:
            self.lock.is_held = True
            return False
        self.lock.line.append(self)
        return True

    cpdef interrupted(self):
        cdef bint has_lock = self.state == WOKEN
        Waiter.interrupted(self)
        if has_lock:
            self.lock.release()


@cython.final
cdef class Lock:
    """A lock that passes from task to task in order, and wakes only the next."""

    cdef WaitQueue line
    cdef bint is_held

    def __init__(self, Reactor reactor not None):
        self.line = WaitQueue(reactor)

    def acquire(self):
        """None if the caller now holds it; else something to await, after which it does."""
        if not self.is_held:
            self.is_held = True
            return None
        cdef LockTicket ticket = LockTicket.__new__(LockTicket)
        ticket.reactor = self.line.reactor
        ticket.lock = self
        return ticket

    cpdef release(self):
        if self.line.first is None:
            self.is_held = False
        else:
            self.line.wake_one()
