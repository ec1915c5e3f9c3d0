/* Unreliable datagrams: address handles, multicast groups, and delivery. */
#include "cm.h"

#include <netinet/ip.h>

enum { MULTICAST_QP = 0xFFFFFF, MULTICAST_LID = 0xC000 };

struct ah {
    struct ibv_ah ibv;
    struct ibv_ah_attr path;
    struct device *far_device; /* NULL for a group, or if nobody is there */
};

struct attachment {
    LIST_ENTRY(attachment) among_all;
    struct qp *qp;
    union ibv_gid group;
};

static LIST_HEAD(, attachment) attachments;

static bool is_ipv4(const union ibv_gid *gid) { return IN6_IS_ADDR_V4MAPPED((const struct in6_addr *)gid); }
static bool is_group(const union ibv_gid *gid) { return gid->raw[0] == 0xff || (is_ipv4(gid) && gid->raw[12] >> 4 == 14); }

/* Address handles */

struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *path)
{
    LOCKED;
    if (CONTROL("is_global=%d sgid_index=%d", path->is_global, path->is_global ? path->grh.sgid_index : -1))
        return NULL;
    bool is_roce = settings.transport == ROCE, needs_grh = is_roce || settings.grh_required;
    if (path->port_num != 1 || (path->is_global ? !has_gid(path->grh.sgid_index) : needs_grh))
        return no_object(EINVAL);
    union ibv_gid source = gid_at(device_of(pd->context), path->grh.sgid_index);
    if (is_roce && is_ipv4(&source) != is_ipv4(&path->grh.dgid))
        return no_object(EINVAL);
    struct device *far_device = device_on_path(path);
    if (is_roce && !far_device && !is_group(&path->grh.dgid))
        return wait_for_neighbour(), no_object(ETIMEDOUT);
    if (counters.ahs >= settings.max_ah)
        return no_object(ENOMEM);
    struct ah *ah = allocate(sizeof *ah);
    *ah = (struct ah){.ibv = {.context = pd->context, .pd = pd}, .path = *path, .far_device = far_device};
    ((struct pd *)pd)->users++;
    counters.ahs++;
    return &ah->ibv;
}

int ibv_destroy_ah(struct ibv_ah *ah)
{
    LOCKED;
    if (CONTROL())
        return errno;
    ((struct pd *)ah->pd)->users--;
    counters.ahs--;
    free(ah);
    return 0;
}

/* Multicast. A group is only the QPs that are attached to its GID. */

int rdma_join_multicast(struct rdma_cm_id *rdma, struct sockaddr *address, void *context)
{
    struct cm_id *id = (struct cm_id *)rdma;
    LOCKED;
    if (CONTROL("id=%u", id->number))
        return -1;
    if (!id->device || rdma->ps != RDMA_PS_UDP || address->sa_family != AF_INET)
        return minus_one(EINVAL);
    bool is_roce = settings.transport == ROCE;
    union ibv_gid gid = is_roce ? (union ibv_gid){.raw = {[10] = 0xff, 0xff}}
                                : (union ibv_gid){.raw = {0xff, 0x12, 0x40, 0x01, 0xff, 0xff}};
    memcpy(&gid.raw[12], &((struct sockaddr_in *)address)->sin_addr, 4);
    raise_cm_event(id, RDMA_CM_EVENT_MULTICAST_JOIN, 0)->rdma.param.ud = (struct rdma_ud_param){
        .private_data = context,
        .ah_attr = {.grh.dgid = gid, .dlid = is_roce ? 0 : MULTICAST_LID, .is_global = 1, .port_num = 1},
        .qp_num = MULTICAST_QP,
        .qkey = RDMA_UDP_QKEY,
    };
    return 0;
}

int rdma_leave_multicast(struct rdma_cm_id *rdma, struct sockaddr *address)
{
    LOCKED;
    return CONTROL("id=%u", ((struct cm_id *)rdma)->number) ? -1 : 0;
}

/* With no `group`, any of the QP's. */
static struct attachment *find_attachment(const struct qp *qp, const union ibv_gid *group)
{
    struct attachment *each;
    LIST_FOREACH(each, &attachments, among_all)
        if (each->qp == qp && (!group || !memcmp(&each->group, group, sizeof *group)))
            break;
    return each;
}

bool is_in_a_group(const struct qp *qp) { return find_attachment(qp, NULL); }

int ibv_attach_mcast(struct ibv_qp *qp, const union ibv_gid *group, uint16_t lid)
{
    LOCKED;
    if (CONTROL("qp=%u", qp->qp_num))
        return errno;
    if (qp->qp_type != IBV_QPT_UD || !is_group(group))
        return EINVAL;
    if (!find_attachment((struct qp *)qp, group)) {
        struct attachment *attachment = allocate(sizeof *attachment);
        *attachment = (struct attachment){.qp = (struct qp *)qp, .group = *group};
        LIST_INSERT_HEAD(&attachments, attachment, among_all);
    }
    return 0;
}

int ibv_detach_mcast(struct ibv_qp *qp, const union ibv_gid *group, uint16_t lid)
{
    LOCKED;
    if (CONTROL("qp=%u", qp->qp_num))
        return errno;
    struct attachment *attachment = find_attachment((struct qp *)qp, group);
    if (!attachment)
        return EINVAL;
    LIST_REMOVE(attachment, among_all);
    free(attachment);
    return 0;
}

/* Delivery */

/* The 40 bytes before the data. On RoCE v2 over IPv4 only the last 20 mean anything. */
static struct ibv_grh header_for(const struct qp *qp, const struct ibv_ah_attr *path)
{
    struct ibv_grh header = {0};
    if (!path->is_global)
        return header;
    union ibv_gid source = gid_at(qp->device, path->grh.sgid_index);
    if (settings.transport != ROCE || !is_ipv4(&source))
        return (struct ibv_grh){.version_tclass_flow = htonl(6 << 28), .sgid = source, .dgid = path->grh.dgid};
    struct iphdr ip = {.version = 4, .ihl = 5, .protocol = IPPROTO_UDP};
    memcpy(&ip.saddr, &source.raw[12], 4);
    memcpy(&ip.daddr, &path->grh.dgid.raw[12], 4);
    memcpy((char *)&header + sizeof header - sizeof ip, &ip, sizeof ip);
    return header;
}

static void offer(struct qp *qp, struct qp *to, const struct ibv_send_wr *wr, uint64_t nbytes)
{
    const struct ibv_ah_attr *path = &((struct ah *)wr->wr.ud.ah)->path;
    bool is_ready = to->attr.qp_state == IBV_QPS_RTR || to->attr.qp_state == IBV_QPS_RTS;
    if (to->ibv.qp_type != IBV_QPT_UD || !is_ready || to->attr.qkey != wr->wr.ud.remote_qkey ||
        !oldest_receive(to->receives))
        return;
    struct ibv_grh header = header_for(qp, path);
    struct ibv_sge parts[1 + wr->num_sge];
    parts[0] = (struct ibv_sge){.addr = (uintptr_t)&header, .length = sizeof header};
    memcpy(parts + 1, wr->sg_list, wr->num_sge * sizeof *parts);
    if (fill_receive(to, parts, 1 + wr->num_sge, sizeof header + nbytes)) {
        if (to != qp) /* whose queue is being run */
            fail_qp(to);
        return;
    }
    struct ibv_wc *wc = complete_receive(to, IBV_WC_SUCCESS);
    wc->opcode = IBV_WC_RECV;
    wc->byte_len = sizeof header + nbytes;
    wc->src_qp = qp->ibv.qp_num;
    wc->slid = lid_of(qp->device);
    wc->wc_flags = (path->is_global ? IBV_WC_GRH : 0) | (wr->opcode == IBV_WR_SEND ? 0 : IBV_WC_WITH_IMM);
    wc->imm_data = wr->imm_data;
}

/* It succeeds whether or not anybody takes the datagram. */
enum ibv_wc_status send_datagram(struct qp *qp, const struct ibv_send_wr *wr, uint64_t nbytes)
{
    const struct ah *ah = (struct ah *)wr->wr.ud.ah;
    if (ah->ibv.pd != qp->ibv.pd)
        return IBV_WC_LOC_QP_OP_ERR;
    if (nbytes > 128u << port_mtu())
        return IBV_WC_LOC_LEN_ERR;
    if (wr->wr.ud.remote_qpn != MULTICAST_QP) {
        struct qp *to = find_qp(wr->wr.ud.remote_qpn);
        if (to && to->device == ah->far_device)
            offer(qp, to, wr, nbytes);
        return IBV_WC_SUCCESS;
    }
    struct attachment *each;
    LIST_FOREACH(each, &attachments, among_all)
        if (!memcmp(&each->group, &ah->path.grh.dgid, sizeof each->group))
            offer(qp, each->qp, wr, nbytes);
    return IBV_WC_SUCCESS;
}
