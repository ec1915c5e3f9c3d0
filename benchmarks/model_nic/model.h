/* The model NIC: a stand-in for libibverbs and librdmacm, whose peers are all in this process.
 *
 * One lock guards everything. Exported functions take it; the functions declared here expect it to
 * be held, unless they say otherwise. There is no thread: each call first does what has come due,
 * and a timer inside every completion channel makes a sleeping program call. */
#pragma once
#define _GNU_SOURCE
#include <errno.h>
#include <infiniband/verbs.h>
#include <netinet/in.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/param.h>
#include <sys/queue.h>
#include <unistd.h>

#include "settings.h"

#pragma GCC visibility push(hidden)

enum {
    MAX_DEVICES = 64,
    MAX_QUEUE_DEPTH = 1 << 15,
    MAX_CQ_SIZE = 1 << 22,
    MAX_READS = 16,
    GID_TABLE_SIZE = 32,
    PKEY_TABLE_SIZE = 16,
};

typedef int64_t nanoseconds; /* on CLOCK_MONOTONIC */
#define NEVER INT64_MAX

/* One direction of a link: when it is next free, for single packets and for longer messages. */
struct lane {
    nanoseconds packets_free, bulk_free;
};

struct device {
    struct ibv_device ibv;
    int index;
    struct lane out, in;
};

struct pd {
    struct ibv_pd ibv;
    unsigned users;
};

struct cq_entry {
    struct ibv_wc wc;
    struct qp *qp;
    uint64_t sends_done; /* polling this frees the send slots up to here; 0 for a receive */
};

struct cq {
    struct ibv_cq ibv;
    TAILQ_ENTRY(cq) on_channel; /* while it has unread events */
    bool armed, overrun;
    unsigned users, unread_events, unacked_events, mask;
    atomic_uint head, tail; /* an empty CQ is polled without the lock */
    struct cq_entry entries[];
};

struct receive {
    uint64_t wr_id;
    int num_sge;
    struct ibv_sge sg_list[];
};

/* A QP's own receives, or an SRQ's. */
struct receive_queue {
    struct ibv_pd *pd;
    uint32_t depth, max_sge, oldest, count;
    char *slots;
    TAILQ_HEAD(, qp) senders; /* that wait for a receive */
};

struct srq {
    struct ibv_srq ibv;
    struct receive_queue receives;
    unsigned users, limit;
};

/* How a request ended. */
struct outcome {
    enum ibv_wc_status status;
    bool fails_responder;
};

/* A copy of a work request that could not complete as it was posted. */
struct request {
    STAILQ_ENTRY(request) in_queue;
    struct ibv_send_wr wr;
    uint64_t nbytes;
    nanoseconds arrives, completes;
    struct outcome outcome;
    struct ibv_sge sg_list[]; /* and then any inline data */
};

struct qp {
    struct ibv_qp ibv;
    struct device *device;
    struct ibv_qp_attr attr;
    bool signals_all;
    LIST_ENTRY(qp) in_table;
    struct device *path_end; /* where the address vector leads, if anywhere */
    struct qp *responder;    /* once found; forgotten when either QP fails or is reset */
    struct cm_id *stream;    /* on iWARP, the connection that lives and dies with this QP */

    struct receive_queue own_receives, *receives;

    uint64_t sends_posted, sends_done, sends_polled;
    struct ibv_sge *slot_history; /* for siw_trap */
    STAILQ_HEAD(, request) requests;
    struct request *unsent; /* the first that the responder has not taken */
    bool halted;            /* a request failed, so no later one is sent */
    nanoseconds last_arrival;

    /* While `unsent` waits for a receive, or for a responder. */
    struct {
        enum ibv_wc_status status; /* that it gets if the retries run out; 0 if not stalled */
        nanoseconds first_retry, gives_up;
        struct receive_queue *queue;
        TAILQ_ENTRY(qp) in_queue;
    } stall;

    nanoseconds due;
    unsigned agenda_index; /* from 1; 0 if nothing is due */
};

/* control.c */

extern pthread_mutex_t model_lock;
static inline void unlock_at_exit(pthread_mutex_t **lock) { pthread_mutex_unlock(*lock); }
/* Hold the lock until the end of the block, having done what has come due. */
#define LOCKED                                                                              \
    __attribute__((cleanup(unlock_at_exit))) pthread_mutex_t *held_lock = &model_lock;      \
    pthread_mutex_lock(held_lock);                                                          \
    if (agenda_size)                                                                        \
        catch_up()

/* The start of a verb: log it, and give the errno that it must fail with (also in errno), or 0.
 * A control verb may first sleep, without the lock. */
#define CONTROL(...) begin_verb(__func__, true, " " __VA_ARGS__)
#define QUERY(...) begin_verb(__func__, false, " " __VA_ARGS__)
int begin_verb(const char *verb, bool is_control, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
void hang_if_port_is(int port);
void wait_for_neighbour(void); /* that will not answer */
void announce_change(void); /* of a setting */
void wait_for_ack(void);
void announce_ack(void);
bool wait_until_readable(int fd); /* without the lock; false, with errno, if it must not block */
_Noreturn void die(const char *format, ...) __attribute__((format(printf, 1, 2)));
void *allocate(size_t nbytes); /* zeroed; dies if there is no memory */

static inline void *no_object(int code) { return errno = code, NULL; }
static inline int minus_one(int code) { return errno = code, -1; }

/* device.c */

struct device *device_of(struct ibv_context *context);
struct device *device_at(struct in_addr address);
struct device *device_on_path(const struct ibv_ah_attr *path);
struct in_addr address_of(const struct device *device);
void path_to(struct device *to, struct ibv_ah_attr *path);
bool has_gid(int index);
union ibv_gid gid_at(const struct device *device, int index);
int lid_of(const struct device *device);
enum ibv_mtu port_mtu(void);
struct ibv_context *cm_context(struct device *device);
void count_context_user(struct ibv_context *context, int change);

/* async_events.c */

void raise_async_event(struct ibv_context *context, enum ibv_event_type type, void *element);
void forget_async_events(void *element_or_context); /* waits for the acks of those fetched */

/* memory.c */

bool key_allows(uint32_t key, struct ibv_pd *pd, uint64_t addr, uint64_t nbytes, unsigned access);

/* cq.c */

struct cq_entry *add_completion(struct ibv_cq *cq, struct qp *qp);
void remove_completions(struct ibv_cq *cq, struct qp *qp);
int poll_cq(struct ibv_cq *cq, int room, struct ibv_wc *entries); /* takes the lock */
int req_notify_cq(struct ibv_cq *cq, int solicited_only);         /* takes the lock */

/* qp.c */

struct qp *find_qp(uint32_t number);
void fail_qp(struct qp *qp);
void join_stream(struct qp *qp, struct qp *peer, struct cm_id *stream);

/* receives.c */

void init_receives(struct receive_queue *queue, struct ibv_pd *pd, uint32_t depth, uint32_t max_sge);
void free_receives(struct receive_queue *queue);
struct receive *oldest_receive(struct receive_queue *queue);
struct ibv_wc *complete_receive(struct qp *qp, enum ibv_wc_status status);
void flush_receives(struct qp *qp);
int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad); /* takes the lock */
int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad); /* too */

/* requester.c */

int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad); /* takes the lock */
void run_requests(struct qp *qp, nanoseconds now);
void retry_requests(struct qp *qp);
void end_requests(struct qp *qp, bool flush);

/* responder.c */

struct qp *responder_of(struct qp *qp);
/* Copy into the oldest receive, which must exist. If that fails, it is completed with the error. */
enum ibv_wc_status fill_receive(struct qp *to, const struct ibv_sge *parts, int count, uint64_t nbytes);
/* The two statuses of exceeded retries mean that nothing happened, and that it may be tried again. */
struct outcome carry_out(struct qp *qp, const struct ibv_send_wr *wr, uint64_t nbytes);

/* datagrams.c */

bool is_in_a_group(const struct qp *qp);
enum ibv_wc_status send_datagram(struct qp *qp, const struct ibv_send_wr *wr, uint64_t nbytes);

/* timing.c */

extern atomic_uint agenda_size;
static inline bool is_timed(void) { return settings.gbps > 0; }
nanoseconds clock_now(void);
void spin_until(nanoseconds time); /* without the lock */
void time_request(struct qp *qp, struct request *request, nanoseconds start);
void set_due(struct qp *qp, nanoseconds time);
void catch_up(void);
int alarm_fd(void);
void set_alarm(void);
void reset_alarm(void);

/* cm_connections.c */

void end_stream(struct cm_id *id);

#pragma GCC visibility pop
