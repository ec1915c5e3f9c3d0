# What operations give back.

@cython.final
cdef class Completion:
    """The result of `post_send` or `post_recv`: `nbytes`, and `imm`, which is None when absent.

    `is_write` says that a write with immediate took the receive, and put nothing in its buffer.
    """

    cdef readonly uint64_t nbytes
    cdef readonly object imm
    cdef readonly bint is_write

    def __repr__(self):
        return f"Completion(nbytes={self.nbytes}, imm={self.imm})"


@cython.final
cdef class Message:
    """What `recv_message` returns: `data`, `nbytes`, and `imm`, which is None when absent.

    For a write with immediate, `is_write` is true, `data` is empty and `nbytes` is its size.
    """

    cdef readonly bytes data
    cdef readonly uint64_t nbytes
    cdef readonly object imm
    cdef readonly bint is_write

    def __repr__(self):
        return f"Message(nbytes={self.nbytes}, imm={self.imm})"


@cython.final
cdef class Pending:
    """Posted work. Await it for its `Completion`, as often as you like.

    Cancelling ends only the wait: the work keeps its buffer until it completes or the QP is gone.
    """

    cdef Work work
    cdef GpuWork on_gpu

    def __init__(self):
        raise TypeError("post_send and post_recv make these")

    def done(self):
        """Whether the work has ended, well or not."""
        return (<Work?>self.work).is_done

    def __await__(self):
        return self._completion().__await__()

    async def _completion(self):
        cdef Work work = <Work?>self.work
        work.reactor.check()
        await work.watchers.until(self.done)
        if self.on_gpu is not None:
            await self.on_gpu.finish_posted(0 if work.has_failed or work.is_write else work.nbytes)
        work.end()
        cdef Completion completion = Completion.__new__(Completion)
        completion.nbytes = work.nbytes
        completion.imm = work.imm if work.has_imm else None
        completion.is_write = work.is_write
        return completion


cdef Pending handle_for(Work work):
    cdef Pending pending = Pending.__new__(Pending)
    work.watchers = WaitQueue(work.reactor)
    pending.work = work
    if work.has_gpu:
        pending.on_gpu = GpuWork(work)
        pending.on_gpu.prepare_now()
    return pending
