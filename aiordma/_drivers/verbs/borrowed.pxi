# Objects that another library made. Their `destroy` only lets go.
#
# Each is given as its `lender`, which we hold, and its `guard`: the address, inside the lender, of
# the C pointer that the lender sets to NULL on closing. That is also its `handle`, since the C
# library may give a closed object's own address to the next.

def cq_fields(size_t pointer):
    cdef abi.ibv_cq* cq = <abi.ibv_cq*>pointer
    return {"context": <size_t>cq.context, "channel": <size_t>cq.channel, "cqe": cq.cqe}


def qp_fields(size_t pointer):
    cdef abi.ibv_qp* qp = <abi.ibv_qp*>pointer
    return {
        "pd": <size_t>qp.pd,
        "send_cq": <size_t>qp.send_cq,
        "recv_cq": <size_t>qp.recv_cq,
        "srq": <size_t>qp.srq,
        "qp_num": qp.qp_num,
        "qp_type": qp.qp_type,
    }


def mr_fields(size_t pointer):
    cdef abi.ibv_mr* mr = <abi.ibv_mr*>pointer
    return {
        "pd": <size_t>mr.pd,
        "addr": <size_t>mr.addr,
        "length": mr.length,
        "lkey": mr.lkey,
        "rkey": mr.rkey,
    }


def pd_fields(size_t pointer):
    return {"context": <size_t>(<abi.ibv_pd*>pointer).context}


cdef void* lent(void** guard) except NULL:
    if is_gone(guard):
        raise OSError(EBADF, "its owner has closed the borrowed object")
    return guard[0]


def borrow_context(lender, size_t guard):
    load_libibverbs()
    cdef BorrowedContext context = BorrowedContext.__new__(BorrowedContext)
    context.lender, context.guard = lender, <void**>guard
    context.context = <abi.ibv_context*>lent(context.guard)
    context.async_fd = -1  # each event goes to one reader, and the owner may be waiting for it
    context.describe()
    return context


cdef class BorrowedContext(Context):
    cdef object lender
    cdef void** guard

    cdef abi.ibv_port_attr port_attr(self, uint8_t port) except *:
        lent(self.guard)  # every query starts here
        return Context.port_attr(self, port)

    def create_channel(self):
        lent(self.guard)
        cdef CompChannel channel = Context.create_channel(self)
        channel.guard = self.guard
        return channel

    def create_cq(self, int size, CompChannel channel not None):
        lent(self.guard)
        lent(channel.guard)
        cdef Cq cq = Context.create_cq(self, size, channel)
        cq.guard = self.guard
        return cq

    def destroy(self):
        pass


def borrow_pd(lender, size_t guard):
    cdef BorrowedPd pd = BorrowedPd.__new__(BorrowedPd)
    pd.lender, pd.guard = lender, <void**>guard
    pd.pd = <abi.ibv_pd*>lent(pd.guard)
    return pd


cdef class BorrowedPd(Pd):
    """What we make on it needs no guard: the kernel refuses to free a PD that is in use."""

    cdef object lender
    cdef void** guard

    def register(self, addr, nbytes, access):
        lent(self.guard)
        return Pd.register(self, addr, nbytes, access)

    def register_dmabuf(self, *arguments):
        lent(self.guard)
        return Pd.register_dmabuf(self, *arguments)

    def create_qp(self, Cq send_cq not None, Cq recv_cq not None, *arguments):
        lent(self.guard)
        lent(send_cq.guard)
        lent(recv_cq.guard)
        return Pd.create_qp(self, send_cq, recv_cq, *arguments)

    def create_datagram_qp(self, Cq cq not None, *arguments):
        lent(self.guard)
        lent(cq.guard)
        return Pd.create_datagram_qp(self, cq, *arguments)

    def create_ah(self, route):
        lent(self.guard)
        return Pd.create_ah(self, route)

    def create_srq(self, depth):
        lent(self.guard)
        return Pd.create_srq(self, depth)

    def destroy(self):
        pass


def borrow_channel(lender, size_t guard):
    cdef BorrowedChannel channel = BorrowedChannel.__new__(BorrowedChannel)
    channel.lender, channel.guard = lender, <void**>guard
    channel.channel = <abi.ibv_comp_channel*>lent(channel.guard)
    channel.cqs = {}
    # The loop watches a copy: the owner could close its own, and the number be used again.
    channel.fd = os.dup(channel.channel.fd)
    channel.was_blocking = os.get_blocking(channel.fd)
    os.set_blocking(channel.fd, False)
    return channel


cdef class BorrowedChannel(CompChannel):
    cdef object lender
    cdef bint was_blocking

    def destroy(self):
        if self.channel != NULL:
            self.channel = NULL
            os.set_blocking(self.fd, self.was_blocking)
            os.close(self.fd)


def borrow_cq(lender, size_t guard, CompChannel channel not None):
    cdef BorrowedCq cq = BorrowedCq.__new__(BorrowedCq)
    cq.lender, cq.guard = lender, <void**>guard
    cq.wrap(<abi.ibv_cq*>lent(cq.guard), channel)
    cq.handle = guard
    return cq


cdef class BorrowedCq(Cq):
    cdef object lender

    def destroy(self):
        if self.channel.cqs.get(<size_t>self.cq) is self:
            del self.channel.cqs[<size_t>self.cq]
        self.cq = NULL


cdef class BorrowedQp(Qp):
    cdef object lender

    def __init__(self, lender, size_t guard):
        cdef abi.ibv_qp_attr attr
        load_libibverbs()
        self.lender, self.guard = lender, <void**>guard
        self.read_attr(&attr)
        self.wrap(<abi.ibv_qp*>lent(self.guard), &attr.cap)
        self.handle = guard

    cdef read_attr(self, abi.ibv_qp_attr* attr):
        cdef abi.ibv_qp_init_attr init
        cdef int mask = abi.IBV_QP_STATE | abi.IBV_QP_CAP | abi.IBV_QP_PORT | abi.IBV_QP_PATH_MTU
        memset(attr, 0, sizeof(attr[0]))
        memset(&init, 0, sizeof(init))
        check(ibv.query_qp(<abi.ibv_qp*>lent(self.guard), attr, mask, &init), "ibv_query_qp")
        attr.cap = init.cap  # the one that every provider fills in

    def query(self):
        cdef abi.ibv_qp_attr attr
        self.read_attr(&attr)
        return {"state": attr.qp_state, "port": attr.port_num, "mtu": 128 << attr.path_mtu}

    def to_reset(self):
        """Drops all work at once, with no completions."""
        cdef abi.ibv_qp_attr attr
        memset(&attr, 0, sizeof(attr))
        self.move(0, &attr, 0)

    def destroy(self):
        self.qp = NULL


def borrow_memory(lender, size_t addr, Py_ssize_t nbytes):
    cdef BorrowedMemory memory = BorrowedMemory.__new__(BorrowedMemory)
    memory.lender, memory.start, memory.nbytes = lender, <void*>addr, nbytes
    return memory


cdef class BorrowedMemory:
    """A buffer whose views keep the lender, and so the memory, from being collected."""

    cdef object lender
    cdef void* start
    cdef Py_ssize_t nbytes

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, self.start, self.nbytes, False, flags)
