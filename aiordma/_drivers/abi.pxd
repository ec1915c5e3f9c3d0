# What Cython may use of abi.h. tests/test_abi.py reads this file: keep one name to a line.

from libc.stdint cimport uint8_t, uint16_t, uint32_t, uint64_t


cdef extern from "<sys/socket.h>" nogil:
    struct sockaddr_storage:
        pass


cdef extern from "abi.h" nogil:
    enum:
        IBV_WR_RDMA_WRITE
        IBV_WR_RDMA_WRITE_WITH_IMM
        IBV_WR_SEND
        IBV_WR_SEND_WITH_IMM
        IBV_WR_RDMA_READ
        IBV_WR_ATOMIC_CMP_AND_SWP
        IBV_WR_ATOMIC_FETCH_AND_ADD
        IBV_SEND_FENCE
        IBV_SEND_SIGNALED
        IBV_SEND_INLINE
        IBV_WC_SUCCESS
        IBV_WC_WR_FLUSH_ERR
        IBV_WC_RECV_RDMA_WITH_IMM
        IBV_WC_GRH
        IBV_WC_WITH_IMM
        IBV_ACCESS_REMOTE_WRITE
        IBV_ACCESS_REMOTE_READ
        IBV_ACCESS_REMOTE_ATOMIC
        IBV_QPT_RC
        IBV_QPT_UD
        IBV_QPS_INIT
        IBV_QPS_RTR
        IBV_QPS_RTS
        IBV_QPS_ERR
        IBV_QP_STATE
        IBV_QP_ACCESS_FLAGS
        IBV_QP_PKEY_INDEX
        IBV_QP_PORT
        IBV_QP_QKEY
        IBV_QP_AV
        IBV_QP_PATH_MTU
        IBV_QP_TIMEOUT
        IBV_QP_RETRY_CNT
        IBV_QP_RNR_RETRY
        IBV_QP_RQ_PSN
        IBV_QP_MAX_QP_RD_ATOMIC
        IBV_QP_MIN_RNR_TIMER
        IBV_QP_SQ_PSN
        IBV_QP_MAX_DEST_RD_ATOMIC
        IBV_QP_CAP
        IBV_QP_DEST_QPN
        IBV_PORT_ACTIVE
        IBV_LINK_LAYER_ETHERNET
        IBV_QPF_GRH_REQUIRED
        IBV_TRANSPORT_IWARP
        IBV_FORK_UNNEEDED
        RDMA_PS_TCP
        RDMA_PS_UDP
        RDMA_OPTION_ID
        RDMA_OPTION_ID_TOS
        RDMA_OPTION_ID_AFONLY
        RDMA_CM_EVENT_CONNECT_REQUEST
        RDMA_CM_EVENT_DEVICE_REMOVAL
        RDMA_CM_EVENT_MULTICAST_JOIN

    union ibv_gid:
        uint8_t raw[16]

    struct ibv_gid_entry:
        ibv_gid gid
        uint32_t gid_index
        uint32_t port_num
        uint32_t gid_type
        uint32_t ndev_ifindex

    struct ibv_device:
        int transport_type
        char name[64]
        char dev_name[64]

    struct ibv_device_attr:
        uint32_t vendor_id
        int max_qp_wr
        int max_sge
        int max_sge_rd
        int max_cqe
        int max_qp_rd_atom
        int max_qp_init_rd_atom
        int atomic_cap
        int max_ah
        int max_srq
        int max_srq_wr
        uint8_t phys_port_cnt

    struct ibv_port_attr:
        int state
        int active_mtu
        int gid_tbl_len
        uint32_t max_msg_sz
        uint16_t lid
        uint8_t link_layer
        uint8_t flags

    struct ibv_sge:
        uint64_t addr
        uint32_t length
        uint32_t lkey

    struct rdma_target:
        uint64_t remote_addr
        uint32_t rkey

    struct atomic_target:
        uint64_t remote_addr
        uint64_t compare_add
        uint64_t swap
        uint32_t rkey

    struct ibv_ah:
        ibv_context* context

    struct ud_target:
        ibv_ah* ah
        uint32_t remote_qpn
        uint32_t remote_qkey

    union any_target:
        rdma_target rdma
        atomic_target atomic
        ud_target ud

    struct ibv_send_wr:
        uint64_t wr_id
        ibv_send_wr* next
        ibv_sge* sg_list
        int num_sge
        int opcode
        unsigned send_flags
        uint32_t imm_data
        any_target wr

    struct ibv_recv_wr:
        uint64_t wr_id
        ibv_recv_wr* next
        ibv_sge* sg_list
        int num_sge

    struct ibv_wc:
        uint64_t wr_id
        int status
        int opcode
        uint32_t vendor_err
        uint32_t byte_len
        uint32_t imm_data
        uint32_t qp_num
        uint32_t src_qp
        unsigned wc_flags
        uint16_t slid

    struct ibv_context_ops:
        int (*poll_cq)(ibv_cq*, int, ibv_wc*) noexcept
        int (*req_notify_cq)(ibv_cq*, int) noexcept
        int (*post_srq_recv)(ibv_srq*, ibv_recv_wr*, ibv_recv_wr**) noexcept
        int (*post_send)(ibv_qp*, ibv_send_wr*, ibv_send_wr**) noexcept
        int (*post_recv)(ibv_qp*, ibv_recv_wr*, ibv_recv_wr**) noexcept

    struct ibv_context:
        ibv_device* device
        ibv_context_ops ops
        int cmd_fd
        int async_fd
        int num_comp_vectors

    struct ibv_pd:
        ibv_context* context

    struct ibv_mr:
        ibv_context* context
        ibv_pd* pd
        void* addr
        size_t length
        uint32_t lkey
        uint32_t rkey

    struct ibv_comp_channel:
        ibv_context* context
        int fd

    struct ibv_cq:
        ibv_context* context
        ibv_comp_channel* channel
        int cqe
        uint32_t comp_events_completed

    struct ibv_srq:
        ibv_context* context

    struct ibv_srq_attr:
        uint32_t max_wr
        uint32_t max_sge
        uint32_t srq_limit

    struct ibv_srq_init_attr:
        ibv_srq_attr attr

    struct ibv_qp:
        ibv_context* context
        ibv_pd* pd
        ibv_cq* send_cq
        ibv_cq* recv_cq
        ibv_srq* srq
        uint32_t qp_num
        int qp_type

    struct ibv_qp_cap:
        uint32_t max_send_wr
        uint32_t max_recv_wr
        uint32_t max_send_sge
        uint32_t max_recv_sge
        uint32_t max_inline_data

    struct ibv_qp_init_attr:
        ibv_cq* send_cq
        ibv_cq* recv_cq
        ibv_srq* srq
        ibv_qp_cap cap
        int qp_type

    struct ibv_global_route:
        ibv_gid dgid
        uint8_t sgid_index
        uint8_t hop_limit
        uint8_t traffic_class

    struct ibv_ah_attr:
        ibv_global_route grh
        uint16_t dlid
        uint8_t sl
        uint8_t is_global
        uint8_t port_num

    struct ibv_qp_attr:
        int qp_state
        int path_mtu
        uint32_t qkey
        uint32_t rq_psn
        uint32_t sq_psn
        uint32_t dest_qp_num
        unsigned qp_access_flags
        ibv_qp_cap cap
        ibv_ah_attr ah_attr
        uint16_t pkey_index
        uint8_t max_rd_atomic
        uint8_t max_dest_rd_atomic
        uint8_t min_rnr_timer
        uint8_t port_num
        uint8_t timeout
        uint8_t retry_cnt
        uint8_t rnr_retry

    union any_element:
        ibv_cq* cq

    struct ibv_async_event:
        any_element element
        int event_type

    struct rdma_event_channel:
        int fd

    struct rdma_addr:
        sockaddr_storage src_storage
        sockaddr_storage dst_storage

    struct rdma_route:
        rdma_addr addr

    struct rdma_cm_id:
        ibv_context* verbs
        rdma_route route
        uint8_t port_num

    struct rdma_conn_param:
        const void* private_data
        uint8_t private_data_len
        uint8_t responder_resources
        uint8_t initiator_depth
        uint8_t retry_count
        uint8_t rnr_retry_count
        uint8_t srq
        uint32_t qp_num

    struct rdma_ud_param:
        ibv_ah_attr ah_attr
        uint32_t qp_num
        uint32_t qkey

    union any_param:
        rdma_conn_param conn
        rdma_ud_param ud

    struct rdma_cm_event:
        rdma_cm_id* id
        rdma_cm_id* listen_id
        int event
        int status
        any_param param
