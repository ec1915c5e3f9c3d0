# Protection domains, memory regions, and creating QPs and SRQs.

# mlx5 puts a small message in the CQE, from which polling copies it with the CPU. That crashes if
# the receive's buffer is a GPU's. It reads this variable in each ibv_create_qp. The environment
# points at this array, so that changing the value is safe while other threads read it.
cdef char SCATTER_TO_CQE[22]
memcpy(SCATTER_TO_CQE, b"MLX5_SCATTER_TO_CQE=1", 22)
cdef int dma_only_qps_under_way = 0


cdef abi.ibv_qp* create_qp(abi.ibv_pd* pd, abi.ibv_qp_init_attr* init, bint dma_only) except NULL:
    global dma_only_qps_under_way
    cdef char* value = getenv(b"MLX5_SCATTER_TO_CQE")
    if dma_only:
        if value == NULL or strcmp(value, b"0"):
            putenv(SCATTER_TO_CQE)
        SCATTER_TO_CQE[20] = b"0"
        dma_only_qps_under_way += 1
    with nogil:
        qp = ibv.create_qp(pd, init)
    if dma_only:
        dma_only_qps_under_way -= 1
        if not dma_only_qps_under_way:
            SCATTER_TO_CQE[20] = b"1"
    return <abi.ibv_qp*>created(qp, "ibv_create_qp")


cdef class Pd:
    cdef abi.ibv_pd* pd

    def register(self, size_t addr, size_t nbytes, int access):
        cdef Mr mr = Mr.__new__(Mr)
        with nogil:
            mr.mr = ibv.reg_mr(self.pd, <void*>addr, nbytes, access)
        created(mr.mr, "ibv_reg_mr")
        mr.lkey = mr.mr.lkey
        mr.rkey = mr.mr.rkey
        return mr

    def register_dmabuf(self, int fd, uint64_t offset, uint64_t addr, size_t nbytes, int access):
        cdef Mr mr = Mr.__new__(Mr)
        with nogil:
            mr.mr = ibv.reg_dmabuf_mr(self.pd, offset, nbytes, addr, fd, access)
        created(mr.mr, "ibv_reg_dmabuf_mr")
        mr.lkey = mr.mr.lkey
        mr.rkey = mr.mr.rkey
        return mr

    def create_qp(
        self, Cq send_cq not None, Cq recv_cq not None, capacity, uint8_t port,
        uint16_t pkey_index=0, bint dma_only=False, Srq srq=None,
    ):
        cdef abi.ibv_qp_init_attr init
        cdef abi.ibv_qp_attr attr
        cdef Qp qp = Qp.__new__(Qp)
        memset(&init, 0, sizeof(init))
        init.send_cq = send_cq.cq
        init.recv_cq = recv_cq.cq
        init.srq = NULL if srq is None else srq.srq
        init.qp_type = abi.IBV_QPT_RC
        init.cap = abi.ibv_qp_cap(
            capacity.send_depth, capacity.recv_depth, capacity.send_sges, capacity.recv_sges,
            capacity.inline,
        )
        qp.wrap(create_qp(self.pd, &init, dma_only), &init.cap)
        memset(&attr, 0, sizeof(attr))
        attr.port_num = port
        attr.pkey_index = pkey_index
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

    def create_datagram_qp(self, Cq cq not None, capacity, port, pkey_index, qkey):
        return create_datagram_qp(self.pd, cq, capacity, port, pkey_index, qkey)

    def create_ah(self, route):
        return create_ah(self.pd, route)

    def create_srq(self, uint32_t depth):
        cdef abi.ibv_srq_init_attr init
        cdef Srq srq = Srq.__new__(Srq)
        memset(&init, 0, sizeof(init))
        init.attr = abi.ibv_srq_attr(depth, 1, 0)
        with nogil:
            srq.srq = ibv.create_srq(self.pd, &init)
        srq.handle = <size_t>created(srq.srq, "ibv_create_srq")
        return srq

    def destroy(self):
        cdef abi.ibv_pd* pd = self.pd
        self.pd = NULL
        if pd != NULL:
            with nogil:
                result = ibv.dealloc_pd(pd)
            check(result, "ibv_dealloc_pd")


cdef class Mr:
    cdef abi.ibv_mr* mr
    cdef readonly uint32_t lkey
    cdef readonly uint32_t rkey

    def destroy(self):
        cdef abi.ibv_mr* mr = self.mr
        self.mr = NULL
        if mr != NULL:
            with nogil:
                result = ibv.dereg_mr(mr)
            check(result, "ibv_dereg_mr")
