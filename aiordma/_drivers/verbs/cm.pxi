# rdma_cm. The QP is never librdmacm's: we name it by number and move it through its states
# ourselves, so that it can live on our own context.

cdef class CmChannel:
    cdef abi.rdma_event_channel* channel
    cdef dict ids
    cdef readonly int fd

    def __init__(self):
        load_libibverbs()
        load_librdmacm()
        self.channel = <abi.rdma_event_channel*>created(
            rdma.create_event_channel(), "rdma_create_event_channel"
        )
        self.ids = {}
        self.fd = self.channel.fd
        os.set_blocking(self.fd, False)
        close_in_children(self.fd)

    cdef CmId wrap(self, abi.rdma_cm_id* pointer):
        cdef CmId cm_id = CmId.__new__(CmId)
        cm_id.id = pointer
        cm_id.channel = self
        self.ids[<size_t>pointer] = cm_id
        return cm_id

    def create_id(self):
        cdef abi.rdma_cm_id* pointer
        check(rdma.create_id(self.channel, &pointer, NULL, abi.RDMA_PS_TCP), "rdma_create_id")
        return self.wrap(pointer)

    def get_event(self):
        cdef abi.rdma_cm_event* event
        if rdma.get_cm_event(self.channel, &event):
            if errno == EAGAIN:
                return None
            raise failure(errno, "rdma_get_cm_event")
        cdef abi.rdma_conn_param* param = &event.param.conn
        cdef bint is_request = event.event == abi.RDMA_CM_EVENT_CONNECT_REQUEST
        cdef const char* data = <const char*>param.private_data
        try:
            node = note_context(event.id)
            if event.event == abi.RDMA_CM_EVENT_DEVICE_REMOVAL:
                release_librdmacms_context(node)
            return CmEvent(
                event.event,
                self.wrap(event.id) if is_request else self.ids[<size_t>event.id],
                self.ids[<size_t>event.listen_id] if is_request else None,
                event.status,
                b"" if data == NULL else data[:param.private_data_len],
                param.initiator_depth,
                param.responder_resources,
            )
        finally:
            rdma.ack_cm_event(event)  # before anyone acts on it: destroying an id waits for this

    def destroy(self):
        if self.channel != NULL:
            forget(self.fd)
            rdma.destroy_event_channel(self.channel)
            self.channel = NULL


cdef note_context(abi.rdma_cm_id* pointer):
    cdef abi.ibv_context* context = pointer.verbs
    if context == NULL:  # a wildcard listener, or an address that did not resolve
        return None
    node = context.device.dev_name.decode()
    note_librdmacms_context(node, context.cmd_fd, context.async_fd)
    return node


cdef abi.rdma_conn_param connection_param(Qp qp, transport, bytes private_data) except *:
    cdef abi.rdma_conn_param param
    memset(&param, 0, sizeof(param))
    param.private_data = <const char*>private_data
    param.private_data_len = len(private_data)
    param.initiator_depth = transport.reads_out
    param.responder_resources = transport.reads_in
    param.retry_count = transport.retries
    param.rnr_retry_count = transport.rnr_retries
    param.qp_num = qp.qp_num
    return param


cdef endpoint_at(void* storage):
    return Endpoint(*unpack_sockaddr((<char*>storage)[:sizeof(abi.sockaddr_storage)]))


cdef class CmId:
    cdef abi.rdma_cm_id* id
    cdef CmChannel channel

    cdef abi.rdma_cm_id* live(self) except NULL:
        if self.id == NULL:
            raise failure(EBADF, "rdma_cm")
        return self.id

    @property
    def nic(self):
        return None if self.live().verbs == NULL else self.id.verbs.device.name.decode()

    @property
    def port(self):
        return self.live().port_num

    @property
    def local(self):
        return endpoint_at(&self.live().route.addr.src_storage)

    @property
    def peer(self):
        return endpoint_at(&self.live().route.addr.dst_storage)

    def listen(self, address, int backlog, int ipv6_only):
        cdef bytes packed = pack_sockaddr(*address)
        if ipv6_only:
            check(rdma.set_option(
                self.live(), abi.RDMA_OPTION_ID, abi.RDMA_OPTION_ID_AFONLY, &ipv6_only, sizeof(int)
            ), "rdma_set_option")
        check(rdma.bind_addr(self.live(), <char*>packed), "rdma_bind_addr")
        note_context(self.id)
        check(rdma.listen(self.id, backlog), "rdma_listen")

    def resolve_address(self, source, peer, double seconds):
        cdef bytes here = b"" if source is None else pack_sockaddr(source, 0)
        cdef bytes there = pack_sockaddr(*peer)
        check(rdma.resolve_addr(
            self.live(), <char*>here if here else NULL, <char*>there, <int>(seconds * 1000) + 1
        ), "rdma_resolve_addr")

    def resolve_route(self, uint8_t traffic_class, double seconds):
        if traffic_class:
            check(rdma.set_option(
                self.live(), abi.RDMA_OPTION_ID, abi.RDMA_OPTION_ID_TOS, &traffic_class, 1
            ), "rdma_set_option")
        check(rdma.resolve_route(self.live(), <int>(seconds * 1000) + 1), "rdma_resolve_route")

    def connect(self, Qp qp not None, transport, bytes private_data not None):
        param = connection_param(qp, transport, private_data)
        check(rdma.connect(self.live(), &param), "rdma_connect")

    cdef int path_for(self, int state, abi.ibv_qp_attr* attr) except -1:
        """Fill in what the connection knows for a state, and return the mask of it."""
        cdef int mask = 0
        memset(attr, 0, sizeof(abi.ibv_qp_attr))
        attr.qp_state = state
        check(rdma.init_qp_attr(self.live(), attr, &mask), "rdma_init_qp_attr")
        return mask

    def path_mtu(self):
        cdef abi.ibv_qp_attr attr
        if self.path_for(abi.IBV_QPS_RTR, &attr) & abi.IBV_QP_PATH_MTU:
            return 128 << attr.path_mtu
        return 4096  # iWARP leaves the matter to TCP

    def attach(self, Qp qp not None, transport):
        cdef abi.ibv_qp_attr attr
        for state in (abi.IBV_QPS_INIT, abi.IBV_QPS_RTR, abi.IBV_QPS_RTS):
            mask = self.path_for(state, &attr)
            set_transport(&attr, transport)
            attr.ah_attr.sl = transport.service_level or attr.ah_attr.sl
            attr.ah_attr.grh.traffic_class = (
                transport.traffic_class or attr.ah_attr.grh.traffic_class
            )
            qp.modify(&attr, mask)  # on iWARP the mask leaves the last step to the kernel

    def establish(self):
        check(rdma.establish(self.live()), "rdma_establish")

    def accept(self, Qp qp not None, transport, bytes private_data not None):
        param = connection_param(qp, transport, private_data)
        check(rdma.accept(self.live(), &param), "rdma_accept")

    def reject(self, bytes private_data not None):
        check(rdma.reject(self.live(), <const char*>private_data, len(private_data)), "rdma_reject")

    def destroy(self):
        cdef abi.rdma_cm_id* pointer = self.id
        self.id = NULL
        if pointer != NULL:
            del self.channel.ids[<size_t>pointer]
            rdma.disconnect(pointer)  # fails, harmlessly, unless it is connected
            check(rdma.destroy_id(pointer), "rdma_destroy_id")
