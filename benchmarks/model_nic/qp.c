/* QPs: making them, and moving them through their states. */
#include "model.h"

enum { BUCKETS = 1 << 15, FIRST_NUMBER = 16, LAST_NUMBER = (1 << 24) - 1 };
static LIST_HEAD(, qp) table[BUCKETS];

struct qp *find_qp(uint32_t number)
{
    struct qp *qp;
    LIST_FOREACH(qp, &table[number % BUCKETS], in_table)
        if (qp->ibv.qp_num == number)
            break;
    return qp;
}

static uint32_t unused_number(void)
{
    static uint32_t number = LAST_NUMBER;
    do
        number = number == LAST_NUMBER ? FIRST_NUMBER : number + 1;
    while (find_qp(number));
    return number;
}

static void count_as_user(struct ibv_qp *qp, int change)
{
    ((struct pd *)qp->pd)->users += change;
    ((struct cq *)qp->send_cq)->users += change;
    ((struct cq *)qp->recv_cq)->users += change;
    if (qp->srq)
        ((struct srq *)qp->srq)->users += change;
    counters.qps += change;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *init)
{
    struct ibv_qp_cap *cap = &init->cap;
    LOCKED;
    if (CONTROL("send_depth=%u recv_depth=%u send_sges=%u recv_sges=%u inline=%u srq=%d "
                "scatter_to_cqe=%s",
                cap->max_send_wr, cap->max_recv_wr, cap->max_send_sge, cap->max_recv_sge,
                cap->max_inline_data, !!init->srq, getenv("MLX5_SCATTER_TO_CQE") ?: "unset"))
        return NULL;
    if (init->qp_type != IBV_QPT_RC && !(init->qp_type == IBV_QPT_UD && settings.max_ah))
        return no_object(EOPNOTSUPP);
    if (init->srq)
        cap->max_recv_wr = cap->max_recv_sge = 0;
    if (!init->send_cq || !init->recv_cq || init->send_cq->context != pd->context ||
        init->recv_cq->context != pd->context || cap->max_inline_data > settings.max_inline ||
        MAX(cap->max_send_wr, cap->max_recv_wr) > MAX_QUEUE_DEPTH ||
        MAX(cap->max_send_sge, cap->max_recv_sge) > settings.max_sge)
        return no_object(EINVAL);

    struct qp *qp = allocate(sizeof *qp);
    qp->ibv = (struct ibv_qp){
        .context = pd->context, .qp_context = init->qp_context, .pd = pd,
        .send_cq = init->send_cq, .recv_cq = init->recv_cq, .srq = init->srq,
        .qp_num = unused_number(), .state = IBV_QPS_RESET, .qp_type = init->qp_type,
    };
    qp->device = device_of(pd->context);
    qp->attr.cap = *cap;
    qp->signals_all = init->sq_sig_all;
    init_receives(&qp->own_receives, pd, cap->max_recv_wr, cap->max_recv_sge);
    qp->receives = init->srq ? &((struct srq *)init->srq)->receives : &qp->own_receives;
    STAILQ_INIT(&qp->requests);
    LIST_INSERT_HEAD(&table[qp->ibv.qp_num % BUCKETS], qp, in_table);
    count_as_user(&qp->ibv, 1);
    return &qp->ibv;
}

/* This QP's state has changed, which the peer's requests may be waiting for. */
static void tell_peer(struct qp *qp)
{
    struct qp *peer = find_qp(qp->attr.dest_qp_num);
    qp->responder = NULL;
    if (peer && peer->attr.dest_qp_num == qp->ibv.qp_num) {
        peer->responder = NULL;
        retry_requests(peer);
    }
}

static void set_error_state(struct qp *qp)
{
    qp->attr.qp_state = IBV_QPS_ERR;
    if (qp->stream)
        end_stream(qp->stream);
    tell_peer(qp);
}

void fail_qp(struct qp *qp)
{
    if (qp->attr.qp_state == IBV_QPS_ERR)
        return;
    qp->attr.qp_state = IBV_QPS_ERR;
    end_requests(qp, true);
    flush_receives(qp);
    if (qp->ibv.srq && !settings.siw_trap)
        raise_async_event(qp->ibv.context, IBV_EVENT_QP_LAST_WQE_REACHED, qp);
    set_error_state(qp);
}

/* Drop all its work, with no completions. */
static void reset(struct qp *qp)
{
    end_requests(qp, false);
    qp->own_receives.count = 0;
    set_error_state(qp);
    remove_completions(qp->ibv.send_cq, qp);
    remove_completions(qp->ibv.recv_cq, qp);
    qp->attr = (struct ibv_qp_attr){.qp_state = IBV_QPS_RESET, .cap = qp->attr.cap};
    qp->sends_posted = qp->sends_done = qp->sends_polled = 0;
}

/* On iWARP it is the kernel that connects a QP. */
void join_stream(struct qp *qp, struct qp *peer, struct cm_id *stream)
{
    qp->stream = stream;
    qp->path_end = peer->device;
    qp->attr.dest_qp_num = peer->ibv.qp_num;
    qp->attr.qp_state = IBV_QPS_RTS;
    qp->attr.qp_access_flags =
        IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
    qp->attr.sq_psn = qp->attr.rq_psn = 0;
}

static bool is_valid_datagram_move(enum ibv_qp_state from, enum ibv_qp_state to, int mask)
{
    static const int required[] = {
        [IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY,
        [IBV_QPS_RTS] = IBV_QP_SQ_PSN,
    };
    return to == from + 1 && to <= IBV_QPS_RTS && mask == required[to];
}

static bool is_valid_move(const struct qp *qp, enum ibv_qp_state to, int mask)
{
    enum ibv_qp_state from = qp->attr.qp_state;
    static const struct {
        enum ibv_qp_state from, to;
        int required, optional;
    } moves[] = {
        {IBV_QPS_RESET, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS, 0},
        {IBV_QPS_INIT, IBV_QPS_INIT, 0, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS},
        {IBV_QPS_INIT, IBV_QPS_RTR,
         IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
             IBV_QP_MIN_RNR_TIMER,
         IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX},
        {IBV_QPS_RTR, IBV_QPS_RTS,
         IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC,
         IBV_QP_CUR_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_MIN_RNR_TIMER},
        {IBV_QPS_RTS, IBV_QPS_RTS, 0, IBV_QP_CUR_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_MIN_RNR_TIMER},
    };
    mask &= ~IBV_QP_STATE;
    if (to == IBV_QPS_ERR || to == IBV_QPS_RESET)
        return !mask;
    if (qp->ibv.qp_type == IBV_QPT_UD)
        return is_valid_datagram_move(from, to, mask);
    if (settings.transport == IWARP)
        return from <= to && !(mask & (IBV_QP_DEST_QPN | IBV_QP_AV)); /* only rdma_cm connects */
    for (size_t i = 0; i < sizeof moves / sizeof *moves; i++)
        if (moves[i].from == from && moves[i].to == to)
            return (mask & ~moves[i].optional) == moves[i].required;
    return false;
}

static int check_attributes(const struct ibv_qp_attr *attr, int mask)
{
    if ((mask & IBV_QP_PORT && attr->port_num != 1) ||
        (mask & IBV_QP_PKEY_INDEX && attr->pkey_index >= PKEY_TABLE_SIZE) ||
        (mask & IBV_QP_PATH_MTU && (attr->path_mtu < IBV_MTU_256 || attr->path_mtu > port_mtu())) ||
        (mask & IBV_QP_MAX_QP_RD_ATOMIC && attr->max_rd_atomic > MAX_READS) ||
        (mask & IBV_QP_MAX_DEST_RD_ATOMIC && attr->max_dest_rd_atomic > MAX_READS))
        return EINVAL;
    if (!(mask & IBV_QP_AV))
        return 0;
    const struct ibv_ah_attr *path = &attr->ah_attr;
    bool needs_grh = settings.grh_required || settings.transport == ROCE;
    if (path->port_num != 1 || (path->is_global ? !has_gid(path->grh.sgid_index) : needs_grh))
        return EINVAL;
    return settings.transport == ROCE && !device_on_path(path) ? ETIMEDOUT : 0; /* no ARP reply */
}

static void store_attributes(struct qp *qp, const struct ibv_qp_attr *attr, int mask)
{
#define STORE(bit, field) \
    if (mask & bit)       \
        qp->attr.field = attr->field
    STORE(IBV_QP_ACCESS_FLAGS, qp_access_flags);
    STORE(IBV_QP_PKEY_INDEX, pkey_index);
    STORE(IBV_QP_PORT, port_num);
    STORE(IBV_QP_QKEY, qkey);
    STORE(IBV_QP_AV, ah_attr);
    STORE(IBV_QP_PATH_MTU, path_mtu);
    STORE(IBV_QP_TIMEOUT, timeout);
    STORE(IBV_QP_RETRY_CNT, retry_cnt);
    STORE(IBV_QP_RNR_RETRY, rnr_retry);
    STORE(IBV_QP_RQ_PSN, rq_psn);
    STORE(IBV_QP_SQ_PSN, sq_psn);
    STORE(IBV_QP_MAX_QP_RD_ATOMIC, max_rd_atomic);
    STORE(IBV_QP_MAX_DEST_RD_ATOMIC, max_dest_rd_atomic);
    STORE(IBV_QP_MIN_RNR_TIMER, min_rnr_timer);
    STORE(IBV_QP_DEST_QPN, dest_qp_num);
    if (mask & IBV_QP_AV)
        qp->path_end = device_on_path(&attr->ah_attr);
}

int ibv_modify_qp(struct ibv_qp *ibv, struct ibv_qp_attr *attr, int mask)
{
    static const char *const names[] = {"RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"};
    struct qp *qp = (struct qp *)ibv;
    bool moves = mask & IBV_QP_STATE, has_path = mask & IBV_QP_AV;
    if (moves && attr->qp_state > IBV_QPS_ERR)
        return EINVAL;
    LOCKED;
    if (CONTROL("qp=%u state=%s pkey_index=%d is_global=%d sgid_index=%d", ibv->qp_num,
                moves ? names[attr->qp_state] : "same",
                mask & IBV_QP_PKEY_INDEX ? attr->pkey_index : -1,
                has_path ? attr->ah_attr.is_global : -1,
                has_path && attr->ah_attr.is_global ? attr->ah_attr.grh.sgid_index : -1))
        return errno;
    enum ibv_qp_state state = moves ? attr->qp_state : qp->attr.qp_state;
    int code = is_valid_move(qp, state, mask) ? check_attributes(attr, mask) : EINVAL;
    if (code)
        return code;
    store_attributes(qp, attr, mask);
    ibv->state = state; /* as in libibverbs, this misses the moves that the NIC makes */
    if (state == IBV_QPS_ERR) {
        fail_qp(qp);
    } else if (state == IBV_QPS_RESET) {
        reset(qp);
    } else {
        qp->attr.qp_state = state;
        tell_peer(qp);
    }
    return 0;
}

int ibv_query_qp(struct ibv_qp *ibv, struct ibv_qp_attr *attr, int mask, struct ibv_qp_init_attr *init)
{
    struct qp *qp = (struct qp *)ibv;
    LOCKED;
    *attr = qp->attr;
    attr->cur_qp_state = attr->qp_state;
    *init = (struct ibv_qp_init_attr){
        .qp_context = ibv->qp_context, .send_cq = ibv->send_cq, .recv_cq = ibv->recv_cq,
        .srq = ibv->srq, .cap = attr->cap, .qp_type = ibv->qp_type, .sq_sig_all = qp->signals_all,
    };
    return QUERY("qp=%u", ibv->qp_num);
}

int ibv_destroy_qp(struct ibv_qp *ibv)
{
    struct qp *qp = (struct qp *)ibv;
    LOCKED;
    if (CONTROL("qp=%u", ibv->qp_num))
        return errno;
    if (is_in_a_group(qp))
        return EBUSY;
    reset(qp);
    LIST_REMOVE(qp, in_table);
    free_receives(&qp->own_receives);
    forget_async_events(qp);
    count_as_user(ibv, -1);
    free(qp->slot_history);
    free(qp);
    return 0;
}
