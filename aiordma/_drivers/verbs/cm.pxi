# rdma_cm. The QP is never librdmacm's: we name it by number and move it through its states
# ourselves, so that it can live on our own context.

cdef class CmChannel:
    cdef abi.rdma_event_channel* channel
    cdef dict ids
    cdef readonly int fd

    def __init__(self):
        load_libibverbs()
        load_librdmacm()
        with nogil:
            self.channel = rdma.create_event_channel()
        created(self.channel, "rdma_create_event_channel")
        self.ids = {}
        self.fd = self.channel.fd
        os.set_blocking(self.fd, False)
        close_in_children(self.fd)

    cdef CmId wrap(self, abi.rdma_cm_id* pointer):
        cdef CmId cm_id = CmId.__new__(CmId)
        cm_id.id = pointer
        cm_id.channel = self
        cm_id.lock = threading.Lock()
        self.ids[<size_t>pointer] = cm_id
        return cm_id

    def create_id(self):
        cdef abi.rdma_cm_id* pointer
        with nogil:
            result = rdma.create_id(self.channel, &pointer, NULL, abi.RDMA_PS_TCP)
        check(result, "rdma_create_id")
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
        cdef abi.rdma_event_channel* channel = self.channel
        self.channel = NULL
        if channel != NULL:
            forget(self.fd)
            with nogil:
                rdma.destroy_event_channel(channel)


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
    param.srq = qp.has_srq
    param.qp_num = qp.qp_num
    return param


cdef endpoint_at(void* storage):
    return Endpoint(*unpack_sockaddr((<char*>storage)[:sizeof(abi.sockaddr_storage)]))


cdef class CmId:
    cdef abi.rdma_cm_id* id
    cdef CmChannel channel
    cdef object lock  # so that no thread destroys it while another is in a call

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
        cdef char* here = packed
        with self.lock:
            cm_id = self.live()
            if ipv6_only:
                check(rdma.set_option(
                    cm_id, abi.RDMA_OPTION_ID, abi.RDMA_OPTION_ID_AFONLY, &ipv6_only, sizeof(int)
                ), "rdma_set_option")
            with nogil:
                result = rdma.bind_addr(cm_id, here)
            check(result, "rdma_bind_addr")
            note_context(cm_id)
            with nogil:
                result = rdma.listen(cm_id, backlog)
            check(result, "rdma_listen")

    def resolve_address(self, source, peer, double seconds):
        cdef bytes packed_source = b"" if source is None else pack_sockaddr(source, 0)
        cdef bytes packed_peer = pack_sockaddr(*peer)
        cdef char* here = <char*>packed_source if packed_source else NULL
        cdef char* there = packed_peer
        with self.lock:
            cm_id = self.live()
            with nogil:
                result = rdma.resolve_addr(cm_id, here, there, <int>(seconds * 1000) + 1)
            check(result, "rdma_resolve_addr")

    def resolve_route(self, uint8_t traffic_class, double seconds):
        with self.lock:
            cm_id = self.live()
            if traffic_class:
                check(rdma.set_option(
                    cm_id, abi.RDMA_OPTION_ID, abi.RDMA_OPTION_ID_TOS, &traffic_class, 1
                ), "rdma_set_option")
            with nogil:
                result = rdma.resolve_route(cm_id, <int>(seconds * 1000) + 1)
            check(result, "rdma_resolve_route")

    def connect(self, Qp qp not None, transport, bytes private_data not None):
        param = connection_param(qp, transport, private_data)
        with self.lock:
            cm_id = self.live()
            with nogil:
                result = rdma.connect(cm_id, &param)
            check(result, "rdma_connect")

    cdef int path_for(self, int state, abi.ibv_qp_attr* attr) except -1:
        """Fill in what the connection knows for a state, and return the mask of it."""
        cdef int mask = 0
        memset(attr, 0, sizeof(abi.ibv_qp_attr))
        attr.qp_state = state
        with self.lock:
            cm_id = self.live()
            with nogil:
                result = rdma.init_qp_attr(cm_id, attr, &mask)
            check(result, "rdma_init_qp_attr")
        return mask

    def path_mtu(self):
        cdef abi.ibv_qp_attr attr
        if self.path_for(abi.IBV_QPS_RTR, &attr) & abi.IBV_QP_PATH_MTU:
            return 128 << attr.path_mtu
        return None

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
        with self.lock:
            cm_id = self.live()
            with nogil:
                result = rdma.establish(cm_id)
            check(result, "rdma_establish")

    def accept(self, Qp qp not None, transport, bytes private_data not None):
        param = connection_param(qp, transport, private_data)
        with self.lock:
            cm_id = self.live()
            with nogil:
                result = rdma.accept(cm_id, &param)
            check(result, "rdma_accept")

    def reject(self, bytes private_data not None):
        cdef const char* data = private_data
        cdef uint8_t size = len(private_data)
        with self.lock:
            cm_id = self.live()
            with nogil:
                result = rdma.reject(cm_id, data, size)
            check(result, "rdma_reject")

    def disconnect(self):
        with self.lock:
            cm_id = self.live()
            with nogil:
                result = rdma.disconnect(cm_id)
            check(result, "rdma_disconnect")

    def destroy(self):
        cdef abi.rdma_cm_id* cm_id
        with self.lock:
            cm_id, self.id = self.id, NULL
        if cm_id == NULL:
            return
        with nogil:
            rdma.disconnect(cm_id)  # fails, harmlessly, unless it is connected
            result = rdma.destroy_id(cm_id)
        try:
            check(result, "rdma_destroy_id")
        finally:
            # Its events can come until now, and a new id may already have its address.
            if self.channel.ids.get(<size_t>cm_id) is self:
                del self.channel.ids[<size_t>cm_id]
