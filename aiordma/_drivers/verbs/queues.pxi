# Completion channels, CQs, SRQs and QPs.

cdef class CompChannel:
    cdef abi.ibv_comp_channel* channel
    cdef void** guard
    cdef dict cqs
    cdef readonly int fd

    cdef wrap(self, abi.ibv_comp_channel* channel):
        self.channel = channel
        self.cqs = {}
        self.fd = channel.fd
        os.set_blocking(self.fd, False)

    def get_event(self):
        cdef abi.ibv_cq* cq
        cdef void* unused
        if is_gone(self.guard):
            raise failure(EBADF, "ibv_get_cq_event")
        # Never read() the fd: providers advance their arm sequence in this call.
        while ibv.get_cq_event(self.channel, &cq, &unused) == 0:
            ours = self.cqs.get(<size_t>cq)
            if ours is not None:
                (<Cq>ours).fetched += 1
                return ours
            ibv.ack_cq_events(cq, 1)  # a borrowed channel may serve CQs that are not ours
        if errno != EAGAIN:
            raise failure(errno, "ibv_get_cq_event")
        return None

    def destroy(self):
        cdef abi.ibv_comp_channel* channel = self.channel
        self.channel = NULL
        if channel != NULL and is_gone(self.guard):  # made on a borrowed context, now closed
            os.close(self.fd)
        elif channel != NULL:
            with nogil:
                result = ibv.destroy_comp_channel(channel)
            check(result, "ibv_destroy_comp_channel")


cdef class Cq(DriverCq):
    cdef abi.ibv_cq* cq
    cdef void** guard
    cdef CompChannel channel
    cdef uint32_t fetched, acked

    cdef wrap(self, abi.ibv_cq* cq, CompChannel channel):
        self.cq = cq
        self.handle = <size_t>cq
        self.size = cq.cqe
        self.needs_no_loop = True
        self.channel = channel
        channel.cqs[self.handle] = self

    cdef abi.ibv_cq* unwrap(self) except? NULL:
        cdef abi.ibv_cq* cq = self.cq
        self.cq = NULL
        if self.channel.cqs.get(self.handle) is self:
            del self.channel.cqs[self.handle]
        return cq

    cdef int c_poll(self, int count, abi.ibv_wc* entries) except? -1:
        if is_gone(self.guard):
            return -EBADF
        return self.cq.context.ops.poll_cq(self.cq, count, entries)

    cdef int c_arm(self) except? -1:
        if is_gone(self.guard):
            return EBADF
        return abs(self.cq.context.ops.req_notify_cq(self.cq, 0))

    def ack_event(self):
        # This is the count that ibv_destroy_cq waits on. A borrowed CQ's owner also adds to it.
        cdef uint32_t before = self.cq.comp_events_completed
        ibv.ack_cq_events(self.cq, 1)
        self.acked += self.cq.comp_events_completed - before

    @property
    def unacked(self):
        return <int>(self.fetched - self.acked)

    def destroy(self):
        cdef abi.ibv_cq* cq = self.unwrap()
        if cq != NULL and not is_gone(self.guard):
            if self.unacked:  # rule 5: ibv_destroy_cq would wait for them for ever
                raise OSError(EBUSY, f"{self.unacked} of its events are not acknowledged")
            with nogil:
                result = ibv.destroy_cq(cq)
            check(result, "ibv_destroy_cq")


cdef class Srq(DriverSrq):
    cdef abi.ibv_srq* srq

    cdef int c_post_recv(self, abi.ibv_recv_wr* chain) except? -1:
        cdef abi.ibv_recv_wr* bad
        return abs(self.srq.context.ops.post_srq_recv(self.srq, chain, &bad))

    def destroy(self):
        cdef abi.ibv_srq* srq = self.srq
        self.srq = NULL
        if srq != NULL:
            with nogil:
                result = ibv.destroy_srq(srq)
            check(result, "ibv_destroy_srq")


cdef set_transport(abi.ibv_qp_attr* attr, transport):
    attr.path_mtu = transport.mtu.bit_length() - 8
    attr.timeout = transport.ack_timeout
    attr.retry_cnt = transport.retries
    attr.min_rnr_timer = transport.rnr_delay
    attr.rnr_retry = transport.rnr_retries
    attr.max_rd_atomic = transport.reads_out
    attr.max_dest_rd_atomic = transport.reads_in


cdef class Qp(DriverQp):
    cdef abi.ibv_qp* qp
    cdef void** guard
    cdef bint has_srq
    cdef object lock  # so that no thread destroys it while another changes it

    def __cinit__(self):
        self.lock = threading.Lock()

    cdef wrap(self, abi.ibv_qp* qp, abi.ibv_qp_cap* cap):
        self.qp = qp
        self.handle = <size_t>qp
        self.qp_num = qp.qp_num
        self.has_srq = qp.srq != NULL
        self.capacity = Capacity(
            cap.max_send_wr, cap.max_recv_wr, cap.max_send_sge, cap.max_recv_sge,
            cap.max_inline_data,
        )

    cdef move(self, int state, abi.ibv_qp_attr* attr, int mask):
        attr.qp_state = state
        self.modify(attr, mask | abi.IBV_QP_STATE)

    cdef modify(self, abi.ibv_qp_attr* attr, int mask):
        with self.lock:
            if self.qp == NULL or is_gone(self.guard):
                raise failure(EBADF, "ibv_modify_qp")
            with nogil:
                result = ibv.modify_qp(self.qp, attr, mask)
            check(result, "ibv_modify_qp")

    # How far a failed chain got does not matter: the engine keeps every buffer and fails the QP.

    cdef int c_post_send(self, abi.ibv_send_wr* chain) except? -1:
        cdef abi.ibv_send_wr* bad
        if is_gone(self.guard):
            return EBADF
        return abs(self.qp.context.ops.post_send(self.qp, chain, &bad))

    cdef int c_post_recv(self, abi.ibv_recv_wr* chain) except? -1:
        cdef abi.ibv_recv_wr* bad
        if is_gone(self.guard):
            return EBADF
        return abs(self.qp.context.ops.post_recv(self.qp, chain, &bad))

    def connect(self, route, transport):
        cdef abi.ibv_qp_attr attr
        memset(&attr, 0, sizeof(attr))
        set_transport(&attr, transport)
        attr.dest_qp_num = route.remote_qp_num
        attr.rq_psn = route.remote_psn
        attr.sq_psn = route.psn
        attr.ah_attr.port_num = route.port
        attr.ah_attr.dlid = route.remote_lid
        attr.ah_attr.sl = transport.service_level
        if route.gid_index is not None:
            attr.ah_attr.is_global = True
            memcpy(attr.ah_attr.grh.dgid.raw, <const char*>route.remote_gid, 16)
            attr.ah_attr.grh.sgid_index = route.gid_index
            attr.ah_attr.grh.hop_limit = 64
            attr.ah_attr.grh.traffic_class = transport.traffic_class
        self.move(
            abi.IBV_QPS_RTR, &attr,
            abi.IBV_QP_AV | abi.IBV_QP_PATH_MTU | abi.IBV_QP_DEST_QPN | abi.IBV_QP_RQ_PSN
            | abi.IBV_QP_MAX_DEST_RD_ATOMIC | abi.IBV_QP_MIN_RNR_TIMER,
        )
        self.move(
            abi.IBV_QPS_RTS, &attr,
            abi.IBV_QP_SQ_PSN | abi.IBV_QP_TIMEOUT | abi.IBV_QP_RETRY_CNT | abi.IBV_QP_RNR_RETRY
            | abi.IBV_QP_MAX_QP_RD_ATOMIC,
        )

    def to_error(self):
        cdef abi.ibv_qp_attr attr
        memset(&attr, 0, sizeof(attr))
        self.move(abi.IBV_QPS_ERR, &attr, 0)

    cdef prepare_to_destroy(self):
        """For a subclass. The lock is held."""

    def destroy(self):
        cdef abi.ibv_qp* qp
        with self.lock:
            self.prepare_to_destroy()
            qp, self.qp = self.qp, NULL
            if qp != NULL:
                with nogil:
                    result = ibv.destroy_qp(qp)
                check(result, "ibv_destroy_qp")
