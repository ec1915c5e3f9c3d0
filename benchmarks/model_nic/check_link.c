/* Measures the timed model as any verbs program would, and compares it with its settings.
 * Run it with on_model_nic.py --gbps N -- check_link. It exits with 1 if a figure is off. */
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { MIB = 1 << 20, DEPTH = 64, SAMPLES = 51 };
enum { ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE };

static struct ibv_pd *pd;
static struct ibv_comp_channel *channel;
static struct ibv_cq *cq;
static struct ibv_qp *qp;
static struct ibv_mr *mr;
static bool all_met = true;

#define MUST(condition) ((condition) ? (void)0 : (fprintf(stderr, "failed: %s\n", #condition), exit(2)))

static double now_us(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static double setting(const char *name, double otherwise)
{
    return getenv(name) ? atof(getenv(name)) : otherwise;
}

/* One QP, connected to itself. */
static void set_up(void)
{
    struct ibv_device **devices = ibv_get_device_list(NULL);
    struct ibv_context *context;
    struct ibv_gid_entry gids[32];
    struct ibv_port_attr port;
    MUST(devices && devices[0] && (context = ibv_open_device(devices[0])));
    MUST(ibv_query_gid_table(context, gids, 32, 0) > 0 && !ibv_query_port(context, 1, &port));
    MUST((pd = ibv_alloc_pd(context)) && (channel = ibv_create_comp_channel(context)));
    MUST(cq = ibv_create_cq(context, DEPTH, NULL, channel, 0));
    MUST(mr = ibv_reg_mr(pd, aligned_alloc(MIB, 32 * MIB), 32 * MIB, ACCESS));
    struct ibv_qp_init_attr init = {
        .send_cq = cq, .recv_cq = cq, .cap = {DEPTH, 1, 1, 1}, .qp_type = IBV_QPT_RC, .sq_sig_all = 1};
    MUST(qp = ibv_create_qp(pd, &init));
    struct ibv_qp_attr attr = {
        .qp_access_flags = ACCESS, .port_num = 1, .path_mtu = port.active_mtu, .dest_qp_num = qp->qp_num,
        .ah_attr = {.grh.dgid = gids[0].gid, .dlid = port.lid, .is_global = 1, .port_num = 1},
    };
    const int masks[] = {
        [IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
        [IBV_QPS_RTR] = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                        IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
        [IBV_QPS_RTS] = IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                        IBV_QP_MAX_QP_RD_ATOMIC,
    };
    for (attr.qp_state = IBV_QPS_INIT; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
        MUST(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | masks[attr.qp_state]));
    ibv_free_device_list(devices);
}

static void await_completion(bool sleeps)
{
    struct ibv_wc wc;
    struct ibv_cq *woken;
    void *unused;
    int count;
    while (!(count = ibv_poll_cq(cq, 1, &wc)) && !sleeps)
        ;
    while (!count) {
        MUST(!ibv_req_notify_cq(cq, 0));
        if ((count = ibv_poll_cq(cq, 1, &wc)))
            break;
        MUST(!ibv_get_cq_event(channel, &woken, &unused));
        ibv_ack_cq_events(woken, 1);
        count = ibv_poll_cq(cq, 1, &wc);
    }
    MUST(count == 1 && wc.status == IBV_WC_SUCCESS);
}

static int ascending(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* No sample may beat the stated time. The median may exceed it by 5% and the slack. */
static void report(const char *name, double *samples, double stated, double slack)
{
    qsort(samples, SAMPLES, sizeof *samples, ascending);
    double median = samples[SAMPLES / 2];
    const char *verdict = samples[0] < stated - 0.01        ? "too fast"
                          : median > stated * 1.05 + slack ? "too slow"
                                                           : "met";
    all_met &= *verdict == 'm';
    printf("| %s | %.2f | %.2f | %.2f | %s |\n", name, stated, samples[0], median, verdict);
}

static void check_transfers(const char *name, enum ibv_wr_opcode opcode, uint32_t nbytes, int count,
                            bool sleeps)
{
    struct ibv_sge local = {(uintptr_t)mr->addr, nbytes, mr->lkey};
    struct ibv_send_wr *bad, wr = {
        .sg_list = &local, .num_sge = 1, .opcode = opcode, .wr.rdma = {local.addr + 16 * MIB, mr->rkey}};
    double samples[SAMPLES];
    for (int sample = 0; sample < SAMPLES; sample++) {
        double start = now_us();
        for (int i = 0; i < count; i++)
            MUST(!ibv_post_send(qp, &wr, &bad));
        for (int i = 0; i < count; i++)
            await_completion(sleeps);
        samples[sample] = now_us() - start;
    }
    double on_the_wire = 8e-3 * nbytes * count / setting("MODEL_NIC_GBPS", 0);
    report(name, samples, on_the_wire + 2 * setting("MODEL_NIC_LATENCY_US", 1), sleeps ? 100 : 0.5);
}

static void check_registering(void)
{
    double registering[SAMPLES], deregistering[SAMPLES];
    for (int sample = 0; sample < SAMPLES; sample++) {
        double start = now_us();
        struct ibv_mr *region = ibv_reg_mr(pd, mr->addr, MIB, ACCESS);
        registering[sample] = now_us() - start;
        start = now_us();
        MUST(region && !ibv_dereg_mr(region));
        deregistering[sample] = now_us() - start;
    }
    report("registering 1 MiB", registering,
           setting("MODEL_NIC_REGISTER_US", 16) + setting("MODEL_NIC_REGISTER_US_PER_MIB", 63), 0.5);
    report("deregistering 1 MiB", deregistering,
           setting("MODEL_NIC_DEREGISTER_US", 16) + setting("MODEL_NIC_DEREGISTER_US_PER_MIB", 23), 0.5);
}

int main(void)
{
    if (setting("MODEL_NIC_GBPS", 0) <= 0)
        return fputs("check_link measures the timed model: give on_model_nic.py --gbps\n", stderr), 2;
    set_up();
    puts("| on the model, in µs | stated | least | median | |\n| --- | --- | --- | --- | --- |");
    check_transfers("a write of 8 B", IBV_WR_RDMA_WRITE, 8, 1, false);
    check_transfers("a read of 8 B", IBV_WR_RDMA_READ, 8, 1, false);
    check_transfers("64 writes of 1 MiB", IBV_WR_RDMA_WRITE, MIB, DEPTH, false);
    check_transfers("64 reads of 1 MiB", IBV_WR_RDMA_READ, MIB, DEPTH, false);
    check_transfers("a write of 16 MiB, asleep", IBV_WR_RDMA_WRITE, 16 * MIB, 1, true);
    check_registering();
    return !all_met;
}
