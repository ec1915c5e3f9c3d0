/* Completion queues and their channels. Arming is one-shot, and a full CQ overruns. */
#include "model.h"

#include <sys/epoll.h>

/* Its fd is an epoll set of `events_fd` and the alarm, so it can be readable with no event. */
struct channel {
    struct ibv_comp_channel ibv;
    int events_fd; /* readable while `cqs` is not empty */
    TAILQ_HEAD(, cq) cqs;
};

static unsigned load(atomic_uint *index) { return atomic_load_explicit(index, memory_order_relaxed); }

static void store(atomic_uint *index, unsigned value)
{
    atomic_store_explicit(index, value, memory_order_relaxed);
}

static void raise_event(struct cq *cq)
{
    struct channel *channel = (struct channel *)cq->ibv.channel;
    cq->armed = false;
    if (!channel || cq->unread_events++)
        return;
    if (TAILQ_EMPTY(&channel->cqs))
        eventfd_write(channel->events_fd, 1);
    TAILQ_INSERT_TAIL(&channel->cqs, cq, on_channel);
}

static void take_events(struct cq *cq, unsigned count)
{
    struct channel *channel = (struct channel *)cq->ibv.channel;
    if (!count || (cq->unread_events -= count))
        return;
    TAILQ_REMOVE(&channel->cqs, cq, on_channel);
    if (TAILQ_EMPTY(&channel->cqs))
        eventfd_read(channel->events_fd, &(eventfd_t){0});
}

/* The caller fills in the entry. */
struct cq_entry *add_completion(struct ibv_cq *ibv, struct qp *qp)
{
    static struct cq_entry lost;
    struct cq *cq = (struct cq *)ibv;
    unsigned tail = load(&cq->tail);
    if (cq->armed)
        raise_event(cq);
    if (tail - load(&cq->head) == (unsigned)ibv->cqe) {
        if (!cq->overrun)
            raise_async_event(ibv->context, IBV_EVENT_CQ_ERR, cq);
        cq->overrun = true;
        return &lost;
    }
    store(&cq->tail, tail + 1);
    struct cq_entry *entry = &cq->entries[tail & cq->mask];
    *entry = (struct cq_entry){.wc.qp_num = qp->ibv.qp_num, .qp = qp};
    return entry;
}

/* As on mlx5, a QP that is destroyed takes its unpolled completions with it. */
void remove_completions(struct ibv_cq *ibv, struct qp *qp)
{
    struct cq *cq = (struct cq *)ibv;
    unsigned kept = load(&cq->head);
    if (cq->overrun)
        return;
    for (unsigned index = kept; index != load(&cq->tail); index++)
        if (cq->entries[index & cq->mask].qp != qp)
            cq->entries[kept++ & cq->mask] = cq->entries[index & cq->mask];
    store(&cq->tail, kept);
}

int poll_cq(struct ibv_cq *ibv, int room, struct ibv_wc *found)
{
    struct cq *cq = (struct cq *)ibv;
    if (load(&cq->head) == load(&cq->tail) && !load(&agenda_size))
        return 0;
    LOCKED;
    if (cq->overrun)
        return -EOVERFLOW;
    unsigned head = load(&cq->head);
    int count = MIN((unsigned)room, load(&cq->tail) - head);
    for (int i = 0; i < count; i++) {
        struct cq_entry *entry = &cq->entries[head++ & cq->mask];
        found[i] = entry->wc;
        if (entry->sends_done)
            entry->qp->sends_polled = entry->sends_done;
    }
    store(&cq->head, head);
    return count;
}

/* Only an entry written after this raises an event. */
int req_notify_cq(struct ibv_cq *cq, int solicited_only)
{
    LOCKED;
    ((struct cq *)cq)->armed = true;
    set_alarm();
    return 0;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **found, void **cq_context)
{
    do {
        LOCKED;
        reset_alarm();
        struct cq *cq = TAILQ_FIRST(&((struct channel *)channel)->cqs);
        if (cq) {
            take_events(cq, 1);
            cq->unacked_events++;
            counters.unacked_cq_events++;
            *found = &cq->ibv;
            *cq_context = cq->ibv.cq_context;
            return 0;
        }
    } while (wait_until_readable(channel->fd));
    return -1;
}

void ibv_ack_cq_events(struct ibv_cq *ibv, unsigned count)
{
    struct cq *cq = (struct cq *)ibv;
    LOCKED;
    if (count > cq->unacked_events)
        die("ibv_ack_cq_events: more events acknowledged than fetched; ibv_destroy_cq would hang");
    cq->unacked_events -= count;
    counters.unacked_cq_events -= count;
    ibv->comp_events_completed += count;
    announce_ack();
}

static bool watch(int epoll_fd, int fd)
{
    return fd >= 0 && !epoll_ctl(epoll_fd, EPOLL_CTL_ADD, fd, &(struct epoll_event){.events = EPOLLIN});
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
    LOCKED;
    if (CONTROL())
        return NULL;
    int fd = epoll_create1(EPOLL_CLOEXEC);
    if (fd < 0)
        return NULL;
    int events_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (!watch(fd, events_fd) || !watch(fd, alarm_fd())) {
        int code = errno;
        close(events_fd);
        close(fd);
        return no_object(code);
    }
    struct channel *channel = allocate(sizeof *channel);
    channel->ibv = (struct ibv_comp_channel){.context = context, .fd = fd};
    channel->events_fd = events_fd;
    TAILQ_INIT(&channel->cqs);
    count_context_user(context, 1);
    counters.comp_channels++;
    return &channel->ibv;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel)
{
    LOCKED;
    if (CONTROL())
        return errno;
    if (channel->refcnt)
        return EBUSY;
    close(channel->fd);
    close(((struct channel *)channel)->events_fd);
    count_context_user(channel->context, -1);
    free(channel);
    counters.comp_channels--;
    return 0;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int size, void *cq_context,
                             struct ibv_comp_channel *channel, int vector)
{
    LOCKED;
    if (CONTROL("size=%d", size))
        return NULL;
    if (size < 1 || size > MAX_CQ_SIZE || vector < 0 || vector >= context->num_comp_vectors)
        return no_object(EINVAL);
    unsigned room = 1;
    while (room < (unsigned)size)
        room *= 2;
    struct cq *cq = malloc(sizeof *cq + room * sizeof *cq->entries);
    if (!cq)
        return NULL;
    *cq = (struct cq){
        .ibv = {.context = context, .channel = channel, .cq_context = cq_context, .cqe = size},
        .mask = room - 1,
    };
    if (channel)
        channel->refcnt++;
    count_context_user(context, 1);
    counters.cqs++;
    return &cq->ibv;
}

int ibv_destroy_cq(struct ibv_cq *ibv)
{
    struct cq *cq = (struct cq *)ibv;
    LOCKED;
    if (CONTROL())
        return errno;
    if (cq->users)
        return EBUSY;
    take_events(cq, cq->unread_events);
    forget_async_events(cq);
    while (cq->unacked_events)
        wait_for_ack();
    if (ibv->channel)
        ibv->channel->refcnt--;
    count_context_user(ibv->context, -1);
    free(cq);
    counters.cqs--;
    return 0;
}
