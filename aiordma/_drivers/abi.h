/* The part of rdma-core's stable ABI that aiordma uses, so that building needs none of its
 * headers. Fields that we never touch are padding. tests/test_abi.py compares every size, offset
 * and constant named in abi.pxd with the real headers. */
#ifndef AIORDMA_ABI_H
#define AIORDMA_ABI_H

#include <pthread.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/socket.h>

enum {
    IBV_WR_RDMA_WRITE = 0, IBV_WR_RDMA_WRITE_WITH_IMM = 1, IBV_WR_SEND = 2,
    IBV_WR_SEND_WITH_IMM = 3, IBV_WR_RDMA_READ = 4, IBV_WR_ATOMIC_CMP_AND_SWP = 5,
    IBV_WR_ATOMIC_FETCH_AND_ADD = 6,
    IBV_SEND_FENCE = 1, IBV_SEND_SIGNALED = 2, IBV_SEND_INLINE = 8,
    IBV_WC_SUCCESS = 0, IBV_WC_WR_FLUSH_ERR = 5,
    IBV_WC_RECV_RDMA_WITH_IMM = 129, IBV_WC_GRH = 1, IBV_WC_WITH_IMM = 2,
    IBV_ACCESS_REMOTE_WRITE = 2, IBV_ACCESS_REMOTE_READ = 4, IBV_ACCESS_REMOTE_ATOMIC = 8,
    IBV_QPT_RC = 2, IBV_QPT_UD = 4,
    IBV_QPS_INIT = 1, IBV_QPS_RTR = 2, IBV_QPS_RTS = 3, IBV_QPS_ERR = 6,
    IBV_QP_STATE = 1 << 0, IBV_QP_ACCESS_FLAGS = 1 << 3, IBV_QP_PKEY_INDEX = 1 << 4,
    IBV_QP_PORT = 1 << 5, IBV_QP_QKEY = 1 << 6, IBV_QP_AV = 1 << 7, IBV_QP_PATH_MTU = 1 << 8,
    IBV_QP_TIMEOUT = 1 << 9,
    IBV_QP_RETRY_CNT = 1 << 10, IBV_QP_RNR_RETRY = 1 << 11, IBV_QP_RQ_PSN = 1 << 12,
    IBV_QP_MAX_QP_RD_ATOMIC = 1 << 13, IBV_QP_MIN_RNR_TIMER = 1 << 15, IBV_QP_SQ_PSN = 1 << 16,
    IBV_QP_MAX_DEST_RD_ATOMIC = 1 << 17, IBV_QP_CAP = 1 << 19, IBV_QP_DEST_QPN = 1 << 20,
    IBV_PORT_ACTIVE = 4, IBV_LINK_LAYER_ETHERNET = 2, IBV_QPF_GRH_REQUIRED = 1,
    IBV_TRANSPORT_IWARP = 1, IBV_FORK_UNNEEDED = 2,
    RDMA_PS_TCP = 0x106, RDMA_PS_UDP = 0x111,
    RDMA_OPTION_ID = 0, RDMA_OPTION_ID_TOS = 0, RDMA_OPTION_ID_AFONLY = 2,
    RDMA_CM_EVENT_CONNECT_REQUEST = 4, RDMA_CM_EVENT_DEVICE_REMOVAL = 11,
    RDMA_CM_EVENT_MULTICAST_JOIN = 12
};

union ibv_gid { uint8_t raw[16]; uint64_t alignment_[2]; };

struct ibv_gid_entry { union ibv_gid gid; uint32_t gid_index, port_num, gid_type, ndev_ifindex; };

struct ibv_device {
    void *ops_[2]; int node_; int transport_type; char name[64], dev_name[64]; char paths_[512];
};

struct ibv_device_attr {
    uint64_t identity_[12]; uint32_t vendor_id; uint32_t part_[3];
    int max_qp_wr; int flags_; int max_sge, max_sge_rd; int cqs_; int max_cqe; int mrs_pds_[2];
    int max_qp_rd_atom; int reads_[2]; int max_qp_init_rd_atom; int ee_; int atomic_cap;
    int counts_[8]; int max_ah; int fmrs_[2]; int max_srq, max_srq_wr; int srq_sges_;
    uint8_t pkeys_delay_[3]; uint8_t phys_port_cnt;
};

struct ibv_port_attr {
    int state; int max_mtu_; int active_mtu, gid_tbl_len; uint32_t flags_; uint32_t max_msg_sz;
    uint16_t counters_[5]; uint16_t lid; uint8_t link_[10]; uint8_t link_layer, flags;
    uint8_t grown_since_[16]; /* newer releases append fields */
};

struct ibv_sge { uint64_t addr; uint32_t length, lkey; };

struct ibv_ah { struct ibv_context *context; struct ibv_pd *pd; uint32_t handle_; };

struct ibv_send_wr {
    uint64_t wr_id; struct ibv_send_wr *next; struct ibv_sge *sg_list;
    int num_sge, opcode; unsigned send_flags; uint32_t imm_data;
    union {
        struct { uint64_t remote_addr; uint32_t rkey; } rdma;
        struct { uint64_t remote_addr, compare_add, swap; uint32_t rkey; } atomic;
        struct { struct ibv_ah *ah; uint32_t remote_qpn, remote_qkey; } ud;
    } wr;
    uint64_t other_transports_[7];
};

struct ibv_recv_wr { uint64_t wr_id; struct ibv_recv_wr *next; struct ibv_sge *sg_list; int num_sge; };

struct ibv_wc {
    uint64_t wr_id; int status, opcode; uint32_t vendor_err, byte_len, imm_data, qp_num;
    uint32_t src_qp; unsigned wc_flags; uint16_t pkey_; uint16_t slid; uint8_t path_[2];
};

struct ibv_cq;
struct ibv_qp;
struct ibv_srq;

/* Posting, polling and arming are not symbols: each provider fills in this table. */
struct ibv_context_ops {
    void *before_poll_[11];
    int (*poll_cq)(struct ibv_cq *, int, struct ibv_wc *);
    int (*req_notify_cq)(struct ibv_cq *, int);
    void *before_srq_[7];
    int (*post_srq_recv)(struct ibv_srq *, struct ibv_recv_wr *, struct ibv_recv_wr **);
    void *before_post_[4];
    int (*post_send)(struct ibv_qp *, struct ibv_send_wr *, struct ibv_send_wr **);
    int (*post_recv)(struct ibv_qp *, struct ibv_recv_wr *, struct ibv_recv_wr **);
    void *after_post_[5];
};

struct ibv_context {
    struct ibv_device *device; struct ibv_context_ops ops; int cmd_fd, async_fd, num_comp_vectors;
    pthread_mutex_t lock_; void *compat_;
};

struct ibv_pd { struct ibv_context *context; uint32_t handle_; };

struct ibv_mr {
    struct ibv_context *context; struct ibv_pd *pd; void *addr; size_t length;
    uint32_t handle_; uint32_t lkey, rkey;
};

struct ibv_comp_channel { struct ibv_context *context; int fd; int users_; };

struct ibv_cq {
    struct ibv_context *context; struct ibv_comp_channel *channel; void *user_; uint32_t handle_;
    int cqe; pthread_mutex_t lock_; pthread_cond_t acked_;
    uint32_t comp_events_completed; uint32_t async_acks_;
};

struct ibv_srq {
    struct ibv_context *context; void *user_; struct ibv_pd *pd; uint32_t handle_;
    pthread_mutex_t lock_; pthread_cond_t acked_; uint32_t acks_;
};

struct ibv_srq_attr { uint32_t max_wr, max_sge, srq_limit; };

struct ibv_srq_init_attr { void *user_; struct ibv_srq_attr attr; };

struct ibv_qp {
    struct ibv_context *context; void *user_; struct ibv_pd *pd; struct ibv_cq *send_cq, *recv_cq;
    struct ibv_srq *srq; uint32_t handle_; uint32_t qp_num; int state_; int qp_type;
    pthread_mutex_t lock_; pthread_cond_t acked_; uint32_t acks_;
};

struct ibv_qp_cap { uint32_t max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data; };

struct ibv_qp_init_attr {
    void *user_; struct ibv_cq *send_cq, *recv_cq; struct ibv_srq *srq; struct ibv_qp_cap cap;
    int qp_type; int signal_all_;
};

struct ibv_global_route {
    union ibv_gid dgid; uint32_t flow_; uint8_t sgid_index, hop_limit, traffic_class;
};

struct ibv_ah_attr {
    struct ibv_global_route grh; uint16_t dlid; uint8_t sl; uint8_t path_rate_[2];
    uint8_t is_global, port_num;
};

struct ibv_qp_attr {
    int qp_state; int current_; int path_mtu; int migration_; uint32_t qkey;
    uint32_t rq_psn, sq_psn, dest_qp_num; unsigned qp_access_flags; struct ibv_qp_cap cap;
    struct ibv_ah_attr ah_attr, alternate_; uint16_t pkey_index; uint8_t draining_[4];
    uint8_t max_rd_atomic, max_dest_rd_atomic, min_rnr_timer, port_num, timeout, retry_cnt, rnr_retry;
    uint8_t alternate_port_[2]; uint32_t rate_;
};

struct ibv_async_event { union { struct ibv_cq *cq; } element; int event_type; };

struct rdma_event_channel { int fd; };

struct rdma_addr { struct sockaddr_storage src_storage, dst_storage; uint64_t gids_[5]; };

struct rdma_route { struct rdma_addr addr; void *paths_; int count_; };

struct rdma_cm_id {
    struct ibv_context *verbs; void *links_[3]; struct rdma_route route; int space_;
    uint8_t port_num; void *conveniences_[7]; int type_;
};

struct rdma_conn_param {
    const void *private_data; uint8_t private_data_len, responder_resources, initiator_depth;
    uint8_t flow_; uint8_t retry_count, rnr_retry_count; uint8_t srq; uint32_t qp_num;
};

struct rdma_ud_param {
    const void *data_; uint8_t length_; struct ibv_ah_attr ah_attr; uint32_t qp_num, qkey;
};

struct rdma_cm_event {
    struct rdma_cm_id *id, *listen_id; int event, status;
    union { struct rdma_conn_param conn; struct rdma_ud_param ud; } param;
};

#endif
