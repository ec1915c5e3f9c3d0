# Unreliable datagram QPs, address handles and multicast.

cdef DatagramQp create_datagram_qp(
    abi.ibv_pd* pd, Cq cq, capacity, uint8_t port, uint16_t pkey_index, uint32_t qkey
):
    cdef abi.ibv_qp_init_attr init
    cdef abi.ibv_qp_attr attr
    cdef DatagramQp qp = DatagramQp.__new__(DatagramQp)
    memset(&init, 0, sizeof(init))
    init.send_cq = init.recv_cq = cq.cq
    init.qp_type = abi.IBV_QPT_UD
    init.cap = abi.ibv_qp_cap(
        capacity.send_depth, capacity.recv_depth, capacity.send_sges, capacity.recv_sges,
        capacity.inline,
    )
    qp.wrap(create_qp(pd, &init, False), &init.cap)
    memset(&attr, 0, sizeof(attr))
    attr.port_num, attr.pkey_index, attr.qkey = port, pkey_index, qkey
    try:
        qp.move(abi.IBV_QPS_INIT, &attr, abi.IBV_QP_PKEY_INDEX | abi.IBV_QP_PORT | abi.IBV_QP_QKEY)
        qp.move(abi.IBV_QPS_RTR, &attr, 0)
        qp.move(abi.IBV_QPS_RTS, &attr, abi.IBV_QP_SQ_PSN)
    except OSError:
        qp.destroy()
        raise
    return qp


cdef class DatagramQp(Qp):
    cdef set memberships  # those that are attached, guarded by the lock

    def __cinit__(self):
        self.is_datagram = True
        self.memberships = set()

    def join(self, str source, str group):
        cdef Membership membership = Membership(self, group)
        try:
            membership.join(source)
            self.attach(membership)
        except BaseException:
            membership.destroy()
            raise
        return membership

    cdef attach(self, Membership membership):
        """librdmacm does this after the join event only for a QP that it has made."""
        with self.lock:
            if self.qp == NULL:
                raise failure(EBADF, "ibv_attach_mcast")
            with nogil:
                result = ibv.attach_mcast(self.qp, &membership.mgid, membership.lid)
            check(result, "ibv_attach_mcast")
            self.memberships.add(membership)

    cdef int detach(self, Membership membership) except? -1:
        """The caller holds the lock."""
        cdef int result = 0
        if membership in self.memberships:
            self.memberships.remove(membership)
            with nogil:
                result = ibv.detach_mcast(self.qp, &membership.mgid, membership.lid)
        return result

    cdef prepare_to_destroy(self):
        for membership in list(self.memberships):  # an attached QP cannot be destroyed
            self.detach(membership)


cdef class Membership:
    """It has an rdma_cm channel to itself, so that a worker can wait for the join event."""

    cdef DatagramQp qp
    cdef bytes group
    cdef abi.rdma_event_channel* channel
    cdef abi.rdma_cm_id* id
    cdef abi.ibv_gid mgid
    cdef readonly uint16_t lid
    cdef readonly uint32_t qkey

    def __init__(self, DatagramQp qp, str group):
        self.qp, self.group = qp, pack_sockaddr(group, 0)

    @property
    def gid(self):
        return (<char*>self.mgid.raw)[:16]

    cdef join(self, str source):
        cdef bytes packed_source = pack_sockaddr(source, 0)
        cdef char* here = packed_source
        cdef char* group = self.group
        load_librdmacm()
        with nogil:
            self.channel = rdma.create_event_channel()
        created(self.channel, "rdma_create_event_channel")
        close_in_children(self.channel.fd)
        with nogil:
            result = rdma.create_id(self.channel, &self.id, NULL, abi.RDMA_PS_UDP)
        check(result, "rdma_create_id")
        with nogil:
            result = rdma.bind_addr(self.id, here)
        check(result, "rdma_bind_addr")
        note_context(self.id)
        with nogil:
            result = rdma.join_multicast(self.id, group, NULL)
        check(result, "rdma_join_multicast")
        self.read_answer()

    cdef read_answer(self):
        cdef abi.rdma_cm_event* event
        while True:
            with nogil:
                result = rdma.get_cm_event(self.channel, &event)
            if result == 0 or errno != EINTR:
                break
        check(result, "rdma_get_cm_event")
        try:
            if event.event != abi.RDMA_CM_EVENT_MULTICAST_JOIN:
                raise failure(event.status or ENODEV, "rdma_join_multicast")
            self.mgid, self.lid = event.param.ud.ah_attr.grh.dgid, event.param.ud.ah_attr.dlid
            self.qkey = event.param.ud.qkey
        finally:
            rdma.ack_cm_event(event)

    def destroy(self):
        cdef char* group = self.group
        with self.qp.lock:
            result = self.qp.detach(self)
        if self.channel != NULL:
            forget(self.channel.fd)
            with nogil:
                if self.id != NULL:
                    rdma.leave_multicast(self.id, group)  # fails, harmlessly, unless it has joined
                    rdma.destroy_id(self.id)
                rdma.destroy_event_channel(self.channel)
            self.channel = NULL
        check(result, "ibv_detach_mcast")


cdef Ah create_ah(abi.ibv_pd* pd, route):
    cdef abi.ibv_ah_attr attr
    cdef Ah ah = Ah.__new__(Ah)
    memset(&attr, 0, sizeof(attr))
    attr.port_num, attr.dlid, attr.sl = route.port, route.remote_lid, route.service_level
    if route.gid_index is not None:
        attr.is_global = True
        memcpy(attr.grh.dgid.raw, <const char*>route.remote_gid, 16)
        attr.grh.sgid_index = route.gid_index
        attr.grh.hop_limit = 64
        attr.grh.traffic_class = route.traffic_class
    with nogil:
        ah.ah = ibv.create_ah(pd, &attr)
    ah.handle = <size_t>created(ah.ah, "ibv_create_ah")
    return ah


cdef class Ah:
    cdef abi.ibv_ah* ah
    cdef readonly size_t handle

    def destroy(self):
        cdef abi.ibv_ah* ah = self.ah
        self.ah = NULL
        if ah != NULL:
            with nogil:
                result = ibv.destroy_ah(ah)
            check(result, "ibv_destroy_ah")
