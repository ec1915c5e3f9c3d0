"""The hot path between the engine and a driver: post, poll and arm, on verbs' own structs.

A driver in C overrides the `c_` methods. A driver in Python inherits them, and they translate to
its `poll`, `arm`, `post_send` and `post_recv`; see hot_path.pyi. All return 0 or an errno, but for
polling, which returns a count or a negative errno.
"""

from cpython.buffer cimport PyBUF_WRITE
from cpython.memoryview cimport PyMemoryView_FromMemory

from .abi cimport (
    IBV_WC_GRH, IBV_WC_WITH_IMM, IBV_WR_ATOMIC_CMP_AND_SWP, IBV_WR_ATOMIC_FETCH_AND_ADD, ibv_sge,
)


def view_of(size_t addr, Py_ssize_t nbytes):
    """The memory at an address, as a NIC sees it. The caller answers for its being there."""
    return PyMemoryView_FromMemory(<char*>addr, nbytes, PyBUF_WRITE)


cdef list scatter_list(ibv_sge* entries, int count):
    return [(entries[i].addr, entries[i].length, entries[i].lkey) for i in range(count)]


cdef int post_receives(queue, ibv_recv_wr* chain) except? -1:
    try:
        while chain != NULL:
            queue.post_recv(chain.wr_id, scatter_list(chain.sg_list, chain.num_sge))
            chain = chain.next
    except OSError as error:
        return error.errno
    return 0


cdef class DriverCq:
    cdef int c_poll(self, int count, ibv_wc* entries) except? -1:
        cdef ibv_wc* entry = entries
        try:
            polled = self.poll(count)
        except OSError as error:
            return -error.errno
        for wr_id, status, opcode, nbytes, imm, qp_num, origin in polled:
            entry.wr_id = wr_id
            entry.status = status
            entry.opcode = opcode
            entry.vendor_err = 0
            entry.byte_len = nbytes
            entry.wc_flags = 0 if imm is None else IBV_WC_WITH_IMM
            entry.imm_data = htonl(imm or 0)
            entry.qp_num = qp_num
            if origin is not None:
                entry.src_qp, entry.slid, has_grh = origin
                entry.wc_flags |= IBV_WC_GRH if has_grh else 0
            entry += 1
        return entry - entries

    cdef int c_arm(self) except? -1:
        try:
            self.arm()
        except OSError as error:
            return error.errno
        return 0


cdef class DriverQp:
    cdef int c_post_send(self, ibv_send_wr* chain) except? -1:
        try:
            while chain != NULL:
                if chain.opcode in (IBV_WR_ATOMIC_CMP_AND_SWP, IBV_WR_ATOMIC_FETCH_AND_ADD):
                    target = (
                        chain.wr.atomic.remote_addr, chain.wr.atomic.rkey,
                        chain.wr.atomic.compare_add, chain.wr.atomic.swap,
                    )
                elif self.is_datagram:
                    target = (
                        <size_t>chain.wr.ud.ah, chain.wr.ud.remote_qpn, chain.wr.ud.remote_qkey, 0
                    )
                else:
                    target = (chain.wr.rdma.remote_addr, chain.wr.rdma.rkey, 0, 0)
                self.post_send(
                    chain.wr_id, chain.opcode, chain.send_flags,
                    scatter_list(chain.sg_list, chain.num_sge), ntohl(chain.imm_data), target,
                )
                chain = chain.next
        except OSError as error:
            return error.errno
        return 0

    cdef int c_post_recv(self, ibv_recv_wr* chain) except? -1:
        return post_receives(self, chain)


cdef class DriverSrq:
    cdef int c_post_recv(self, ibv_recv_wr* chain) except? -1:
        return post_receives(self, chain)
