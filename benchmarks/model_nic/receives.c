/* Receive queues: a QP's own, and shared ones. */
#include "model.h"

static size_t slot_size(const struct receive_queue *queue)
{
    return sizeof(struct receive) + queue->max_sge * sizeof(struct ibv_sge);
}

static struct receive *slot(struct receive_queue *queue, uint32_t index)
{
    index -= index >= queue->depth ? queue->depth : 0;
    return (struct receive *)(queue->slots + index * slot_size(queue));
}

void init_receives(struct receive_queue *queue, struct ibv_pd *pd, uint32_t depth, uint32_t max_sge)
{
    *queue = (struct receive_queue){.pd = pd, .depth = depth, .max_sge = max_sge};
    queue->slots = allocate(depth * slot_size(queue));
    TAILQ_INIT(&queue->senders);
}

void free_receives(struct receive_queue *queue)
{
    while (!TAILQ_EMPTY(&queue->senders))
        retry_requests(TAILQ_FIRST(&queue->senders));
    free(queue->slots);
}

struct receive *oldest_receive(struct receive_queue *queue)
{
    return queue->count ? slot(queue, queue->oldest) : NULL;
}

/* Takes the oldest receive. On success the caller fills in the rest of its completion. */
struct ibv_wc *complete_receive(struct qp *qp, enum ibv_wc_status status)
{
    struct receive_queue *queue = qp->receives;
    struct ibv_wc *wc = &add_completion(qp->ibv.recv_cq, qp)->wc;
    wc->wr_id = oldest_receive(queue)->wr_id;
    wc->status = status;
    queue->oldest = queue->oldest + 1 == queue->depth ? 0 : queue->oldest + 1;
    queue->count--;
    struct srq *srq = (struct srq *)qp->ibv.srq;
    if (srq && queue->count < srq->limit) {
        srq->limit = 0;
        raise_async_event(srq->ibv.context, IBV_EVENT_SRQ_LIMIT_REACHED, srq);
    }
    return wc;
}

/* An SRQ's receives are not the QP's, and stay. */
void flush_receives(struct qp *qp)
{
    while (qp->own_receives.count)
        complete_receive(qp, IBV_WC_WR_FLUSH_ERR);
}

static int add_receives(struct receive_queue *queue, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
    for (; wr; wr = wr->next) {
        if ((uint32_t)wr->num_sge > queue->max_sge)
            return *bad = wr, EINVAL;
        if (!wr->num_sge && settings.siw_trap)
            return *bad = wr, -EINVAL; /* siw negates its errnos */
        if (queue->count == queue->depth)
            return *bad = wr, ENOMEM;
        struct receive *receive = slot(queue, queue->oldest + queue->count++);
        receive->wr_id = wr->wr_id;
        receive->num_sge = wr->num_sge;
        for (int i = 0; i < wr->num_sge; i++)
            receive->sg_list[i] = wr->sg_list[i];
    }
    return 0;
}

static void retry_senders(struct receive_queue *queue)
{
    while (queue->count && !TAILQ_EMPTY(&queue->senders))
        retry_requests(TAILQ_FIRST(&queue->senders));
}

int post_recv(struct ibv_qp *ibv, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
    struct qp *qp = (struct qp *)ibv;
    LOCKED;
    if (ibv->srq || qp->attr.qp_state == IBV_QPS_RESET)
        return *bad = wr, EINVAL;
    int code = add_receives(qp->receives, wr, bad);
    if (qp->attr.qp_state == IBV_QPS_ERR)
        flush_receives(qp);
    retry_senders(qp->receives);
    return code;
}

int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
    struct receive_queue *queue = &((struct srq *)srq)->receives;
    LOCKED;
    int code = add_receives(queue, wr, bad);
    retry_senders(queue);
    return code;
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *init)
{
    LOCKED;
    if (CONTROL("depth=%u sges=%u", init->attr.max_wr, init->attr.max_sge))
        return NULL;
    if (counters.srqs >= settings.max_srq)
        return no_object(settings.max_srq ? ENOMEM : EOPNOTSUPP);
    if (!init->attr.max_wr || init->attr.max_wr > MAX_QUEUE_DEPTH ||
        init->attr.max_sge > settings.max_sge)
        return no_object(EINVAL);
    struct srq *srq = allocate(sizeof *srq);
    srq->ibv = (struct ibv_srq){.context = pd->context, .srq_context = init->srq_context, .pd = pd};
    init_receives(&srq->receives, pd, init->attr.max_wr, init->attr.max_sge);
    ((struct pd *)pd)->users++;
    counters.srqs++;
    return &srq->ibv;
}

/* It can arm the limit event, which fires once. It cannot resize. */
int ibv_modify_srq(struct ibv_srq *ibv, struct ibv_srq_attr *attr, int mask)
{
    struct srq *srq = (struct srq *)ibv;
    LOCKED;
    if (CONTROL("limit=%u", attr->srq_limit))
        return errno;
    if (mask != IBV_SRQ_LIMIT || attr->srq_limit > srq->receives.depth)
        return EINVAL;
    srq->limit = attr->srq_limit;
    return 0;
}

int ibv_query_srq(struct ibv_srq *ibv, struct ibv_srq_attr *attr)
{
    struct srq *srq = (struct srq *)ibv;
    LOCKED;
    *attr = (struct ibv_srq_attr){srq->receives.depth, srq->receives.max_sge, srq->limit};
    return QUERY();
}

int ibv_destroy_srq(struct ibv_srq *ibv)
{
    struct srq *srq = (struct srq *)ibv;
    LOCKED;
    if (CONTROL())
        return errno;
    if (srq->users)
        return EBUSY;
    free_receives(&srq->receives);
    forget_async_events(srq);
    ((struct pd *)ibv->pd)->users--;
    free(srq);
    counters.srqs--;
    return 0;
}
