/* Carrying out one request: checking its keys, ranges and access, and moving its data. */
#include "model.h"

static struct outcome at_requester(enum ibv_wc_status status) { return (struct outcome){status, false}; }
static struct outcome at_both_ends(enum ibv_wc_status status) { return (struct outcome){status, true}; }

/* The QP that would acknowledge this one's packets, if there is one. */
struct qp *responder_of(struct qp *qp)
{
    if (qp->responder)
        return qp->responder;
    struct qp *peer = find_qp(qp->attr.dest_qp_num);
    bool answers = peer && (peer->attr.qp_state == IBV_QPS_RTS || peer->attr.qp_state == IBV_QPS_RTR) &&
                   peer->attr.dest_qp_num == qp->ibv.qp_num && peer->attr.rq_psn == qp->attr.sq_psn &&
                   peer->device == qp->path_end && peer->path_end == qp->device;
    return qp->responder = answers ? peer : NULL;
}

static bool may_use(struct ibv_pd *pd, const struct ibv_sge *parts, int count, unsigned access)
{
    for (const struct ibv_sge *part = parts; part < parts + count; part++)
        if (part->length && !key_allows(part->lkey, pd, part->addr, part->length, access))
            return false;
    return true;
}

static bool may_use_local_memory(struct qp *qp, const struct ibv_send_wr *wr)
{
    unsigned access = wr->opcode >= IBV_WR_RDMA_READ ? IBV_ACCESS_LOCAL_WRITE : 0;
    /* On iWARP a read's response is a tagged write. Only siw lets it into any writable region. */
    if (wr->opcode == IBV_WR_RDMA_READ && settings.transport == IWARP && !settings.siw_trap)
        access |= IBV_ACCESS_REMOTE_WRITE;
    return wr->send_flags & IBV_SEND_INLINE || may_use(qp->ibv.pd, wr->sg_list, wr->num_sge, access);
}

/* An empty read or write needs no valid key. */
static bool may_reach(struct qp *to, uint32_t rkey, uint64_t addr, uint64_t nbytes, unsigned access)
{
    return to->attr.qp_access_flags & access &&
           (!nbytes || key_allows(rkey, to->ibv.pd, addr, nbytes, access));
}

/* DMA costs no CPU, so a timed run may leave out the middle of a long read or write. */
static void copy_ends(char *to, const char *from, size_t nbytes)
{
    size_t end = settings.copy_limit / 2;
    if (settings.copy_limit && nbytes > settings.copy_limit) {
        memmove(to, from, end);
        memmove(to + nbytes - end, from + nbytes - end, end);
    } else if (nbytes) {
        memmove(to, from, nbytes);
    }
}

static void scatter(const struct ibv_sge *into, const struct ibv_sge *parts, int count)
{
    uint32_t filled = 0;
    for (const struct ibv_sge *part = parts; part < parts + count; part++)
        for (uint32_t done = 0, step; done < part->length; done += step, filled += step) {
            for (; filled == into->length; filled = 0)
                into++;
            step = MIN(part->length - done, into->length - filled);
            memmove((char *)into->addr + filled, (char *)part->addr + done, step);
        }
}

static struct outcome no_receive(void)
{
    return settings.transport == IWARP ? at_both_ends(IBV_WC_REM_OP_ERR)
                                       : at_requester(IBV_WC_RNR_RETRY_EXC_ERR);
}

static void deliver(struct qp *to, const struct ibv_send_wr *wr, enum ibv_wc_opcode opcode,
                    uint64_t nbytes)
{
    struct ibv_wc *wc = complete_receive(to, IBV_WC_SUCCESS);
    wc->opcode = opcode;
    wc->byte_len = nbytes;
    wc->src_qp = to->attr.dest_qp_num;
    if (wr->opcode != IBV_WR_SEND) {
        wc->wc_flags = IBV_WC_WITH_IMM;
        wc->imm_data = wr->imm_data;
    }
}

enum ibv_wc_status fill_receive(struct qp *to, const struct ibv_sge *parts, int count, uint64_t nbytes)
{
    struct receive *receive = oldest_receive(to->receives);
    uint64_t room = 0;
    for (int i = 0; i < receive->num_sge; i++)
        room += receive->sg_list[i].length;
    if (nbytes > room)
        return complete_receive(to, IBV_WC_LOC_LEN_ERR), IBV_WC_LOC_LEN_ERR;
    if (nbytes &&
        !may_use(to->receives->pd, receive->sg_list, receive->num_sge, IBV_ACCESS_LOCAL_WRITE))
        return complete_receive(to, IBV_WC_LOC_PROT_ERR), IBV_WC_LOC_PROT_ERR;
    scatter(receive->sg_list, parts, count);
    return IBV_WC_SUCCESS;
}

static struct outcome do_send(struct qp *to, const struct ibv_send_wr *wr, uint64_t nbytes)
{
    if (!oldest_receive(to->receives))
        return no_receive();
    enum ibv_wc_status status = fill_receive(to, wr->sg_list, wr->num_sge, nbytes);
    if (status)
        return at_both_ends(status == IBV_WC_LOC_LEN_ERR ? IBV_WC_REM_INV_REQ_ERR : IBV_WC_REM_OP_ERR);
    deliver(to, wr, IBV_WC_RECV, nbytes);
    return at_requester(IBV_WC_SUCCESS);
}

static struct outcome do_read_or_write(struct qp *to, const struct ibv_send_wr *wr, uint64_t nbytes)
{
    bool is_read = wr->opcode == IBV_WR_RDMA_READ, has_imm = wr->opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
    char *remote = (char *)wr->wr.rdma.remote_addr;
    if (!may_reach(to, wr->wr.rdma.rkey, (uintptr_t)remote, nbytes,
                   is_read ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE))
        return at_both_ends(IBV_WC_REM_ACCESS_ERR);
    if (has_imm && !oldest_receive(to->receives))
        return no_receive();
    for (const struct ibv_sge *part = wr->sg_list; part < wr->sg_list + wr->num_sge; part++) {
        char *local = (char *)part->addr;
        copy_ends(is_read ? local : remote, is_read ? remote : local, part->length);
        remote += part->length;
    }
    if (has_imm)
        deliver(to, wr, IBV_WC_RECV_RDMA_WITH_IMM, nbytes);
    return at_requester(IBV_WC_SUCCESS);
}

static struct outcome do_atomic(struct qp *to, const struct ibv_send_wr *wr, uint64_t nbytes)
{
    uint64_t *word = (uint64_t *)wr->wr.atomic.remote_addr, old;
    if (nbytes != sizeof old)
        return at_requester(IBV_WC_LOC_LEN_ERR);
    if ((uintptr_t)word % sizeof old)
        return at_both_ends(IBV_WC_REM_INV_REQ_ERR);
    if (!may_reach(to, wr->wr.atomic.rkey, (uintptr_t)word, sizeof old, IBV_ACCESS_REMOTE_ATOMIC))
        return at_both_ends(IBV_WC_REM_ACCESS_ERR);
    old = *word;
    if (wr->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
        *word += wr->wr.atomic.compare_add;
    else if (old == wr->wr.atomic.compare_add)
        *word = wr->wr.atomic.swap;
    scatter(wr->sg_list, &(struct ibv_sge){.addr = (uintptr_t)&old, .length = sizeof old}, 1);
    return at_requester(IBV_WC_SUCCESS);
}

struct outcome carry_out(struct qp *qp, const struct ibv_send_wr *wr, uint64_t nbytes)
{
    if (nbytes > (settings.max_msg_sz ?: 1u << 31))
        return at_requester(IBV_WC_LOC_LEN_ERR);
    if (!may_use_local_memory(qp, wr))
        return at_requester(IBV_WC_LOC_PROT_ERR);
    if (qp->ibv.qp_type == IBV_QPT_UD)
        return at_requester(send_datagram(qp, wr, nbytes));
    struct qp *to = responder_of(qp);
    if (!to)
        return at_requester(IBV_WC_RETRY_EXC_ERR);
    switch (wr->opcode) {
    case IBV_WR_SEND:
    case IBV_WR_SEND_WITH_IMM:
        return do_send(to, wr, nbytes);
    case IBV_WR_ATOMIC_CMP_AND_SWP:
    case IBV_WR_ATOMIC_FETCH_AND_ADD:
        return do_atomic(to, wr, nbytes);
    default:
        return do_read_or_write(to, wr, nbytes);
    }
}
