from libc.stdint cimport uint32_t

from .abi cimport ibv_recv_wr, ibv_send_wr, ibv_wc


cdef extern from "<arpa/inet.h>" nogil:
    uint32_t htonl(uint32_t)
    uint32_t ntohl(uint32_t)


cdef class DriverCq:
    cdef public size_t handle
    cdef public int size
    cdef public object owner
    cdef bint needs_no_loop  # entries appear though the loop does not turn

    cdef int c_poll(self, int count, ibv_wc* entries) except? -1
    cdef int c_arm(self) except? -1


cdef class DriverQp:
    cdef public size_t handle
    cdef public uint32_t qp_num
    cdef public object capacity
    cdef public bint is_datagram

    cdef int c_post_send(self, ibv_send_wr* chain) except? -1
    cdef int c_post_recv(self, ibv_recv_wr* chain) except? -1


cdef class DriverSrq:
    cdef public size_t handle

    cdef int c_post_recv(self, ibv_recv_wr* chain) except? -1
