/* A context's asynchronous events. Its fd is a semaphore that counts the unread ones. */
#include "model.h"

struct async_event {
    TAILQ_ENTRY(async_event) in_list;
    struct ibv_context *context;
    enum ibv_event_type type;
    void *element;
};

static TAILQ_HEAD(event_list, async_event) unread = TAILQ_HEAD_INITIALIZER(unread),
                                           unacked = TAILQ_HEAD_INITIALIZER(unacked);

void raise_async_event(struct ibv_context *context, enum ibv_event_type type, void *element)
{
    if (context->async_fd < 0)
        return;
    struct async_event *event = allocate(sizeof *event);
    *event = (struct async_event){.context = context, .type = type, .element = element};
    TAILQ_INSERT_TAIL(&unread, event, in_list);
    eventfd_write(context->async_fd, 1);
}

static struct async_event *find(struct event_list *list, void *element_or_context)
{
    struct async_event *event;
    TAILQ_FOREACH(event, list, in_list)
        if (event->element == element_or_context || event->context == element_or_context)
            break;
    return event;
}

static struct async_event *take_unread(void *element_or_context)
{
    struct async_event *event = find(&unread, element_or_context);
    if (event) {
        TAILQ_REMOVE(&unread, event, in_list);
        eventfd_read(event->context->async_fd, &(eventfd_t){0});
    }
    return event;
}

void forget_async_events(void *element_or_context)
{
    for (struct async_event *event; (event = take_unread(element_or_context));)
        free(event);
    while (find(&unacked, element_or_context))
        wait_for_ack();
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *found)
{
    do {
        LOCKED;
        struct async_event *event = take_unread(context);
        if (event) {
            TAILQ_INSERT_TAIL(&unacked, event, in_list);
            *found = (struct ibv_async_event){.element.qp = event->element, .event_type = event->type};
            return 0;
        }
    } while (wait_until_readable(context->async_fd));
    return -1;
}

void ibv_ack_async_event(struct ibv_async_event *acked)
{
    LOCKED;
    struct async_event *event = find(&unacked, acked->element.qp);
    if (!event)
        die("ibv_ack_async_event: that event was not fetched, or is acknowledged already");
    TAILQ_REMOVE(&unacked, event, in_list);
    free(event);
    announce_ack();
}
