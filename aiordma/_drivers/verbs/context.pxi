# Contexts: a NIC's capabilities, ports and events.

# No query says which operations take an immediate. InfiniBand and RoCE always have both; on iWARP
# it depends on the vendor. The values are for sends and for writes.
cdef dict IWARP_IMMEDIATES = {
    0x8086: (False, True),  # irdma
    0x1425: (False, True),  # cxgb4, unless its firmware is old
    0x1DED: (True, True),   # erdma
}
cdef uint32_t USUAL_MAX_MESSAGE = 1 << 30  # for a port that reports 0, as mana's do
cdef dict dmabuf_by_nic = {}

# libsiw takes a queue at mmap offset 0x90000 for a failure, and the kernel gives that same offset
# to each retry. So a context starts with an unused CQ, of 1 MiB, that lies across it.
cdef uint32_t SIW_VENDOR = 0x626D74
cdef int SIW_FILLER_ENTRIES = 1 << 15
cdef uint32_t RXE_VENDOR = 0xFFFFFF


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
    cdef int count = 0, i
    cdef Context context = Context.__new__(Context)
    cdef abi.ibv_device** devices = ibv.get_device_list(&count)
    try:
        for i in range(count):
            if devices[i].name.decode() == name:
                with nogil:
                    context.context = ibv.open_device(devices[i])
                created(context.context, "ibv_open_device")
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
    cdef bint is_siw
    cdef abi.ibv_cq* filler
    cdef readonly str name
    cdef readonly object capabilities, srq_traits
    cdef readonly int async_fd

    cdef describe(self):
        cdef abi.ibv_device_attr attr
        check(ibv.query_device(self.context, &attr), "ibv_query_device")
        self.name = self.context.device.name.decode()
        self.is_siw = attr.vendor_id == SIW_VENDOR
        immediates = True, True
        if self.context.device.transport_type == abi.IBV_TRANSPORT_IWARP:
            transport, immediates = "iwarp", IWARP_IMMEDIATES.get(attr.vendor_id, (False, False))
        elif self.port_attr(1).link_layer == abi.IBV_LINK_LAYER_ETHERNET:
            transport = "roce"
        else:
            transport = "infiniband"
        self.capabilities = Capabilities(
            transport=transport,
            send_immediates=immediates[0],
            write_immediates=immediates[1],
            atomics=attr.atomic_cap != 0,
            datagrams=transport != "iwarp" and attr.max_ah > 0,
            shared_receive_queues=attr.max_srq > 0,
            dmabuf=self.has_dmabuf(),
            ports=attr.phys_port_cnt,
            queue_depth=attr.max_qp_wr,
            cq_size=attr.max_cqe,
            sges=attr.max_sge,
            read_sges=min(attr.max_sge, attr.max_sge_rd or attr.max_sge),
            reads_out=attr.max_qp_init_rd_atom,
            reads_in=attr.max_qp_rd_atom,
        )
        self.srq_traits = SrqTraits(
            max_depth=attr.max_srq_wr,
            reports_last_wqe=not self.is_siw,
            drops_partial_receives=attr.vendor_id == RXE_VENDOR,
        )

    cdef bint has_dmabuf(self) except -1:
        """No flag tells, so register a bad fd: only a provider that has dma-bufs looks at it."""
        cdef bint is_looked_at = False
        cdef abi.ibv_pd* pd
        if self.name not in dmabuf_by_nic:
            with nogil:
                pd = ibv.alloc_pd(self.context)
                if pd != NULL:
                    is_looked_at = ibv.reg_dmabuf_mr(pd, 0, 1, 0, -1, 0) == NULL and errno == EBADF
                    ibv.dealloc_pd(pd)
            if pd == NULL:
                return False
            dmabuf_by_nic[self.name] = is_looked_at
        return dmabuf_by_nic[self.name]

    cdef abi.ibv_port_attr port_attr(self, uint8_t port) except *:
        cdef abi.ibv_port_attr attr
        memset(&attr, 0, sizeof(attr))
        with nogil:
            result = ibv.query_port(self.context, port, &attr)
        check(result, "ibv_query_port")
        return attr

    def query_port(self, uint8_t port):
        attr = self.port_attr(port)
        return PortInfo(
            number=port,
            active=attr.state == abi.IBV_PORT_ACTIVE,
            ethernet=attr.link_layer == abi.IBV_LINK_LAYER_ETHERNET,
            lid=attr.lid,
            mtu=128 << attr.active_mtu,
            max_message=attr.max_msg_sz or USUAL_MAX_MESSAGE,
        )

    def needs_grh(self, uint8_t port):
        attr = self.port_attr(port)
        return (
            attr.link_layer == abi.IBV_LINK_LAYER_ETHERNET
            or attr.flags & abi.IBV_QPF_GRH_REQUIRED != 0
        )

    def query_addresses(self, uint8_t port):
        return addresses_of(self.query_gids(port), list_interfaces())

    def query_gids(self, uint8_t port):
        cdef size_t room = 1
        cdef ssize_t count
        for number in range(1, self.capabilities.ports + 1):
            room += self.port_attr(number).gid_tbl_len
        cdef abi.ibv_gid_entry* table = <abi.ibv_gid_entry*>created(
            calloc(room, sizeof(abi.ibv_gid_entry)), "calloc"
        )
        try:
            count = ibv.query_gid_table(self.context, table, room, 0, sizeof(abi.ibv_gid_entry))
            if count < 0:
                raise failure(count, "ibv_query_gid_table")
            gids = [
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
        return without_neighbours(gids, list_interfaces())

    def manual_lid(self, uint8_t port):
        return self.port_attr(port).lid

    def locked_memory_limit(self):
        return locked_memory_limit()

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
        with nogil:
            pd.pd = ibv.alloc_pd(self.context)
        created(pd.pd, "ibv_alloc_pd")
        return pd

    def create_channel(self):
        cdef CompChannel channel = CompChannel.__new__(CompChannel)
        with nogil:
            if self.is_siw and self.filler == NULL:
                self.filler = ibv.create_cq(self.context, SIW_FILLER_ENTRIES, NULL, NULL, 0)
            pointer = ibv.create_comp_channel(self.context)
        channel.wrap(<abi.ibv_comp_channel*>created(pointer, "ibv_create_comp_channel"))
        return channel

    def create_cq(self, int size, CompChannel channel not None):
        cdef Cq cq = Cq.__new__(Cq)
        # Spread the interrupts of many CQs, and of many processes, over the NIC's vectors.
        self.cqs_created += 1
        cdef int vector = (os.getpid() + self.cqs_created) % max(self.context.num_comp_vectors, 1)
        with nogil:
            pointer = ibv.create_cq(self.context, size, NULL, channel.channel, vector)
        cq.wrap(<abi.ibv_cq*>created(pointer, "ibv_create_cq"), channel)
        return cq

    def destroy(self):
        cdef abi.ibv_context* context = self.context
        self.context = NULL
        if context != NULL:
            forget(context.cmd_fd, context.async_fd)
            with nogil:
                if self.filler != NULL:
                    ibv.destroy_cq(self.filler)
                result = ibv.close_device(context)
            check(result, "ibv_close_device")
