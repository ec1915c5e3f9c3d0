/* The null device: a stand-in libibverbs whose work completes as it is posted. Reads and writes
 * move no data, and a send is copied to a QP of the same process, so what is left to measure is the
 * caller. Arming is one-shot, on a real fd, and a full CQ overruns. For one thread. */
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#undef ibv_query_port
#undef ibv_reg_mr

struct cq {
    struct ibv_cq ibv;
    struct cq *next; /* on its channel */
    bool armed, overrun;
    unsigned events, head, tail, mask;
    struct ibv_wc entries[];
};

struct channel {
    struct ibv_comp_channel ibv;
    struct cq *cqs;
};

struct receive {
    uint64_t wr_id;
    struct ibv_sge buffer;
};

struct qp {
    struct ibv_qp ibv;
    struct ibv_qp_cap cap;
    struct qp *next;
    uint32_t peer_number;
    uint64_t head, tail;
    struct receive receives[];
};

static struct ibv_device device = {.name = "null"};
static struct qp *qps;
static uint32_t last_number;

/* The data path */

static void complete(struct ibv_cq *ibv, struct ibv_qp *qp, uint64_t wr_id, enum ibv_wc_opcode opcode,
                     uint32_t nbytes)
{
    struct cq *cq = (struct cq *)ibv;
    if (cq->tail - cq->head == (unsigned)ibv->cqe)
        cq->overrun = true;
    else
        cq->entries[cq->tail++ & cq->mask] = (struct ibv_wc){
            .wr_id = wr_id,
            .status = qp->state == IBV_QPS_ERR ? IBV_WC_WR_FLUSH_ERR : IBV_WC_SUCCESS,
            .opcode = opcode,
            .byte_len = nbytes,
            .qp_num = qp->qp_num,
        };
    if (cq->armed) {
        cq->armed = false;
        cq->events++;
        eventfd_write(ibv->channel->fd, 1);
    }
}

static struct receive *oldest_receive(struct qp *qp)
{
    return &qp->receives[qp->head % qp->cap.max_recv_wr];
}

static void complete_receive(struct qp *qp, uint32_t nbytes)
{
    complete(qp->ibv.recv_cq, &qp->ibv, oldest_receive(qp)->wr_id, IBV_WC_RECV, nbytes);
    qp->head++;
}

static void flush_receives(struct qp *qp)
{
    while (qp->head != qp->tail)
        complete_receive(qp, 0);
}

/* False if the peer has no receive that is large enough. */
static bool deliver(struct qp *from, struct ibv_send_wr *wr)
{
    struct qp *to = qps;
    uint32_t nbytes = 0;
    while (to && to->ibv.qp_num != from->peer_number)
        to = to->next;
    if (!to || to->head == to->tail)
        return false;
    struct ibv_sge *buffer = &oldest_receive(to)->buffer;
    for (struct ibv_sge *part = wr->sg_list; part < wr->sg_list + wr->num_sge; part++) {
        if (part->length > buffer->length - nbytes)
            return false;
        memcpy((char *)buffer->addr + nbytes, (void *)part->addr, part->length);
        nbytes += part->length;
    }
    complete_receive(to, nbytes);
    return true;
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
    static const enum ibv_wc_opcode opcodes[] = {
        [IBV_WR_RDMA_WRITE] = IBV_WC_RDMA_WRITE,
        [IBV_WR_RDMA_WRITE_WITH_IMM] = IBV_WC_RDMA_WRITE,
        [IBV_WR_SEND] = IBV_WC_SEND,
        [IBV_WR_SEND_WITH_IMM] = IBV_WC_SEND,
        [IBV_WR_RDMA_READ] = IBV_WC_RDMA_READ,
        [IBV_WR_ATOMIC_CMP_AND_SWP] = IBV_WC_COMP_SWAP,
        [IBV_WR_ATOMIC_FETCH_AND_ADD] = IBV_WC_FETCH_ADD,
    };
    for (; wr; wr = wr->next) {
        if (qp->state < IBV_QPS_RTS || wr->opcode > IBV_WR_ATOMIC_FETCH_AND_ADD ||
            (wr->opcode == IBV_WR_SEND && qp->state == IBV_QPS_RTS && !deliver((struct qp *)qp, wr))) {
            *bad = wr;
            return EINVAL;
        }
        if (wr->send_flags & IBV_SEND_SIGNALED || qp->state == IBV_QPS_ERR)
            complete(qp->send_cq, qp, wr->wr_id, opcodes[wr->opcode], 0);
    }
    return 0;
}

static int post_recv(struct ibv_qp *ibv, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
    struct qp *qp = (struct qp *)ibv;
    for (; wr; wr = wr->next) {
        if (qp->tail - qp->head == qp->cap.max_recv_wr) {
            *bad = wr;
            return ENOMEM;
        }
        qp->receives[qp->tail++ % qp->cap.max_recv_wr] =
            (struct receive){wr->wr_id, wr->num_sge ? wr->sg_list[0] : (struct ibv_sge){0}};
    }
    if (ibv->state == IBV_QPS_ERR)
        flush_receives(qp);
    return 0;
}

static int poll_cq(struct ibv_cq *ibv, int room, struct ibv_wc *entries)
{
    struct cq *cq = (struct cq *)ibv;
    int count = 0;
    if (cq->overrun)
        return -EOVERFLOW;
    while (count < room && cq->head != cq->tail)
        entries[count++] = cq->entries[cq->head++ & cq->mask];
    return count;
}

/* Only an entry written after this raises an event. */
static int req_notify_cq(struct ibv_cq *cq, int solicited_only)
{
    ((struct cq *)cq)->armed = true;
    return 0;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **found, void **cq_context)
{
    eventfd_t one;
    while (eventfd_read(channel->fd, &one) == 0) /* again, if that was a destroyed CQ's */
        for (struct cq *cq = ((struct channel *)channel)->cqs; cq; cq = cq->next)
            if (cq->events) {
                cq->events--;
                *found = &cq->ibv;
                *cq_context = cq->ibv.cq_context;
                return 0;
            }
    return -1;
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count) { cq->comp_events_completed += count; }

/* The device */

int ibv_fork_init(void) { return 0; }

struct ibv_device **ibv_get_device_list(int *count)
{
    static struct ibv_device *list[] = {&device, NULL};
    if (count)
        *count = 1;
    return list;
}

void ibv_free_device_list(struct ibv_device **list) {}

struct ibv_context *ibv_open_device(struct ibv_device *which)
{
    struct ibv_context *context = malloc(sizeof *context);
    if (context)
        *context = (struct ibv_context){
            .device = which,
            .ops = {.poll_cq = poll_cq, .req_notify_cq = req_notify_cq,
                    .post_send = post_send, .post_recv = post_recv},
            .async_fd = eventfd(0, EFD_CLOEXEC),
            .num_comp_vectors = 1,
        };
    return context;
}

int ibv_close_device(struct ibv_context *context)
{
    close(context->async_fd);
    free(context);
    return 0;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr)
{
    *attr = (struct ibv_device_attr){
        .max_qp_wr = 1 << 15, .max_sge = 30, .max_sge_rd = 30, .max_cqe = 1 << 22,
        .max_qp_rd_atom = 16, .max_qp_init_rd_atom = 16, .atomic_cap = IBV_ATOMIC_HCA,
        .phys_port_cnt = 1,
    };
    return 0;
}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *compat)
{
    struct ibv_port_attr *attr = (struct ibv_port_attr *)compat;
    attr->state = IBV_PORT_ACTIVE;
    attr->max_mtu = attr->active_mtu = IBV_MTU_4096;
    attr->gid_tbl_len = 1;
    attr->max_msg_sz = 1 << 30;
    attr->lid = 1;
    attr->link_layer = IBV_LINK_LAYER_INFINIBAND;
    return 0;
}

ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *entries, size_t room,
                             uint32_t flags, size_t entry_size)
{
    entries[0] = (struct ibv_gid_entry){.gid.raw = {0xfe, 0x80, [15] = 1}, .port_num = 1};
    return 1;
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
    errno = EAGAIN;
    return -1;
}

void ibv_ack_async_event(struct ibv_async_event *event) {}

/* What is made on it */

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
    struct ibv_pd *pd = malloc(sizeof *pd);
    if (pd)
        *pd = (struct ibv_pd){.context = context};
    return pd;
}

int ibv_dealloc_pd(struct ibv_pd *pd) { return free(pd), 0; }

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *addr, size_t length, int access)
{
    struct ibv_mr *mr = malloc(sizeof *mr);
    uint32_t key = ++last_number;
    if (mr)
        *mr = (struct ibv_mr){
            .context = pd->context, .pd = pd, .addr = addr, .length = length, .lkey = key, .rkey = key,
        };
    return mr;
}

int ibv_dereg_mr(struct ibv_mr *mr) { return free(mr), 0; }

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
    struct channel *channel = malloc(sizeof *channel);
    if (channel)
        *channel = (struct channel){
            .ibv = {.context = context, .fd = eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE)},
        };
    return (struct ibv_comp_channel *)channel;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel)
{
    if (((struct channel *)channel)->cqs)
        return EBUSY;
    close(channel->fd);
    free(channel);
    return 0;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int size, void *cq_context,
                             struct ibv_comp_channel *ibv_channel, int vector)
{
    struct channel *channel = (struct channel *)ibv_channel;
    unsigned room = 1;
    while (room < (unsigned)size)
        room *= 2;
    struct cq *cq = malloc(sizeof *cq + room * sizeof *cq->entries);
    if (cq) {
        *cq = (struct cq){
            .ibv = {.context = context, .channel = ibv_channel, .cq_context = cq_context, .cqe = size},
            .next = channel->cqs,
            .mask = room - 1,
        };
        channel->cqs = cq;
    }
    return (struct ibv_cq *)cq;
}

int ibv_destroy_cq(struct ibv_cq *cq)
{
    struct cq **link = &((struct channel *)cq->channel)->cqs;
    while (&(*link)->ibv != cq)
        link = &(*link)->next;
    *link = (*link)->next;
    free(cq);
    return 0;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *init)
{
    struct qp *qp = malloc(sizeof *qp + init->cap.max_recv_wr * sizeof *qp->receives);
    if (qp) {
        *qp = (struct qp){
            .ibv = {.context = pd->context, .pd = pd, .send_cq = init->send_cq,
                    .recv_cq = init->recv_cq, .qp_num = ++last_number, .qp_type = init->qp_type},
            .cap = init->cap,
            .next = qps,
        };
        qps = qp;
    }
    return (struct ibv_qp *)qp;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask)
{
    if (mask & IBV_QP_DEST_QPN)
        ((struct qp *)qp)->peer_number = attr->dest_qp_num;
    if (mask & IBV_QP_STATE)
        qp->state = attr->qp_state;
    if (qp->state == IBV_QPS_ERR)
        flush_receives((struct qp *)qp);
    return 0;
}

int ibv_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask, struct ibv_qp_init_attr *init)
{
    struct ibv_qp_cap cap = ((struct qp *)qp)->cap;
    *attr = (struct ibv_qp_attr){.qp_state = qp->state, .cap = cap, .port_num = 1};
    *init = (struct ibv_qp_init_attr){
        .send_cq = qp->send_cq, .recv_cq = qp->recv_cq, .cap = cap, .qp_type = qp->qp_type,
    };
    return 0;
}

int ibv_destroy_qp(struct ibv_qp *qp)
{
    struct qp **link = &qps;
    while (&(*link)->ibv != qp)
        link = &(*link)->next;
    *link = (*link)->next;
    free(qp);
    return 0;
}
