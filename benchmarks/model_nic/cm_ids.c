/* rdma_cm ids: their lifetime, their addresses and ports, and listening. No socket is opened. */
#include "cm.h"

#include <arpa/inet.h>

enum { FIRST_FREE_PORT = 32768, PORTS = 1 << 16 };

static LIST_HEAD(, cm_id) all_ids, ids_on_port[PORTS];

/* Addresses. Devices have only IPv4 ones; `::` is a wildcard for those too. */

static int port_of(const struct sockaddr *address)
{
    return ntohs(((const struct sockaddr_in *)address)->sin_port); /* where sin6_port is, too */
}

static const void *host_of(const struct sockaddr *address)
{
    if (address->sa_family == AF_INET6)
        return &((const struct sockaddr_in6 *)address)->sin6_addr;
    return &((const struct sockaddr_in *)address)->sin_addr;
}

/* For the log. */
static const char *host_text(const struct sockaddr *address, char text[INET6_ADDRSTRLEN])
{
    bool is_ip = address && inet_ntop(address->sa_family, host_of(address), text, INET6_ADDRSTRLEN);
    return is_ip ? text : "none";
}
#define HOST_TEXT(address) host_text(address, (char[INET6_ADDRSTRLEN]){0})

static void copy_address(struct sockaddr_storage *to, const struct sockaddr *from)
{
    bool is_ipv6 = from->sa_family == AF_INET6;
    memcpy(to, from, is_ipv6 ? sizeof(struct sockaddr_in6) : sizeof(struct sockaddr_in));
}

static struct device *device_with(const struct sockaddr *address)
{
    return address->sa_family == AF_INET ? device_at(*(const struct in_addr *)host_of(address)) : NULL;
}

/* As in the kernel, binding to loopback is binding to every device. */
static bool is_wildcard(const struct sockaddr *address)
{
    if (address->sa_family == AF_INET6)
        return IN6_IS_ADDR_UNSPECIFIED(host_of(address)) || IN6_IS_ADDR_LOOPBACK(host_of(address));
    uint32_t host = ntohl(*(const uint32_t *)host_of(address));
    return host == INADDR_ANY || host == INADDR_LOOPBACK;
}

int set_device(struct cm_id *id, struct device *device)
{
    if (!(id->rdma.verbs = cm_context(device)))
        return errno;
    id->device = device;
    id->rdma.port_num = 1;
    id->rdma.route.addr.src_sin.sin_family = AF_INET;
    id->rdma.route.addr.src_sin.sin_addr = address_of(device);
    return 0;
}

/* Ports */

static bool takes(const struct cm_id *id, sa_family_t family)
{
    sa_family_t own = id->rdma.route.addr.src_addr.sa_family ?: AF_INET;
    return own == family || (own == AF_INET6 && !id->one_family);
}

/* The id that `newcomer` would clash with, or as a client would reach. */
static struct cm_id *owner_of_port(int port, struct device *device, const struct cm_id *newcomer)
{
    struct cm_id *id;
    LIST_FOREACH(id, &ids_on_port[port], on_port)
        if ((!device || !id->device || id->device == device) &&
            ((takes(id, AF_INET) && takes(newcomer, AF_INET)) ||
             (takes(id, AF_INET6) && takes(newcomer, AF_INET6))))
            break;
    return id;
}

static int take_port(struct cm_id *id, int port, struct device *device)
{
    static int last = PORTS - 1;
    if (port && owner_of_port(port, device, id))
        return EADDRINUSE;
    for (int tries = PORTS - FIRST_FREE_PORT; !port; tries--) {
        if (!tries)
            return EADDRNOTAVAIL;
        last = last == PORTS - 1 ? FIRST_FREE_PORT : last + 1;
        port = owner_of_port(last, device, id) ? 0 : last;
    }
    if (device && set_device(id, device))
        return errno;
    id->rdma.route.addr.src_sin.sin_port = htons(port);
    id->owns_port = true;
    LIST_INSERT_HEAD(&ids_on_port[port], id, on_port);
    return 0;
}

static int bind_id(struct cm_id *id, const struct sockaddr *address)
{
    if (id->state != IDLE)
        return EINVAL;
    if (address->sa_family != AF_INET && address->sa_family != AF_INET6)
        return EAFNOSUPPORT;
    struct device *device = device_with(address);
    if (!device && !is_wildcard(address))
        return EADDRNOTAVAIL;
    copy_address(&id->rdma.route.addr.src_storage, address);
    int code = take_port(id, port_of(address), device);
    if (!code)
        id->state = BOUND;
    return code;
}

struct cm_id *listener_for(struct cm_id *client)
{
    int port = port_of(&client->rdma.route.addr.dst_addr);
    struct cm_id *id = owner_of_port(port, client->far_device, client);
    return id && id->state == LISTENING ? id : NULL;
}

void hang_if_asked(struct cm_id *id)
{
    if (id->is_client)
        hang_if_port_is(port_of(&id->rdma.route.addr.dst_addr));
}

int rdma_bind_addr(struct rdma_cm_id *rdma, struct sockaddr *address)
{
    struct cm_id *id = (struct cm_id *)rdma;
    LOCKED;
    int code = CONTROL("id=%u host=%s port=%d", id->number, HOST_TEXT(address), port_of(address))
                   ?: bind_id(id, address);
    return code ? minus_one(code) : 0;
}

/* Requests queue without limit: the kernel drops those beyond the backlog, but clients resend. */
int rdma_listen(struct rdma_cm_id *rdma, int backlog)
{
    struct cm_id *id = (struct cm_id *)rdma;
    LOCKED;
    if (CONTROL("id=%u backlog=%d", id->number, backlog))
        return -1;
    if (id->state != BOUND)
        return minus_one(EINVAL);
    id->state = LISTENING;
    return 0;
}

/* Without a source, the route to a device's address leaves from that device. */
int rdma_resolve_addr(struct rdma_cm_id *rdma, struct sockaddr *source, struct sockaddr *peer, int ms)
{
    struct cm_id *id = (struct cm_id *)rdma;
    LOCKED;
    if (CONTROL("id=%u source=%s host=%s port=%d", id->number, HOST_TEXT(source), HOST_TEXT(peer),
                port_of(peer)))
        return -1;
    int code = source ? bind_id(id, source) : id->state > BOUND ? EINVAL : 0;
    if (code)
        return minus_one(code);
    copy_address(&rdma->route.addr.dst_storage, peer);
    if (!(id->far_device = device_with(peer)))
        return raise_cm_event(id, RDMA_CM_EVENT_ADDR_ERROR, -EHOSTUNREACH), 0;
    code = id->owns_port ? set_device(id, id->device ?: id->far_device)
                         : take_port(id, 0, id->far_device);
    if (code)
        return minus_one(code);
    id->state = ADDRESSED;
    raise_cm_event(id, RDMA_CM_EVENT_ADDR_RESOLVED, 0);
    return 0;
}

int rdma_resolve_route(struct rdma_cm_id *rdma, int ms)
{
    struct cm_id *id = (struct cm_id *)rdma;
    LOCKED;
    if (CONTROL("id=%u", id->number))
        return -1;
    if (id->state != ADDRESSED)
        return minus_one(EINVAL);
    id->state = ROUTED;
    raise_cm_event(id, RDMA_CM_EVENT_ROUTE_RESOLVED, 0);
    return 0;
}

int rdma_set_option(struct rdma_cm_id *rdma, int level, int name, void *value, size_t size)
{
    struct cm_id *id = (struct cm_id *)rdma;
    LOCKED;
    if (QUERY("id=%u level=%d name=%d", id->number, level, name))
        return -1;
    if (level != RDMA_OPTION_ID || name < 0 || name > RDMA_OPTION_ID_ACK_TIMEOUT)
        return minus_one(ENOSYS);
    bool is_byte = name == RDMA_OPTION_ID_TOS || name == RDMA_OPTION_ID_ACK_TIMEOUT;
    if (size != (is_byte ? sizeof(uint8_t) : sizeof(int)))
        return minus_one(EINVAL);
    if (name == RDMA_OPTION_ID_TOS)
        id->traffic_class = *(uint8_t *)value;
    if (name == RDMA_OPTION_ID_AFONLY)
        id->one_family = *(int *)value;
    return 0;
}

/* As when a bond fails over. A wildcard listener has no device, and is not told. */
void model_change_address(void)
{
    LOCKED;
    struct cm_id *id;
    LIST_FOREACH(id, &all_ids, among_all)
        if (id->device)
            raise_cm_event(id, RDMA_CM_EVENT_ADDR_CHANGE, 0);
}

/* Lifetime */

struct cm_id *new_id(struct rdma_event_channel *channel, void *context)
{
    static unsigned last_number;
    struct cm_id *id = allocate(sizeof *id);
    id->rdma = (struct rdma_cm_id){
        .channel = channel, .context = context, .ps = RDMA_PS_TCP, .qp_type = IBV_QPT_RC};
    id->number = ++last_number;
    TAILQ_INIT(&id->unread_events);
    LIST_INSERT_HEAD(&all_ids, id, among_all);
    counters.cm_ids++;
    return id;
}

bool has_ids(struct rdma_event_channel *channel)
{
    struct cm_id *id;
    LIST_FOREACH(id, &all_ids, among_all)
        if (id->rdma.channel == channel)
            break;
    return id;
}

static void destroy(struct cm_id *id)
{
    abandon_connection(id);
    if (id->owns_port)
        LIST_REMOVE(id, on_port);
    id->device = NULL; /* so that it gets no more events */
    for (struct cm_event *event; (event = TAILQ_FIRST(&id->unread_events));) {
        struct cm_id *subject = (struct cm_id *)event->rdma.id;
        drop_cm_event(event);
        if (subject != id) /* a request that the program has not seen */
            destroy(subject);
    }
    while (id->unacked_events)
        wait_for_ack();
    LIST_REMOVE(id, among_all);
    free(id);
    counters.cm_ids--;
}

int rdma_create_id(struct rdma_event_channel *channel, struct rdma_cm_id **made, void *context,
                   enum rdma_port_space space)
{
    LOCKED;
    if (CONTROL())
        return -1;
    if (!channel || (space != RDMA_PS_TCP && space != RDMA_PS_UDP)) /* the latter only to join */
        return minus_one(EOPNOTSUPP);
    *made = &new_id(channel, context)->rdma;
    (*made)->ps = space;
    return 0;
}

int rdma_destroy_id(struct rdma_cm_id *rdma)
{
    struct cm_id *id = (struct cm_id *)rdma;
    LOCKED;
    if (id->is_in_connect)
        die("rdma_destroy_id: another thread is in rdma_connect, and would use the freed id");
    if (CONTROL("id=%u qp=%u", id->number, id->ours.qp_num))
        return -1;
    hang_if_asked(id);
    destroy(id);
    return 0;
}
