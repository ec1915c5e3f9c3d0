/* The send queue: posting, retrying and completing requests, in order. */
#include "model.h"

static bool must_retry(struct outcome outcome)
{
    return outcome.status == IBV_WC_RNR_RETRY_EXC_ERR || outcome.status == IBV_WC_RETRY_EXC_ERR;
}

/* Completing */

static void complete(struct qp *qp, const struct ibv_send_wr *wr, uint64_t nbytes,
                     enum ibv_wc_status status)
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
    qp->sends_done++;
    if (!status && !(wr->send_flags & IBV_SEND_SIGNALED) && !qp->signals_all)
        return;
    struct cq_entry *entry = add_completion(qp->ibv.send_cq, qp);
    entry->sends_done = qp->sends_done;
    entry->wc.wr_id = wr->wr_id;
    entry->wc.status = status;
    if (!status) { /* a failed completion has neither */
        entry->wc.opcode = opcodes[wr->opcode];
        entry->wc.byte_len = nbytes;
    }
}

static void fail_after(struct qp *qp, struct outcome outcome)
{
    struct qp *responder = outcome.fails_responder ? responder_of(qp) : NULL;
    if (responder && outcome.status == IBV_WC_REM_ACCESS_ERR)
        raise_async_event(responder->ibv.context, IBV_EVENT_QP_ACCESS_ERR, responder);
    fail_qp(qp);
    if (responder)
        fail_qp(responder);
}

/* Waiting for a receive, or for a responder */

static nanoseconds rnr_delay(int code)
{
    /* In units of 10 us, the codes from 1 mean 1, 2, 3, 4, 6, 8, 12..., and 0 is the 32nd. */
    code = code % 32 ?: 32;
    return 10000 * (nanoseconds)(code == 1 ? 1 : (2 + code % 2) << (code / 2 - 1));
}

static void stall(struct qp *qp, enum ibv_wc_status status)
{
    const struct ibv_qp_attr *attr = &qp->attr;
    nanoseconds now = clock_now();
    qp->stall.status = status;
    qp->stall.first_retry = now;
    if (status == IBV_WC_RNR_RETRY_EXC_ERR) {
        struct qp *responder = responder_of(qp);
        nanoseconds delay = rnr_delay(responder->attr.min_rnr_timer);
        qp->stall.first_retry += delay;
        qp->stall.gives_up = attr->rnr_retry >= 7 ? NEVER : now + attr->rnr_retry * delay;
        qp->stall.queue = responder->receives;
        TAILQ_INSERT_TAIL(&qp->stall.queue->senders, qp, stall.in_queue);
        counters.rnr_waits++;
    } else {
        nanoseconds timeout = (nanoseconds)4096 << attr->timeout % 32;
        qp->stall.gives_up = attr->timeout ? now + (attr->retry_cnt + 1) * timeout : NEVER;
    }
}

static void end_stall(struct qp *qp)
{
    if (qp->stall.queue)
        TAILQ_REMOVE(&qp->stall.queue->senders, qp, stall.in_queue);
    qp->stall.queue = NULL;
    qp->stall.status = IBV_WC_SUCCESS;
}

/* What the QP was waiting for may have changed. */
void retry_requests(struct qp *qp)
{
    if (!qp->stall.status)
        return;
    end_stall(qp);
    nanoseconds now = clock_now();
    if (is_timed()) {
        qp->last_arrival = 0;
        for (struct request *each = qp->unsent; each; each = STAILQ_NEXT(each, in_queue))
            time_request(qp, each, MAX(now, qp->stall.first_retry));
    }
    run_requests(qp, now);
}

/* The queue */

static nanoseconds next_arrival(const struct qp *qp)
{
    if (!qp->unsent || qp->halted)
        return NEVER;
    return qp->stall.status ? qp->stall.gives_up : qp->unsent->arrives;
}

static nanoseconds next_completion(const struct qp *qp)
{
    struct request *oldest = STAILQ_FIRST(&qp->requests);
    return oldest == qp->unsent ? NEVER : oldest->completes;
}

static void send_next(struct qp *qp)
{
    struct request *request = qp->unsent;
    if (qp->stall.status) {
        request->outcome = (struct outcome){.status = qp->stall.status};
        end_stall(qp);
    } else {
        request->outcome = carry_out(qp, &request->wr, request->nbytes);
        if (must_retry(request->outcome))
            return stall(qp, request->outcome.status);
    }
    qp->halted = request->outcome.status != IBV_WC_SUCCESS;
    qp->unsent = STAILQ_NEXT(request, in_queue);
}

static void complete_oldest(struct qp *qp)
{
    struct request *request = STAILQ_FIRST(&qp->requests);
    STAILQ_REMOVE_HEAD(&qp->requests, in_queue);
    complete(qp, &request->wr, request->nbytes, request->outcome.status);
    if (request->outcome.status)
        fail_after(qp, request->outcome);
    free(request);
}

void run_requests(struct qp *qp, nanoseconds now)
{
    for (;;) {
        nanoseconds arrival = next_arrival(qp), completion = next_completion(qp);
        if (MIN(arrival, completion) > now)
            return set_due(qp, MIN(arrival, completion));
        if (completion <= arrival)
            complete_oldest(qp);
        else
            send_next(qp);
    }
}

void end_requests(struct qp *qp, bool flush)
{
    for (struct request *request; (request = STAILQ_FIRST(&qp->requests)); free(request)) {
        STAILQ_REMOVE_HEAD(&qp->requests, in_queue);
        if (flush)
            complete(qp, &request->wr, 0, IBV_WC_WR_FLUSH_ERR);
    }
    qp->unsent = NULL;
    qp->halted = false;
    end_stall(qp);
    set_due(qp, NEVER);
}

static void enqueue(struct qp *qp, const struct ibv_send_wr *wr, uint64_t nbytes, nanoseconds now)
{
    size_t inline_bytes = wr->send_flags & IBV_SEND_INLINE ? nbytes : 0;
    struct request *request = malloc(sizeof *request + wr->num_sge * sizeof *wr->sg_list + inline_bytes);
    if (!request)
        die("out of memory");
    *request = (struct request){.wr = *wr, .nbytes = nbytes};
    request->wr.sg_list = request->sg_list;
    char *data = (char *)(request->sg_list + wr->num_sge);
    for (int i = 0; i < wr->num_sge; i++) {
        struct ibv_sge part = wr->sg_list[i];
        if (inline_bytes && part.length) {
            part.addr = (uintptr_t)memcpy(data, (void *)part.addr, part.length);
            data += part.length;
        }
        request->sg_list[i] = part;
    }
    if (is_timed())
        time_request(qp, request, now);
    STAILQ_INSERT_TAIL(&qp->requests, request, in_queue);
    qp->unsent = qp->unsent ?: request;
}

/* Posting */

static bool is_supported(const struct ibv_send_wr *wr)
{
    bool is_inline = wr->send_flags & IBV_SEND_INLINE;
    switch (wr->opcode) {
    case IBV_WR_SEND:
    case IBV_WR_RDMA_WRITE:
        return true;
    case IBV_WR_RDMA_WRITE_WITH_IMM:
        return settings.immediates >= ON_WRITES;
    case IBV_WR_SEND_WITH_IMM:
        return settings.immediates >= ON_WRITES_AND_SENDS;
    case IBV_WR_RDMA_READ:
        return !is_inline && (uint32_t)wr->num_sge <= (settings.max_sge_rd ?: settings.max_sge);
    case IBV_WR_ATOMIC_CMP_AND_SWP:
    case IBV_WR_ATOMIC_FETCH_AND_ADD:
        return !is_inline && settings.atomics;
    default:
        return false;
    }
}

/* Some providers give a request with no entries a stale one. Returns it, or NULL. */
static struct ibv_sge *stale_entry(struct qp *qp, const struct ibv_send_wr *wr)
{
    bool is_inline = wr->send_flags & IBV_SEND_INLINE, is_read = wr->opcode == IBV_WR_RDMA_READ;
    if (settings.siw_trap) {
        uint32_t depth = qp->attr.cap.max_send_wr;
        qp->slot_history = qp->slot_history ?: allocate(depth * sizeof *qp->slot_history);
        struct ibv_sge *slot = &qp->slot_history[qp->sends_posted % depth];
        if (wr->num_sge && !is_inline)
            *slot = wr->sg_list[0];
        return !wr->num_sge && is_read ? slot : NULL;
    }
    bool is_plain_write = wr->opcode == IBV_WR_RDMA_WRITE && !is_inline;
    return !wr->num_sge && (is_read || is_plain_write) ? wr->sg_list : NULL;
}

static int post_one(struct qp *qp, const struct ibv_send_wr *wr, nanoseconds now)
{
    const struct ibv_qp_cap *cap = &qp->attr.cap;
    if (qp->attr.qp_state < IBV_QPS_RTS || (uint32_t)wr->num_sge > cap->max_send_sge ||
        !is_supported(wr))
        return EINVAL;
    if (qp->ibv.qp_type == IBV_QPT_UD && wr->opcode != IBV_WR_SEND && wr->opcode != IBV_WR_SEND_WITH_IMM)
        return EINVAL;
    if (qp->sends_posted - qp->sends_polled == cap->max_send_wr)
        return ENOMEM;

    struct ibv_send_wr trapped;
    struct ibv_sge *stale = settings.siw_trap || settings.irdma_trap ? stale_entry(qp, wr) : NULL;
    if (stale) {
        trapped = *wr;
        trapped.sg_list = stale;
        trapped.num_sge = 1;
        wr = &trapped;
    }
    uint64_t nbytes = 0;
    for (int i = 0; i < wr->num_sge; i++)
        nbytes += wr->sg_list[i].length;
    if (wr->send_flags & IBV_SEND_INLINE && nbytes > cap->max_inline_data)
        return ENOMEM;
    qp->sends_posted++;

    if (qp->attr.qp_state == IBV_QPS_ERR)
        return complete(qp, wr, 0, IBV_WC_WR_FLUSH_ERR), 0;
    if (!now && STAILQ_EMPTY(&qp->requests)) { /* untimed, and with nothing ahead of it */
        struct outcome outcome = carry_out(qp, wr, nbytes);
        if (!must_retry(outcome)) {
            complete(qp, wr, nbytes, outcome.status);
            if (outcome.status)
                fail_after(qp, outcome);
            return 0;
        }
    }
    enqueue(qp, wr, nbytes, now);
    return 0;
}

/* All that it calls is inlined, as benchmarks count its time as their own. */
__attribute__((flatten))
int post_send(struct ibv_qp *ibv, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
    struct qp *qp = (struct qp *)ibv;
    int code = 0;
    LOCKED;
    nanoseconds now = is_timed() ? clock_now() : 0;
    while (wr && !(code = post_one(qp, wr, now)))
        wr = wr->next;
    if (!STAILQ_EMPTY(&qp->requests))
        run_requests(qp, now);
    if (code)
        *bad = wr;
    return settings.siw_trap ? -code : code;
}
