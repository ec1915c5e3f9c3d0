/* Devices, their one port and its addresses, and contexts. */
#include "model.h"

#include <stdio.h>

#undef ibv_query_port

#define FIRST_ADDRESS 0x7f2f0001u   /* 127.47.0.1 */
#define FIRST_NEIGHBOUR 0xf02f0001u /* 240.47.0.1, which is reserved, so no interface has it */

struct context {
    struct ibv_context ibv;
    unsigned users;
};

static struct device devices[MAX_DEVICES];

__attribute__((constructor)) static void name_devices(void)
{
    for (int index = 0; index < MAX_DEVICES; index++) {
        struct device *device = &devices[index];
        device->index = index;
        snprintf(device->ibv.name, sizeof device->ibv.name, "model%d", index);
        snprintf(device->ibv.dev_name, sizeof device->ibv.dev_name, "model_uverbs%d", index);
    }
}

struct device *device_of(struct ibv_context *context) { return (struct device *)context->device; }

static struct ibv_device *with_personality(struct device *device)
{
    bool iwarp = settings.transport == IWARP;
    device->ibv.node_type = iwarp ? IBV_NODE_RNIC : IBV_NODE_CA;
    device->ibv.transport_type = iwarp ? IBV_TRANSPORT_IWARP : IBV_TRANSPORT_IB;
    return &device->ibv;
}

/* Addresses. The GID table is: a link-local GID, the neighbours' GIDs, the port's IPv4 address. */

int lid_of(const struct device *device)
{
    return settings.transport == INFINIBAND ? device->index + 1 : 0;
}

struct in_addr address_of(const struct device *device)
{
    return (struct in_addr){htonl(FIRST_ADDRESS + device->index)};
}

struct device *device_at(struct in_addr address)
{
    uint32_t index = ntohl(address.s_addr) - FIRST_ADDRESS;
    return index < (uint32_t)settings.devices ? &devices[index] : NULL;
}

static int gid_count(void) { return 1 + settings.neighbour_gids + !!settings.routable_gid; }
static int own_gid_index(void) { return settings.routable_gid ? gid_count() - 1 : 0; }
bool has_gid(int index) { return index < gid_count(); }

union ibv_gid gid_at(const struct device *device, int index)
{
    if (index == 0)
        return (union ibv_gid){.raw = {0xfe, 0x80, [8] = 2, [15] = device->index + 1}};
    union ibv_gid gid = {.raw = {[10] = 0xff, 0xff}};
    uint32_t address =
        index == own_gid_index() ? address_of(device).s_addr : htonl(FIRST_NEIGHBOUR + index - 1u);
    memcpy(&gid.raw[12], &address, sizeof address);
    return gid;
}

static bool gid_is(const struct device *device, int index, const union ibv_gid *gid)
{
    return !memcmp(gid_at(device, index).raw, gid, sizeof *gid);
}

struct device *device_on_path(const struct ibv_ah_attr *path)
{
    const union ibv_gid *gid = &path->grh.dgid;
    for (struct device *device = devices; device < devices + settings.devices; device++) {
        bool by_gid = gid_is(device, 0, gid) || gid_is(device, own_gid_index(), gid);
        bool by_lid = settings.transport != INFINIBAND || path->dlid == lid_of(device);
        if (by_lid && (by_gid || !path->is_global))
            return device;
    }
    return NULL;
}

void path_to(struct device *to, struct ibv_ah_attr *path)
{
    *path = (struct ibv_ah_attr){
        .grh = {.dgid = gid_at(to, own_gid_index()), .sgid_index = own_gid_index(), .hop_limit = 64},
        .dlid = lid_of(to),
        .is_global = settings.transport != INFINIBAND || settings.grh_required,
        .port_num = 1,
    };
}

enum ibv_mtu port_mtu(void)
{
    enum ibv_mtu mtu = IBV_MTU_4096;
    while (mtu > IBV_MTU_256 && 128 << mtu > settings.mtu)
        mtu--;
    return mtu;
}

/* Contexts */

static struct ibv_context *new_context(struct device *device)
{
    int cmd_fd = eventfd(0, EFD_CLOEXEC); /* unused, but programs expect an fd there */
    if (cmd_fd < 0)
        return NULL;
    int async_fd = eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE);
    if (async_fd < 0)
        return close(cmd_fd), NULL;
    struct context *context = allocate(sizeof *context);
    context->ibv = (struct ibv_context){
        .device = with_personality(device),
        .ops = {.poll_cq = poll_cq, .req_notify_cq = req_notify_cq, .post_send = post_send,
                .post_recv = post_recv, .post_srq_recv = post_srq_recv},
        .cmd_fd = cmd_fd,
        .async_fd = async_fd,
        .num_comp_vectors = 1,
    };
    context->users = 1;
    return &context->ibv;
}

/* librdmacm keeps one for each device, for the life of the process. */
struct ibv_context *cm_context(struct device *device)
{
    static struct ibv_context *contexts[MAX_DEVICES];
    if (!contexts[device->index])
        contexts[device->index] = new_context(device);
    return contexts[device->index];
}

/* What is left on a closed context stays counted, so that a test sees the leak. */
void count_context_user(struct ibv_context *context, int change)
{
    if (!(((struct context *)context)->users += change))
        free(context);
}

struct ibv_device **ibv_get_device_list(int *count)
{
    LOCKED;
    if (QUERY())
        return NULL;
    struct ibv_device **list = allocate((settings.devices + 1) * sizeof *list);
    for (int index = 0; index < settings.devices; index++)
        list[index] = with_personality(&devices[index]);
    if (count)
        *count = settings.devices;
    return list;
}

void ibv_free_device_list(struct ibv_device **list) { free(list); }
const char *ibv_get_device_name(struct ibv_device *device) { return device->name; }

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    LOCKED;
    if (CONTROL("device=%s", device->name))
        return NULL;
    struct ibv_context *context = new_context((struct device *)device);
    counters.contexts += !!context;
    return context;
}

int ibv_close_device(struct ibv_context *context)
{
    LOCKED;
    if (CONTROL("device=%s", context->device->name))
        return -1;
    forget_async_events(context);
    close(context->cmd_fd);
    close(context->async_fd);
    context->async_fd = -1;
    count_context_user(context, -1);
    counters.contexts--;
    return 0;
}

/* Queries */

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr)
{
    LOCKED;
    *attr = (struct ibv_device_attr){
        .fw_ver = "model",
        .vendor_id = settings.vendor_id,
        .max_mr_size = UINT64_MAX,
        .max_qp = 1 << 18, .max_cq = 1 << 24, .max_mr = 1 << 24, .max_pd = 1 << 24,
        .max_qp_wr = MAX_QUEUE_DEPTH,
        .max_sge = settings.max_sge,
        .max_sge_rd = settings.max_sge_rd,
        .max_cqe = MAX_CQ_SIZE,
        .max_qp_rd_atom = MAX_READS,
        .max_qp_init_rd_atom = MAX_READS,
        .atomic_cap = settings.atomics ? IBV_ATOMIC_HCA : IBV_ATOMIC_NONE,
        .max_ah = settings.max_ah,
        .max_srq = settings.max_srq,
        .max_srq_wr = settings.max_srq ? MAX_QUEUE_DEPTH : 0,
        .max_srq_sge = settings.max_srq ? settings.max_sge : 0,
        .max_pkeys = PKEY_TABLE_SIZE,
        .phys_port_cnt = 1,
    };
    return QUERY();
}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *compat)
{
    LOCKED;
    if (port != 1)
        return EINVAL;
    struct ibv_port_attr attr = {
        .state = IBV_PORT_ACTIVE,
        .max_mtu = IBV_MTU_4096,
        .active_mtu = port_mtu(),
        .gid_tbl_len = GID_TABLE_SIZE,
        .max_msg_sz = settings.max_msg_sz,
        .pkey_tbl_len = PKEY_TABLE_SIZE,
        .lid = lid_of(device_of(context)),
        .link_layer =
            settings.transport == INFINIBAND ? IBV_LINK_LAYER_INFINIBAND : IBV_LINK_LAYER_ETHERNET,
        .flags = settings.grh_required ? IBV_QPF_GRH_REQUIRED : 0,
    };
    memcpy(compat, &attr, offsetof(struct ibv_port_attr, port_cap_flags2)); /* the old struct */
    return QUERY();
}

ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *entries, size_t room,
                             uint32_t flags, size_t entry_size)
{
    LOCKED;
    if (QUERY())
        return -errno;
    if (room < (size_t)gid_count() || entry_size != sizeof *entries)
        return -EINVAL;
    for (int index = 0; index < gid_count(); index++)
        entries[index] = (struct ibv_gid_entry){
            .gid = gid_at(device_of(context), index),
            .gid_index = index,
            .port_num = 1,
            .gid_type = index || settings.transport == ROCE ? IBV_GID_TYPE_ROCE_V2 : IBV_GID_TYPE_IB,
            .ndev_ifindex = index || settings.transport == ROCE, /* lo's, in every namespace */
        };
    return gid_count();
}

/* Fork protection is counted, and hides no page. */

int ibv_fork_init(void)
{
    LOCKED;
    if (QUERY())
        return errno;
    counters.fork_inits++;
    if (settings.fork_status == IBV_FORK_DISABLED)
        settings.fork_status = IBV_FORK_ENABLED;
    return 0;
}

enum ibv_fork_status ibv_is_fork_initialized(void)
{
    LOCKED;
    return settings.fork_status;
}
