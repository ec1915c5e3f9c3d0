/* rdma_cm's handshake and its endings, for programs that make and move their own QPs. */
#include "cm.h"

/* InfiniBand's sizes of private data, and its reasons for a rejection. */
enum { REQUEST_DATA = 56, REPLY_DATA = 196, REJECT_DATA = 148 };
enum { REJECT_TIMEOUT = 4, REJECT_NO_LISTENER = 8, REJECT_BY_PEER = 28 };

static bool is_iwarp(void) { return settings.transport == IWARP; }
static bool fits(size_t nbytes, size_t room) { return is_iwarp() || nbytes <= room; }

/* It arrives padded with zeros, except on iWARP. */
static void add_private_data(struct cm_event *event, const void *data, uint8_t nbytes, uint8_t room)
{
    struct rdma_conn_param *param = &event->rdma.param.conn;
    if (nbytes)
        memcpy(event->private_data, data, nbytes);
    param->private_data_len = is_iwarp() ? nbytes : room;
    param->private_data = param->private_data_len ? event->private_data : NULL;
}

/* Tell `to` what its peer asked for. One side's reads out are the other's reads in. */
static void add_parameters(struct cm_event *event, struct cm_id *to, const struct rdma_conn_param *param,
                           uint8_t room)
{
    to->theirs = *param;
    to->theirs.private_data = NULL;
    to->theirs.initiator_depth = param->responder_resources;
    to->theirs.responder_resources = param->initiator_depth;
    event->rdma.param.conn = to->theirs;
    add_private_data(event, param->private_data, param->private_data_len, room);
}

static bool is_valid(const struct rdma_conn_param *param, size_t room)
{
    return param && fits(param->private_data_len, room) &&
           MAX(param->initiator_depth, param->responder_resources) <= MAX_READS;
}

/* Endings */

static void end_both(struct cm_id *id)
{
    if (id->peer) {
        id->peer->state = ENDED;
        id->peer->peer = NULL;
    }
    id->state = ENDED;
    id->peer = NULL;
}

static void raise_rejection(struct cm_id *id, int reason, const void *data, uint8_t nbytes)
{
    if (is_iwarp())
        reason = reason == REJECT_BY_PEER ? -ECONNREFUSED : -ECONNRESET;
    add_private_data(raise_cm_event(id, RDMA_CM_EVENT_REJECTED, reason), data, nbytes, REJECT_DATA);
}

static void reject_peer(struct cm_id *id, int reason, const void *data, uint8_t nbytes)
{
    raise_rejection(id->peer, reason, data, nbytes);
    end_both(id);
}

/* On iWARP both QPs are flushed first, and then both ids are told. */
void end_stream(struct cm_id *id)
{
    struct cm_id *ends[] = {id, id->peer};
    struct qp *qps[] = {find_qp(id->ours.qp_num), find_qp(id->theirs.qp_num)};
    end_both(id);
    qps[0]->stream = qps[1]->stream = NULL;
    for (int i = 0; i < 2; i++) {
        fail_qp(qps[i]);
        raise_cm_event(ends[i], RDMA_CM_EVENT_DISCONNECTED, 0);
    }
}

/* Elsewhere the QPs are left alone, and the side that starts is told when the other has answered. */
static void disconnect(struct cm_id *id)
{
    if (id->state == CONNECTED && is_iwarp()) {
        end_stream(id);
    } else if (id->state == CONNECTED) {
        raise_cm_event(id->peer, RDMA_CM_EVENT_DISCONNECTED, 0);
        id->state = DISCONNECT_SENT;
        id->peer->state = DISCONNECT_RECEIVED;
    } else if (id->state == DISCONNECT_RECEIVED) {
        if (id->peer)
            raise_cm_event(id->peer, RDMA_CM_EVENT_DISCONNECTED, 0);
        end_both(id);
    }
}

void abandon_connection(struct cm_id *id)
{
    disconnect(id);
    if (id->state == DISCONNECT_SENT)
        id->peer->peer = NULL;
    else if (id->peer && id->state == REQUEST_SENT && is_iwarp())
        end_both(id); /* the server learns of it when it accepts */
    else if (id->peer)
        reject_peer(id, id->state == REQUEST_SENT ? REJECT_TIMEOUT : REJECT_BY_PEER, NULL, 0);
    id->state = ENDED;
}

int rdma_disconnect(struct rdma_cm_id *rdma)
{
    struct cm_id *id = (struct cm_id *)rdma;
    LOCKED;
    if (CONTROL("id=%u qp=%u", id->number, id->ours.qp_num))
        return -1;
    hang_if_asked(id);
    if (id->state < REQUEST_SENT)
        return minus_one(EINVAL);
    disconnect(id);
    return 0;
}

int rdma_reject(struct rdma_cm_id *rdma, const void *data, uint8_t nbytes)
{
    struct cm_id *id = (struct cm_id *)rdma;
    LOCKED;
    if (CONTROL("id=%u", id->number))
        return -1;
    if ((id->state != REQUEST_RECEIVED && id->state != REPLY_RECEIVED) || !fits(nbytes, REJECT_DATA))
        return minus_one(EINVAL);
    reject_peer(id, REJECT_BY_PEER, data, nbytes);
    return 0;
}

/* The handshake */

static int send_request(struct cm_id *id, struct cm_id *listener, const struct rdma_conn_param *param)
{
    if (!cm_context(id->far_device))
        return errno;
    struct cm_id *server = new_id(listener->rdma.channel, listener->rdma.context);
    server->rdma.route.addr.src_storage = id->rdma.route.addr.dst_storage;
    server->rdma.route.addr.dst_storage = id->rdma.route.addr.src_storage;
    set_device(server, id->far_device);
    server->far_device = id->device;
    server->traffic_class = id->traffic_class;
    server->state = REQUEST_RECEIVED;
    server->peer = id;
    id->peer = server;
    id->state = REQUEST_SENT;

    struct cm_event *event = raise_cm_event(listener, RDMA_CM_EVENT_CONNECT_REQUEST, 0);
    event->rdma.id = &server->rdma;
    event->rdma.listen_id = &listener->rdma;
    add_parameters(event, server, param, REQUEST_DATA);
    return 0;
}

static int connect_id(struct cm_id *id, const struct rdma_conn_param *param)
{
    if (id->state != ROUTED || !is_valid(param, REQUEST_DATA))
        return EINVAL;
    id->ours = *param;
    id->is_client = true;
    if (settings.hang_port && ntohs(id->rdma.route.addr.dst_sin.sin_port) == settings.hang_port) {
        hang_if_asked(id);
        id->state = ENDED;
        return raise_cm_event(id, RDMA_CM_EVENT_UNREACHABLE, -ETIMEDOUT), 0;
    }
    struct cm_id *listener = listener_for(id);
    if (listener)
        return send_request(id, listener, param);
    id->state = ENDED;
    if (settings.siw_trap)
        return ECONNREFUSED;
    return raise_rejection(id, REJECT_NO_LISTENER, NULL, 0), 0;
}

int rdma_connect(struct rdma_cm_id *rdma, struct rdma_conn_param *param)
{
    struct cm_id *id = (struct cm_id *)rdma;
    LOCKED;
    id->is_in_connect = true;
    int code = CONTROL("id=%u qp=%u", id->number, param ? param->qp_num : 0) ?: connect_id(id, param);
    id->is_in_connect = false;
    return code ? minus_one(code) : 0;
}

static bool can_join_stream(struct qp *qp) { return qp && qp->attr.qp_state < IBV_QPS_RTS; }

static int accept_stream(struct cm_id *id, const struct rdma_conn_param *param)
{
    struct cm_id *client = id->peer;
    struct qp *ours = find_qp(param->qp_num), *theirs = find_qp(client->ours.qp_num);
    if (!can_join_stream(ours))
        return minus_one(EINVAL);
    if (!can_join_stream(theirs)) {
        reject_peer(id, REJECT_TIMEOUT, NULL, 0);
        return minus_one(ECONNRESET);
    }
    join_stream(ours, theirs, id);
    join_stream(theirs, ours, client);
    id->state = client->state = CONNECTED;
    add_parameters(raise_cm_event(client, RDMA_CM_EVENT_ESTABLISHED, 0), client, param, REPLY_DATA);
    raise_cm_event(id, RDMA_CM_EVENT_ESTABLISHED, 0);
    return 0;
}

int rdma_accept(struct rdma_cm_id *rdma, struct rdma_conn_param *param)
{
    struct cm_id *id = (struct cm_id *)rdma;
    LOCKED;
    if (CONTROL("id=%u qp=%u", id->number, param ? param->qp_num : 0))
        return -1;
    if (id->state != REQUEST_RECEIVED || !is_valid(param, REPLY_DATA))
        return minus_one(id->state == ENDED && is_iwarp() ? ECONNRESET : EINVAL);
    id->ours = *param;
    if (is_iwarp())
        return accept_stream(id, param);
    id->state = REPLY_SENT;
    id->peer->state = REPLY_RECEIVED;
    struct cm_event *event = raise_cm_event(id->peer, RDMA_CM_EVENT_CONNECT_RESPONSE, 0);
    add_parameters(event, id->peer, param, REPLY_DATA);
    return 0;
}

int rdma_establish(struct rdma_cm_id *rdma)
{
    struct cm_id *id = (struct cm_id *)rdma;
    LOCKED;
    if (CONTROL("id=%u qp=%u", id->number, id->ours.qp_num))
        return -1;
    if (id->state != REPLY_RECEIVED)
        return minus_one(EINVAL);
    id->state = id->peer->state = CONNECTED;
    raise_cm_event(id->peer, RDMA_CM_EVENT_ESTABLISHED, 0);
    return 0;
}

/* What the connection knows for a QP's move to `attr->qp_state`. Both PSNs are 0. */
int rdma_init_qp_attr(struct rdma_cm_id *rdma, struct ibv_qp_attr *attr, int *mask)
{
    struct cm_id *id = (struct cm_id *)rdma;
    enum ibv_qp_state state = attr->qp_state;
    LOCKED;
    if (QUERY("id=%u", id->number))
        return -1;
    bool has_path = id->state >= REQUEST_RECEIVED && id->state <= CONNECTED;
    if (!id->device || state < IBV_QPS_INIT || state > IBV_QPS_RTS ||
        (state != IBV_QPS_INIT && !has_path && !is_iwarp()))
        return minus_one(EINVAL);
    *attr = (struct ibv_qp_attr){
        .qp_state = state,
        .port_num = 1,
        .qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC,
    };
    if (is_iwarp()) {
        *mask = state == IBV_QPS_RTS ? IBV_QP_PORT : IBV_QP_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_PORT;
    } else if (state == IBV_QPS_INIT) {
        *mask = IBV_QP_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX | IBV_QP_PORT;
    } else if (state == IBV_QPS_RTR) {
        *mask = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
        path_to(id->far_device, &attr->ah_attr);
        attr->ah_attr.grh.traffic_class = id->traffic_class;
        attr->path_mtu = port_mtu();
        attr->dest_qp_num = id->theirs.qp_num;
        attr->max_dest_rd_atomic = id->theirs.responder_resources;
    } else {
        *mask = IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                IBV_QP_MAX_QP_RD_ATOMIC;
        attr->timeout = 17;
        attr->retry_cnt = (id->is_client ? id->ours : id->theirs).retry_count;
        attr->rnr_retry = id->theirs.rnr_retry_count;
        attr->max_rd_atomic = id->theirs.initiator_depth;
    }
    return 0;
}
