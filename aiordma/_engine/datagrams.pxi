# A datagram QP's operations, on the queues of a `QueuePair`.
#
# A send to a host that has no address handle yet is parked: it is set aside, outside the send
# queue's line, and its task goes on. So a host that does not answer holds up no other.

cdef enum:
    MOST_PARKED_FOR_A_HOST = 256
    MOST_PARKED = 4096  # beyond this, only a host's first
    MOST_PARKED_HOSTS = 1024


@cython.final
@cython.freelist(16)
cdef class Datagram:
    """What `DatagramQP.recv` returns: `data`, its `source`, and `imm`, or None for that."""

    cdef readonly bytes data
    cdef readonly DatagramAddress source
    cdef readonly object imm

    def __init__(self):
        raise TypeError("DatagramQP.recv makes these")

    def __repr__(self):
        return f"<Datagram of {len(self.data or b'')} bytes from {self.source}>"


@cython.final
cdef class DatagramSender:
    """Gives each send its address handle. The core creates and destroys those."""

    cdef QueuePair qp
    cdef Py_ssize_t parked
    cdef readonly object handles  # by host, the least recently used first
    cdef readonly uint64_t dropped
    cdef public object on_miss    # starts creating an address's handle, unless that is under way

    def __init__(self, Link link not None):
        self.qp = link.qp
        self.handles = collections.OrderedDict()

    cdef Work plan(self, data, address, imm):
        if type(address) is not DatagramAddress or (<DatagramAddress>address).host is None:
            raise TypeError(
                f"the address must be a DatagramAddress, not {type(address).__name__}. Use the "
                "peer's `address`, a datagram's `source`, or DatagramAddress.from_bytes()"
            )
        cdef bytes payload = datagram_bytes(data, self.qp.sends.max_message)
        cdef Work work = new_work(self.qp, abi.IBV_WR_SEND, imm)
        work.add_piece(<size_t>PyBytes_AS_STRING(payload), len(payload)).staged = True
        work.hold_buffer(payload)
        work.remote_qp_num = (<DatagramAddress>address).qp_num
        work.remote_qkey = (<DatagramAddress>address).qkey
        return work

    cdef inline bint route(self, Work work, DatagramAddress address) except -1:
        """Give the work its address handle. False if there is none, and the work is parked."""
        handle = self.handles.get(address.host)
        if handle is None:
            self.park(work, address)
            return False
        self.handles.move_to_end(address.host)
        work.ah = handle
        return True

    cdef inline bint has_room_for(self, Work work) noexcept:
        return self.qp.sends.can_stage_now(1, work.nbytes)

    cdef inline post(self, Work work):
        """The data is copied, and a completion says nothing of the peer, so nobody waits for it."""
        cdef SendQueue queue = self.qp.sends
        queue.submit(work)
        if work.reactor.left_to_resume:  # other tasks may post too, and this tick then rings
            queue.ring_now_or_soon()
        else:
            queue.ring()
        work.end()

    cdef park(self, Work work, DatagramAddress address):
        cdef dict parked = self.qp.sends.parked
        cdef list works = parked.get(address.host)
        if works is None and len(parked) < MOST_PARKED_HOSTS:
            parked[address.host] = [work]
            self.parked += 1
            self.on_miss(address)
        elif works and len(works) < MOST_PARKED_FOR_A_HOST and self.parked < MOST_PARKED:
            works.append(work)
            self.parked += 1
        else:
            self.dropped += 1

    cdef list unpark(self, bytes host):
        cdef list works = self.qp.sends.parked.pop(host, [])
        self.parked -= len(works)
        return works

    def try_send(self, data, address):
        """As `send`, with no task. False, with nothing done, if it would have to wait."""
        cdef Work work = self.plan(data, address, None)
        if not self.has_room_for(work):
            return False
        if self.route(work, <DatagramAddress>address):
            self.post(work)
        return True

    def add_handle(self, bytes host not None, size_t handle):
        """Cache it, and post the sends that were parked for it."""
        self.handles[host] = handle
        for work in self.unpark(host):
            (<Work>work).ah = handle
            self.qp.sends.submit(<Work>work)
        self.qp.sends.ring()

    def drop_parked(self, bytes host not None):
        """The host has no handle after all. Returns how many sends were parked for it."""
        count = len(self.unpark(host))
        self.dropped += count
        self.qp.note_progress()
        return count

    def handles_in_use(self):
        """Those that sends name until they complete."""
        return {(<Work>work).ah for work in self.qp.sends.unfinished()}


cpdef bytes datagram_bytes(data, uint64_t most):
    """A datagram is small, so it is always copied, and the NIC never reads the caller's memory."""
    if type(data) is bytes and <uint64_t>PyBytes_GET_SIZE(data) <= most:
        return <bytes>data
    views = [
        part.view if isinstance(part, RegionSlice) else plain_view(part)
        for part in (data if isinstance(data, (list, tuple)) else (data,))
    ]
    nbytes = sum([view.nbytes for view in views])
    if nbytes > most:
        raise ValueError(
            f"a datagram of {nbytes} bytes is past max_size, the port's MTU of {most}. "
            "Split it, or use aiordma.messages, which carry any size"
        )
    return b"".join([view.tobytes() for view in views])


cdef class DatagramQueues:
    cdef DatagramSender sender
    cdef RecvQueue receives
    cdef DatagramAddress recent_source
    cdef bint is_ethernet

    def __init__(
        self, DatagramSender sender not None, DatagramAddress own not None, bint is_ethernet
    ):
        self.sender, self.receives = sender, sender.qp.receives
        self.recent_source, self.is_ethernet = own, is_ethernet

    async def send(self, data, address, *, imm=None):
        """Send one datagram to `address`: a buffer, a region slice, or a list of them.

        It returns once the data is copied, and waits only while our own send queue is full. Nothing
        says whether it arrives, and an unreachable address is no error; see `resolve`. `imm` is a
        32-bit number sent beside it. Cancelling never waits, and it then goes whole or not at all.

        Raises:
            ValueError: It is larger than `max_size`.
            ConnectionLostError, CompletionError, ClosedError: The QP has ended.
        """
        cdef DatagramSender sender = <DatagramSender?>self.sender
        sender.qp.reactor.check()
        checkpoint = sender.qp.progress.pace()
        if checkpoint is not None:
            await checkpoint
        cdef Work work = sender.plan(data, address, imm)
        if not sender.route(work, <DatagramAddress>address):
            await new_checkpoint(work.reactor)  # so that a burst lets the handle be made
        elif sender.has_room_for(work):
            sender.post(work)
        else:
            await work

    async def recv(self):
        """Wait for the next datagram, and return it as a `Datagram`. Cancelling loses nothing.

        Raises:
            ConnectionLostError, CompletionError: The QP has failed, and all that came is delivered.
            ClosedError: It is closed.
        """
        cdef RecvQueue queue = <RecvQueue?>self.receives
        wait = queue.first_wait()
        while wait is not None:
            await wait
            wait = None if queue.is_readable() else queue.receivers.wait()
        return self.take(queue)

    cdef Datagram take(self, RecvQueue queue):
        cdef Arrival* arrival = queue.peek()
        cdef abi.ibv_sge slot = queue.slot_at(queue.taken)
        cdef Datagram datagram = Datagram.__new__(Datagram)
        datagram.imm = arrival.imm if arrival.has_imm else None
        datagram.source = self.source_of(
            <unsigned char*>slot.addr, queue.origins[queue.taken % queue.depth]
        )
        datagram.data = PyBytes_FromStringAndSize(
            <char*>slot.addr + <int>GRH_BYTES,
            max(<Py_ssize_t>min(arrival.nbytes, slot.length) - <int>GRH_BYTES, 0),
        )
        queue.taken += 1
        queue.refill()
        return datagram

    cdef DatagramAddress source_of(self, const unsigned char* header, Origin origin):
        """A completion does not give the sender's Q_Key, so it is taken to be ours."""
        cdef unsigned char host[HOST_BYTES]
        cdef DatagramAddress recent = self.recent_source
        read_host(host, header, origin, self.is_ethernet)
        cdef bint is_same_host = memcmp(host, PyBytes_AS_STRING(recent.host), HOST_BYTES) == 0
        if is_same_host and origin.qp_num == recent.qp_num:
            return recent
        cdef DatagramAddress source = DatagramAddress.__new__(DatagramAddress)
        source.qp_num, source.qkey = origin.qp_num, recent.qkey
        source.host = recent.host if is_same_host else (<char*>host)[:HOST_BYTES]
        self.recent_source = source
        return source
