# Contexts, protection domains and memory regions.

cdef check_fds():
    """Short of fds, libibverbs lists no device and reports no error; so cause that error."""
    with ExitStack() as fds:
        for _ in range(3):
            fds.callback(os.close, os.open("/", os.O_PATH))


def nic_names():
    check_fds()
    load_libibverbs()
    cdef int count = 0
    cdef abi.ibv_device** devices = ibv.get_device_list(&count)
    if devices == NULL:  # the kernel has no RDMA support
        return []
    names = [devices[i].name.decode() for i in range(count)]
    ibv.free_device_list(devices)
    return sorted(names)


def open_context(str name):
    """Our own context, not librdmacm's: its events then reach one loop, and we can close it."""
    check_fds()
    load_libibverbs()
    cdef int count = 0
    cdef Context context = Context.__new__(Context)
    cdef abi.ibv_device** devices = ibv.get_device_list(&count)
    try:
        for i in range(count):
            if devices[i].name.decode() == name:
                context.context = <abi.ibv_context*>created(
                    ibv.open_device(devices[i]), "ibv_open_device"
                )
                break
        else:
            raise failure(ENODEV, "ibv_get_device_list")
    finally:
        if devices != NULL:
            ibv.free_device_list(devices)
    try:
        context.describe()
    except OSError:
        context.destroy()
        raise
    context.async_fd = context.context.async_fd
    os.set_blocking(context.async_fd, False)
    close_in_children(context.context.cmd_fd, context.async_fd)
    nic_of_node[context.context.device.dev_name.decode()] = name
    return context


cdef class Context:
    cdef abi.ibv_context* context
    cdef unsigned cqs_created
    cdef readonly str name
    cdef readonly object limits
    cdef readonly int async_fd

    cdef describe(self):
        cdef abi.ibv_device_attr attr
        check(ibv.query_device(self.context, &attr), "ibv_query_device")
        self.name = self.context.device.name.decode()
        self.limits = Limits(
            ports=attr.phys_port_cnt,
            queue_depth=attr.max_qp_wr,
            cq_size=attr.max_cqe,
            sges=min(attr.max_sge, attr.max_sge_rd or attr.max_sge),
            reads_out=attr.max_qp_init_rd_atom,
            reads_in=attr.max_qp_rd_atom,
            atomics=attr.atomic_cap != 0,
        )

    cdef abi.ibv_port_attr port_attr(self, uint8_t port) except *:
        cdef abi.ibv_port_attr attr
        memset(&attr, 0, sizeof(attr))
        check(ibv.query_port(self.context, port, &attr), "ibv_query_port")
        return attr

    def query_port(self, uint8_t port):
        attr = self.port_attr(port)
        return PortInfo(
            number=port,
            active=attr.state == abi.IBV_PORT_ACTIVE,
            ethernet=attr.link_layer == abi.IBV_LINK_LAYER_ETHERNET,
            lid=attr.lid,
            mtu=128 << attr.active_mtu,
            max_message=attr.max_msg_sz,
        )

    def query_gids(self, uint8_t port):
        cdef size_t room = 1
        cdef ssize_t count
        for number in range(1, self.limits.ports + 1):
            room += self.port_attr(number).gid_tbl_len
        cdef abi.ibv_gid_entry* table = <abi.ibv_gid_entry*>created(
            calloc(room, sizeof(abi.ibv_gid_entry)), "calloc"
        )
        try:
            count = ibv.query_gid_table(self.context, table, room, 0, sizeof(abi.ibv_gid_entry))
            if count < 0:
                raise failure(count, "ibv_query_gid_table")
            return [
                Gid(
                    index=table[i].gid_index,
                    raw=(<char*>table[i].gid.raw)[:16],
                    type=GidType(table[i].gid_type),
                )
                for i in range(count)
                if table[i].port_num == port
            ]
        finally:
            free(table)

    def manual_lid(self, uint8_t port):
        return self.port_attr(port).lid

    def locked_memory_limit(self):
        limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
        return None if limit == resource.RLIM_INFINITY else limit

    def get_async_event(self):
        cdef abi.ibv_async_event event
        if ibv.get_async_event(self.context, &event):
            if errno == EAGAIN:
                return None
            raise failure(errno, "ibv_get_async_event")
        copy = event.event_type, <size_t>event.element.cq
        ibv.ack_async_event(&event)
        return copy

    def alloc_pd(self):
        cdef Pd pd = Pd.__new__(Pd)
        pd.pd = <abi.ibv_pd*>created(ibv.alloc_pd(self.context), "ibv_alloc_pd")
        return pd

    def create_channel(self):
        cdef Channel channel = Channel.__new__(Channel)
        channel.wrap(<abi.ibv_comp_channel*>created(
            ibv.create_comp_channel(self.context), "ibv_create_comp_channel"
        ))
        return channel

    def create_cq(self, int size, Channel channel not None):
        cdef Cq cq = Cq.__new__(Cq)
        # Spread the interrupts of many CQs, and of many processes, over the NIC's vectors.
        self.cqs_created += 1
        vector = (os.getpid() + self.cqs_created) % max(self.context.num_comp_vectors, 1)
        cq.wrap(<abi.ibv_cq*>created(
            ibv.create_cq(self.context, size, NULL, channel.channel, vector), "ibv_create_cq"
        ), channel)
        return cq

    def destroy(self):
        cdef abi.ibv_context* context = self.context
        self.context = NULL
        if context != NULL:
            forget(context.cmd_fd, context.async_fd)
            check(ibv.close_device(context), "ibv_close_device")


cdef class Pd:
    cdef abi.ibv_pd* pd

    def register(self, size_t addr, size_t nbytes, int access):
        cdef Mr mr = Mr.__new__(Mr)
        cdef int code
        with nogil:
            mr.mr = ibv.reg_mr(self.pd, <void*>addr, nbytes, access)
            code = errno
        if mr.mr == NULL:
            raise failure(code, "ibv_reg_mr")
        mr.lkey = mr.mr.lkey
        mr.rkey = mr.mr.rkey
        return mr

    def create_qp(self, Cq send_cq not None, Cq recv_cq not None, capacity, uint8_t port):
        cdef abi.ibv_qp_init_attr init
        cdef abi.ibv_qp_attr attr
        cdef Qp qp = Qp.__new__(Qp)
        memset(&init, 0, sizeof(init))
        init.send_cq = send_cq.cq
        init.recv_cq = recv_cq.cq
        init.qp_type = abi.IBV_QPT_RC
        init.cap = abi.ibv_qp_cap(
            capacity.send_depth, capacity.recv_depth, capacity.send_sges, capacity.recv_sges,
            capacity.inline,
        )
        qp.wrap(<abi.ibv_qp*>created(ibv.create_qp(self.pd, &init), "ibv_create_qp"), &init.cap)
        memset(&attr, 0, sizeof(attr))
        attr.port_num = port
        # What a peer may do is decided by each region, not by the QP.
        attr.qp_access_flags = (
            abi.IBV_ACCESS_REMOTE_READ | abi.IBV_ACCESS_REMOTE_WRITE | abi.IBV_ACCESS_REMOTE_ATOMIC
        )
        try:
            qp.move(
                abi.IBV_QPS_INIT, &attr,
                abi.IBV_QP_PKEY_INDEX | abi.IBV_QP_PORT | abi.IBV_QP_ACCESS_FLAGS,
            )
        except OSError:
            qp.destroy()
            raise
        return qp

    def destroy(self):
        cdef abi.ibv_pd* pd = self.pd
        self.pd = NULL
        if pd != NULL:
            check(ibv.dealloc_pd(pd), "ibv_dealloc_pd")


cdef class Mr:
    cdef abi.ibv_mr* mr
    cdef readonly uint32_t lkey
    cdef readonly uint32_t rkey

    def destroy(self):
        cdef abi.ibv_mr* mr = self.mr
        cdef int result
        self.mr = NULL
        if mr != NULL:
            with nogil:
                result = ibv.dereg_mr(mr)
            check(result, "ibv_dereg_mr")
