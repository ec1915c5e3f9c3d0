/* rdma_cm's event channels. */
#include "cm.h"

struct cm_channel {
    struct rdma_event_channel rdma; /* its fd is readable while `events` is not empty */
    TAILQ_HEAD(, cm_event) events;
};

static struct cm_channel *channel_of(struct cm_id *id) { return (struct cm_channel *)id->rdma.channel; }

struct cm_event *raise_cm_event(struct cm_id *owner, enum rdma_cm_event_type type, int status)
{
    struct cm_channel *channel = channel_of(owner);
    struct cm_event *event = allocate(sizeof *event);
    event->rdma = (struct rdma_cm_event){.id = &owner->rdma, .event = type, .status = status};
    event->owner = owner;
    if (TAILQ_EMPTY(&channel->events))
        eventfd_write(channel->rdma.fd, 1);
    TAILQ_INSERT_TAIL(&channel->events, event, on_channel);
    TAILQ_INSERT_TAIL(&owner->unread_events, event, of_owner);
    return event;
}

static void dequeue(struct cm_event *event)
{
    struct cm_channel *channel = channel_of(event->owner);
    TAILQ_REMOVE(&channel->events, event, on_channel);
    TAILQ_REMOVE(&event->owner->unread_events, event, of_owner);
    if (TAILQ_EMPTY(&channel->events))
        eventfd_read(channel->rdma.fd, &(eventfd_t){0});
}

void drop_cm_event(struct cm_event *event)
{
    dequeue(event);
    free(event);
}

int rdma_get_cm_event(struct rdma_event_channel *channel, struct rdma_cm_event **found)
{
    do {
        LOCKED;
        struct cm_event *event = TAILQ_FIRST(&((struct cm_channel *)channel)->events);
        if (event) {
            dequeue(event);
            event->owner->unacked_events++;
            counters.unacked_cm_events++;
            *found = &event->rdma;
            return 0;
        }
    } while (wait_until_readable(channel->fd));
    return -1;
}

int rdma_ack_cm_event(struct rdma_cm_event *event)
{
    LOCKED;
    ((struct cm_event *)event)->owner->unacked_events--;
    counters.unacked_cm_events--;
    free(event);
    announce_ack();
    return 0;
}

struct rdma_event_channel *rdma_create_event_channel(void)
{
    LOCKED;
    if (CONTROL())
        return NULL;
    int fd = eventfd(0, EFD_CLOEXEC);
    if (fd < 0)
        return NULL;
    struct cm_channel *channel = allocate(sizeof *channel);
    channel->rdma.fd = fd;
    TAILQ_INIT(&channel->events);
    counters.cm_channels++;
    return &channel->rdma;
}

void rdma_destroy_event_channel(struct rdma_event_channel *channel)
{
    LOCKED;
    CONTROL();
    if (has_ids(channel))
        die("rdma_destroy_event_channel: destroy the channel's ids first");
    close(channel->fd);
    free(channel);
    counters.cm_channels--;
}
