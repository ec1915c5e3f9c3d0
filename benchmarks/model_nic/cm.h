/* What the three parts of rdma_cm share: events, addresses and connections. */
#pragma once
#include "model.h"

#include <rdma/rdma_cma.h>

#pragma GCC visibility push(hidden)

enum cm_state {
    IDLE,
    BOUND,
    LISTENING,
    ADDRESSED,
    ROUTED,
    REQUEST_SENT,
    REQUEST_RECEIVED,
    REPLY_SENT,
    REPLY_RECEIVED,
    CONNECTED,
    DISCONNECT_SENT,
    DISCONNECT_RECEIVED,
    ENDED,
};

struct cm_event {
    struct rdma_cm_event rdma;
    struct cm_id *owner; /* whose destruction waits for the ack: for a request, the listener */
    TAILQ_ENTRY(cm_event) on_channel, of_owner;
    uint8_t private_data[UINT8_MAX];
};

struct cm_id {
    struct rdma_cm_id rdma;
    unsigned number; /* for the log */
    enum cm_state state;
    LIST_ENTRY(cm_id) among_all, on_port;
    bool owns_port, one_family, is_client, is_in_connect;
    struct device *device, *far_device;
    struct cm_id *peer;
    struct rdma_conn_param ours, theirs; /* without their private data */
    uint8_t traffic_class;
    TAILQ_HEAD(, cm_event) unread_events;
    unsigned unacked_events;
};

/* cm_events.c */

struct cm_event *raise_cm_event(struct cm_id *owner, enum rdma_cm_event_type type, int status);
void drop_cm_event(struct cm_event *event);

/* cm_ids.c */

struct cm_id *new_id(struct rdma_event_channel *channel, void *context);
bool has_ids(struct rdma_event_channel *channel);
int set_device(struct cm_id *id, struct device *device);
struct cm_id *listener_for(struct cm_id *client);
void hang_if_asked(struct cm_id *id);

/* cm_connections.c */

void abandon_connection(struct cm_id *id);

#pragma GCC visibility pop
