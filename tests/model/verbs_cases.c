/* Cases that aiordma's own calls cannot reach. Each is a function, run by its name in argv[1]. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dlfcn.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <poll.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)))

enum { DEPTH = 4 };
enum { ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE };

int model_set(const char *name, const char *text);
void model_counters(char *text, size_t room);
void model_change_address(void);

struct end {
    struct rdma_event_channel *events;
    struct rdma_cm_id *id;
    struct ibv_comp_channel *channel;
    struct ibv_cq *cq;
    struct ibv_qp *qp;
    struct ibv_mr *mr;
    char memory[64];
};

static struct ibv_context *context;
static struct ibv_pd *pd;
static struct ibv_srq *srq; /* for servers, if a case makes one */
static _Thread_local struct end client, server;
static _Thread_local struct rdma_cm_id *listener;

static long counter(const char *name)
{
    char text[1024] = " ", word[64];
    model_counters(text + 1, sizeof text - 1);
    int length = sprintf(word, " %s=", name);
    return atol(strstr(text, word) + length);
}

static bool is_readable(int fd) { return poll(&(struct pollfd){fd, POLLIN}, 1, 0); }

static struct rdma_cm_event next_event(struct end *end, enum rdma_cm_event_type type)
{
    struct rdma_cm_event *event;
    CHECK(!rdma_get_cm_event(end->events, &event) && event->event == type);
    struct rdma_cm_event copy = *event;
    rdma_ack_cm_event(event);
    return copy;
}

static void make_qp(struct end *end, struct ibv_srq *shared)
{
    CHECK(end->channel = ibv_create_comp_channel(context));
    CHECK(end->cq = ibv_create_cq(context, 2 * DEPTH, NULL, end->channel, 0));
    CHECK(end->mr = ibv_reg_mr(pd, end->memory, sizeof end->memory, ACCESS));
    struct ibv_qp_init_attr init = {.send_cq = end->cq, .recv_cq = end->cq, .srq = shared,
                                    .cap = {DEPTH, DEPTH, 1, 1}, .qp_type = IBV_QPT_RC};
    CHECK(end->qp = ibv_create_qp(pd, &init));
}

static int move(struct end *end, enum ibv_qp_state state, bool without_grh)
{
    struct ibv_qp_attr attr = {.qp_state = state};
    int mask = IBV_QP_STATE;
    CHECK(state == IBV_QPS_ERR || !rdma_init_qp_attr(end->id, &attr, &mask));
    attr.ah_attr.is_global &= !without_grh;
    attr.min_rnr_timer = attr.timeout = 1;
    return ibv_modify_qp(end->qp, &attr, mask);
}

static void attach(struct end *end)
{
    for (int state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++)
        CHECK(!move(end, state, false));
}

static struct rdma_conn_param parameters(struct end *end)
{
    return (struct rdma_conn_param){
        .private_data = "hi", .private_data_len = 2, .rnr_retry_count = 7, .qp_num = end->qp->qp_num};
}

static void find_route(void)
{
    struct sockaddr_in address = {AF_INET, 0, {inet_addr("127.47.0.1")}};
    CHECK(client.events = rdma_create_event_channel());
    CHECK(server.events = rdma_create_event_channel());
    CHECK(!rdma_create_id(server.events, &listener, NULL, RDMA_PS_TCP));
    CHECK(!rdma_bind_addr(listener, (void *)&address) && !rdma_listen(listener, 1));
    CHECK(!rdma_create_id(client.events, &client.id, NULL, RDMA_PS_TCP));
    CHECK(!rdma_resolve_addr(client.id, NULL, &listener->route.addr.src_addr, 1));
    next_event(&client, RDMA_CM_EVENT_ADDR_RESOLVED);
    CHECK(!rdma_resolve_route(client.id, 1));
    next_event(&client, RDMA_CM_EVENT_ROUTE_RESOLVED);
    make_qp(&client, NULL);
}

static void send_request(void)
{
    find_route();
    struct rdma_conn_param param = parameters(&client);
    CHECK(!rdma_connect(client.id, &param));
}

static struct rdma_cm_event take_request(void)
{
    send_request();
    struct rdma_cm_event request = next_event(&server, RDMA_CM_EVENT_CONNECT_REQUEST);
    server.id = request.id;
    make_qp(&server, srq);
    return request;
}

static void connect_both(void)
{
    take_request();
    attach(&server);
    struct rdma_conn_param param = parameters(&server);
    CHECK(!rdma_accept(server.id, &param));
    if (context->device->transport_type == IBV_TRANSPORT_IWARP) {
        next_event(&client, RDMA_CM_EVENT_ESTABLISHED);
    } else {
        next_event(&client, RDMA_CM_EVENT_CONNECT_RESPONSE);
        attach(&client);
        CHECK(!rdma_establish(client.id));
    }
    next_event(&server, RDMA_CM_EVENT_ESTABLISHED);
}

static void destroy(struct end *end)
{
    CHECK(!rdma_destroy_id(end->id) && !ibv_destroy_qp(end->qp) && !ibv_destroy_cq(end->cq));
    CHECK(!ibv_dereg_mr(end->mr) && !ibv_destroy_comp_channel(end->channel));
    rdma_destroy_event_channel(end->events);
}

static struct ibv_sge entry(struct end *end, uint32_t nbytes)
{
    return (struct ibv_sge){(uintptr_t)end->memory, nbytes, end->mr->lkey};
}

/* From the client, to the start of the server's memory. */
static int post(enum ibv_wr_opcode opcode, struct ibv_sge local, int entries)
{
    struct ibv_send_wr *bad, wr = {
        .sg_list = &local, .num_sge = entries, .opcode = opcode, .send_flags = IBV_SEND_SIGNALED,
        .wr.rdma = {(uintptr_t)server.memory, server.mr->rkey}};
    return ibv_post_send(client.qp, &wr, &bad);
}

static int post_receive(int entries)
{
    struct ibv_sge buffer = entry(&server, 8);
    struct ibv_recv_wr *bad, wr = {.sg_list = &buffer, .num_sge = entries};
    return srq ? ibv_post_srq_recv(srq, &wr, &bad) : ibv_post_recv(server.qp, &wr, &bad);
}

static bool has_completion(struct end *end) { return ibv_poll_cq(end->cq, 1, &(struct ibv_wc){0}); }

/* Sleeps until there is a completion. */
static enum ibv_wc_status next_status(struct end *end)
{
    struct ibv_wc wc;
    struct ibv_cq *cq;
    while (ibv_req_notify_cq(end->cq, 0), !ibv_poll_cq(end->cq, 1, &wc)) {
        CHECK(!ibv_get_cq_event(end->channel, &cq, &(void *){0}));
        ibv_ack_cq_events(cq, 1);
    }
    return wc.status;
}

static void expect_async_event(enum ibv_event_type type)
{
    struct ibv_async_event event;
    CHECK(is_readable(context->async_fd) && !ibv_get_async_event(context, &event));
    CHECK(event.event_type == type);
    ibv_ack_async_event(&event);
}

/* The data path */

void a_send_waits_for_a_receive(void)
{
    connect_both();
    strcpy(client.memory, "late");
    CHECK(!post(IBV_WR_SEND, entry(&client, 5), 1));
    while (!counter("rnr_waits"))
        ;
    CHECK(!has_completion(&client) && !post_receive(1));
    CHECK(!next_status(&client) && !next_status(&server) && !strcmp(server.memory, "late"));
}

void a_range_past_the_region_fails_both_ends(void)
{
    connect_both();
    CHECK(!ibv_dereg_mr(server.mr) && (server.mr = ibv_reg_mr(pd, server.memory, 8, ACCESS)));
    memset(client.memory, 'x', 9);
    CHECK(!post_receive(1) && !post(IBV_WR_RDMA_WRITE, entry(&client, 9), 1));
    CHECK(!post(IBV_WR_RDMA_WRITE, entry(&client, 1), 1));
    CHECK(next_status(&client) == IBV_WC_REM_ACCESS_ERR && next_status(&client) == IBV_WC_WR_FLUSH_ERR);
    CHECK(next_status(&server) == IBV_WC_WR_FLUSH_ERR && !server.memory[0]);
    expect_async_event(IBV_EVENT_QP_ACCESS_ERR);
}

void a_key_dies_with_its_region(void)
{
    connect_both();
    struct ibv_sge old = entry(&client, 8);
    CHECK(!ibv_dereg_mr(client.mr) && ibv_reg_mr(pd, client.memory, 8, ACCESS));
    CHECK(!post(IBV_WR_RDMA_WRITE, old, 1) && next_status(&client) == IBV_WC_LOC_PROT_ERR);
}

void retries_run_out_and_wake_a_sleeper(void)
{
    connect_both();
    CHECK(!post(IBV_WR_RDMA_WRITE, entry(&client, 1), 1) && !next_status(&client));
    CHECK(!ibv_destroy_qp(server.qp) && !post(IBV_WR_SEND, entry(&client, 1), 1));
    CHECK(next_status(&client) == IBV_WC_RETRY_EXC_ERR);
}

void a_slot_is_free_once_polled(void)
{
    connect_both();
    for (int i = 0; i < DEPTH; i++)
        CHECK(!post(IBV_WR_RDMA_WRITE, entry(&client, 1), 1));
    CHECK(post(IBV_WR_RDMA_WRITE, entry(&client, 1), 1) == ENOMEM);
    CHECK(!next_status(&client) && !post(IBV_WR_RDMA_WRITE, entry(&client, 1), 1));
}

void an_srq_has_a_limit_and_is_not_flushed(void)
{
    CHECK(srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {DEPTH, 1}}));
    connect_both();
    CHECK(!post_receive(1) && !post_receive(1));
    CHECK(!ibv_modify_srq(srq, &(struct ibv_srq_attr){.srq_limit = 2}, IBV_SRQ_LIMIT));
    CHECK(!post(IBV_WR_SEND, entry(&client, 1), 1) && !next_status(&server));
    expect_async_event(IBV_EVENT_SRQ_LIMIT_REACHED);
    CHECK(!move(&server, IBV_QPS_ERR, false) && !has_completion(&server));
    expect_async_event(IBV_EVENT_QP_LAST_WQE_REACHED);
    CHECK(ibv_destroy_srq(srq) == EBUSY && !ibv_destroy_qp(server.qp) && !ibv_destroy_srq(srq));
}

void ip_versions_share_a_port_only_when_asked(void)
{
    struct rdma_cm_id *id;
    find_route();
    struct sockaddr_in6 any = {AF_INET6, listener->route.addr.src_sin.sin_port};
    CHECK(!rdma_create_id(server.events, &id, NULL, RDMA_PS_TCP));
    CHECK(rdma_bind_addr(id, (void *)&any) && errno == EADDRINUSE);
    CHECK(!rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, &(int){1}, sizeof(int)));
    CHECK(!rdma_bind_addr(id, (void *)&any) && !rdma_listen(id, 1));
    CHECK(!rdma_connect(client.id, &(struct rdma_conn_param){0}));
    CHECK(next_event(&server, RDMA_CM_EVENT_CONNECT_REQUEST).listen_id == listener);
}

/* These print what happened, which depends on the personality. */

void empty_requests(void)
{
    connect_both();
    for (int i = 0; i < DEPTH; i++)
        CHECK(!post(IBV_WR_RDMA_READ, entry(&client, 3), 1) && !next_status(&client));
    strcpy(server.memory, "12345678");
    CHECK(!post(IBV_WR_RDMA_READ, entry(&client, 5), 0) && !next_status(&client));
    printf("read %zu, receive %d", strlen(client.memory), post_receive(0));
}

void rejection(void)
{
    int request_bytes = take_request().param.conn.private_data_len;
    CHECK(!rdma_reject(server.id, "no!", 3));
    struct rdma_cm_event event = next_event(&client, RDMA_CM_EVENT_REJECTED);
    printf("request %d, rejection %d, status %d", request_bytes, event.param.conn.private_data_len,
           event.status);
}

void disconnection(void)
{
    connect_both();
    CHECK(!post_receive(1) && !rdma_disconnect(client.id));
    next_event(&server, RDMA_CM_EVENT_DISCONNECTED);
    printf(has_completion(&server) ? "flushed" : "left alone");
    CHECK(!rdma_disconnect(server.id));
    next_event(&client, RDMA_CM_EVENT_DISCONNECTED);
}

void path_without_grh(void)
{
    take_request();
    CHECK(!move(&server, IBV_QPS_INIT, false));
    struct ibv_port_attr port;
    CHECK(!ibv_query_port(context, 1, &port));
    printf("flags %d, errno %d", port.flags, move(&server, IBV_QPS_RTR, true));
}

void gids(void)
{
    struct ibv_gid_entry table[8];
    for (ssize_t i = 0, count = ibv_query_gid_table(context, table, 8, 0); i < count; i++)
        printf("%s ", inet_ntop(AF_INET6, &table[i].gid, (char[64]){0}, 64));
}

void probes(void)
{
    struct ibv_device_attr attr;
    CHECK(dlvsym(RTLD_DEFAULT, "ibv_reg_dmabuf_mr", "IBVERBS_1.12"));
    CHECK(dlvsym(RTLD_DEFAULT, "ibv_is_fork_initialized", "IBVERBS_1.13"));
    CHECK(!ibv_query_device(context, &attr) && !ibv_reg_dmabuf_mr(pd, 0, 1, 0, -1, 0));
    printf("%s, fork %d, srq %d, sge %d/%d", strerrorname_np(errno), ibv_is_fork_initialized(),
           attr.max_srq, attr.max_sge, attr.max_sge_rd);
}

/* Events, and threads */

static void *destroy_id(void *id) { return (void *)(intptr_t)rdma_destroy_id(id); }
static void *disconnect(void *id) { return (void *)(intptr_t)rdma_disconnect(id); }
static void *destroy_cq(void *cq) { return (void *)(intptr_t)ibv_destroy_cq(cq); }

static void *connect_id(void *id)
{
    return (void *)(intptr_t)rdma_connect(id, &(struct rdma_conn_param){0});
}

static pthread_t start_until_blocked(void *(*call)(void *), void *argument)
{
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, call, argument));
    while (!counter("blocked_calls")) {
        CHECK(pthread_tryjoin_np(thread, NULL) == EBUSY);
        sched_yield();
    }
    return thread;
}

void destroying_an_id_drops_events_and_waits_for_acks(void)
{
    struct rdma_cm_event *fetched;
    connect_both();
    model_change_address();
    model_change_address();
    CHECK(!rdma_get_cm_event(client.events, &fetched) && fetched->event == RDMA_CM_EVENT_ADDR_CHANGE);
    CHECK(is_readable(client.events->fd));
    pthread_t thread = start_until_blocked(destroy_id, client.id);
    CHECK(!is_readable(client.events->fd) && counter("cm_ids") == 3);
    CHECK(!rdma_ack_cm_event(fetched) && !pthread_join(thread, NULL) && counter("cm_ids") == 2);
}

void destroying_a_listener_rejects_unseen_requests(void)
{
    send_request();
    CHECK(!rdma_destroy_id(listener) && !is_readable(server.events->fd) && counter("cm_ids") == 1);
    CHECK(next_event(&client, RDMA_CM_EVENT_REJECTED).status == 28);
}

void destroying_a_cq_waits_for_acks(void)
{
    struct ibv_cq *cq;
    connect_both();
    CHECK(!ibv_req_notify_cq(client.cq, 0) && !post(IBV_WR_RDMA_WRITE, entry(&client, 1), 1));
    CHECK(!ibv_get_cq_event(client.channel, &cq, &(void *){0}) && counter("unacked_cq_events") == 1);
    CHECK(ibv_destroy_cq(cq) == EBUSY && !ibv_destroy_qp(client.qp));
    pthread_t thread = start_until_blocked(destroy_cq, cq);
    ibv_ack_cq_events(cq, 1);
    CHECK(!pthread_join(thread, NULL) && counter("cqs") == 1 && !counter("unacked_cq_events"));
}

void a_connect_hangs_and_so_does_giving_it_up(void)
{
    void *(*calls[])(void *) = {connect_id, disconnect, destroy_id};
    char port[8];
    find_route();
    sprintf(port, "%d", ntohs(listener->route.addr.src_sin.sin_port));
    CHECK(!model_set("hang_port", port));
    for (int i = 0; i < 3; i++) {
        CHECK(!model_set("hang_seconds", "1000"));
        pthread_t thread = start_until_blocked(calls[i], client.id);
        CHECK(!model_set("hang_seconds", "0") && !pthread_join(thread, NULL));
        if (calls[i] == connect_id)
            next_event(&client, RDMA_CM_EVENT_UNREACHABLE);
    }
    CHECK(!is_readable(server.events->fd));
}

static void *converse(void *unused)
{
    for (int round = 0; round < 300; round++) {
        connect_both();
        sprintf(client.memory, "%07d", round);
        CHECK(!post(IBV_WR_SEND, entry(&client, 8), 1) && !post_receive(1));
        CHECK(!next_status(&server) && !next_status(&client) && atoi(server.memory) == round);
        CHECK(!rdma_destroy_id(listener));
        destroy(&client);
        destroy(&server);
    }
    return NULL;
}

void threads_connect_and_send_at_once(void)
{
    pthread_t threads[4];
    for (int i = 0; i < 4; i++)
        CHECK(!pthread_create(&threads[i], NULL, converse, NULL));
    for (int i = 0; i < 4; i++)
        CHECK(!pthread_join(threads[i], NULL));
    CHECK(!counter("qps") && !counter("cm_ids") && !counter("pinned_bytes") && !ibv_dealloc_pd(pd));
}

int main(int count, char **words)
{
    void (*run)(void) = dlsym(RTLD_DEFAULT, words[1]);
    struct ibv_device **devices = ibv_get_device_list(NULL);
    CHECK(run && (context = ibv_open_device(devices[0])) && (pd = ibv_alloc_pd(context)));
    ibv_free_device_list(devices);
    run();
    return 0;
}
