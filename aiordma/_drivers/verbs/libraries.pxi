# Loading the libraries. Each symbol is asked for by version: libibverbs also exports older twins
# with the same names and other structs.

cdef extern from "<dlfcn.h>":
    void* dlvsym(void* library, const char* name, const char* version)


cdef struct Libibverbs:
    bint loaded
    abi.ibv_device** (*get_device_list)(int*) noexcept nogil
    void (*free_device_list)(abi.ibv_device**) noexcept nogil
    abi.ibv_context* (*open_device)(abi.ibv_device*) noexcept nogil
    int (*close_device)(abi.ibv_context*) noexcept nogil
    int (*fork_init)() noexcept nogil
    int (*is_fork_initialized)() noexcept nogil
    int (*query_device)(abi.ibv_context*, abi.ibv_device_attr*) noexcept nogil
    int (*query_port)(abi.ibv_context*, uint8_t, abi.ibv_port_attr*) noexcept nogil
    ssize_t (*query_gid_table)(
        abi.ibv_context*, abi.ibv_gid_entry*, size_t, uint32_t, size_t
    ) noexcept nogil
    int (*get_async_event)(abi.ibv_context*, abi.ibv_async_event*) noexcept nogil
    void (*ack_async_event)(abi.ibv_async_event*) noexcept nogil
    abi.ibv_pd* (*alloc_pd)(abi.ibv_context*) noexcept nogil
    int (*dealloc_pd)(abi.ibv_pd*) noexcept nogil
    abi.ibv_mr* (*reg_mr)(abi.ibv_pd*, void*, size_t, int) noexcept nogil
    abi.ibv_mr* (*reg_dmabuf_mr)(abi.ibv_pd*, uint64_t, size_t, uint64_t, int, int) noexcept nogil
    int (*dereg_mr)(abi.ibv_mr*) noexcept nogil
    abi.ibv_comp_channel* (*create_comp_channel)(abi.ibv_context*) noexcept nogil
    int (*destroy_comp_channel)(abi.ibv_comp_channel*) noexcept nogil
    abi.ibv_cq* (*create_cq)(
        abi.ibv_context*, int, void*, abi.ibv_comp_channel*, int
    ) noexcept nogil
    int (*destroy_cq)(abi.ibv_cq*) noexcept nogil
    int (*get_cq_event)(abi.ibv_comp_channel*, abi.ibv_cq**, void**) noexcept nogil
    void (*ack_cq_events)(abi.ibv_cq*, unsigned) noexcept nogil
    abi.ibv_srq* (*create_srq)(abi.ibv_pd*, abi.ibv_srq_init_attr*) noexcept nogil
    int (*destroy_srq)(abi.ibv_srq*) noexcept nogil
    abi.ibv_qp* (*create_qp)(abi.ibv_pd*, abi.ibv_qp_init_attr*) noexcept nogil
    int (*modify_qp)(abi.ibv_qp*, abi.ibv_qp_attr*, int) noexcept nogil
    int (*query_qp)(abi.ibv_qp*, abi.ibv_qp_attr*, int, abi.ibv_qp_init_attr*) noexcept nogil
    int (*destroy_qp)(abi.ibv_qp*) noexcept nogil
    abi.ibv_ah* (*create_ah)(abi.ibv_pd*, abi.ibv_ah_attr*) noexcept nogil
    int (*destroy_ah)(abi.ibv_ah*) noexcept nogil
    int (*attach_mcast)(abi.ibv_qp*, const abi.ibv_gid*, uint16_t) noexcept nogil
    int (*detach_mcast)(abi.ibv_qp*, const abi.ibv_gid*, uint16_t) noexcept nogil


cdef struct Librdmacm:
    bint loaded
    abi.rdma_event_channel* (*create_event_channel)() noexcept nogil
    void (*destroy_event_channel)(abi.rdma_event_channel*) noexcept nogil
    int (*get_cm_event)(abi.rdma_event_channel*, abi.rdma_cm_event**) noexcept nogil
    int (*ack_cm_event)(abi.rdma_cm_event*) noexcept nogil
    int (*create_id)(abi.rdma_event_channel*, abi.rdma_cm_id**, void*, int) noexcept nogil
    int (*destroy_id)(abi.rdma_cm_id*) noexcept nogil
    int (*set_option)(abi.rdma_cm_id*, int, int, void*, size_t) noexcept nogil
    int (*bind_addr)(abi.rdma_cm_id*, void*) noexcept nogil
    int (*listen)(abi.rdma_cm_id*, int) noexcept nogil
    int (*resolve_addr)(abi.rdma_cm_id*, void*, void*, int) noexcept nogil
    int (*resolve_route)(abi.rdma_cm_id*, int) noexcept nogil
    int (*init_qp_attr)(abi.rdma_cm_id*, abi.ibv_qp_attr*, int*) noexcept nogil
    int (*connect)(abi.rdma_cm_id*, abi.rdma_conn_param*) noexcept nogil
    int (*establish)(abi.rdma_cm_id*) noexcept nogil
    int (*accept)(abi.rdma_cm_id*, abi.rdma_conn_param*) noexcept nogil
    int (*reject)(abi.rdma_cm_id*, const void*, uint8_t) noexcept nogil
    int (*disconnect)(abi.rdma_cm_id*) noexcept nogil
    int (*join_multicast)(abi.rdma_cm_id*, void*, void*) noexcept nogil
    int (*leave_multicast)(abi.rdma_cm_id*, void*) noexcept nogil


cdef Libibverbs ibv
cdef Librdmacm rdma


cdef void* open_library(str name, str debian, str fedora) except NULL:
    cdef void* library = dlopen(name.encode(), RTLD_NOW)
    if library == NULL:
        raise RdmaError(
            f"cannot load {name} ({os.fsdecode(dlerror())}). Install rdma-core: "
            f"`apt install {debian}` or `dnf install {fedora}`. "
            "To run without RDMA, set AIORDMA_DEVICE=soft."
        )
    return library


cdef bind(void* library, void* slot, str name, str version):
    cdef void* function = dlvsym(library, name.encode(), version.encode())
    if function == NULL:
        raise RdmaError(
            f"rdma-core is too old: it has no {name}. Install version 35 or later."
        )
    (<void**>slot)[0] = function


cdef load_libibverbs():
    if ibv.loaded:
        return
    cdef void* library = open_library(
        "libibverbs.so.1", "libibverbs1 ibverbs-providers", "libibverbs"
    )
    bind(library, &ibv.get_device_list, "ibv_get_device_list", "IBVERBS_1.1")
    bind(library, &ibv.free_device_list, "ibv_free_device_list", "IBVERBS_1.1")
    bind(library, &ibv.open_device, "ibv_open_device", "IBVERBS_1.1")
    bind(library, &ibv.close_device, "ibv_close_device", "IBVERBS_1.1")
    bind(library, &ibv.fork_init, "ibv_fork_init", "IBVERBS_1.1")
    bind(library, &ibv.is_fork_initialized, "ibv_is_fork_initialized", "IBVERBS_1.13")
    bind(library, &ibv.query_device, "ibv_query_device", "IBVERBS_1.1")
    bind(library, &ibv.query_port, "ibv_query_port", "IBVERBS_1.1")
    bind(library, &ibv.query_gid_table, "_ibv_query_gid_table", "IBVERBS_1.11")
    bind(library, &ibv.get_async_event, "ibv_get_async_event", "IBVERBS_1.1")
    bind(library, &ibv.ack_async_event, "ibv_ack_async_event", "IBVERBS_1.1")
    bind(library, &ibv.alloc_pd, "ibv_alloc_pd", "IBVERBS_1.1")
    bind(library, &ibv.dealloc_pd, "ibv_dealloc_pd", "IBVERBS_1.1")
    bind(library, &ibv.reg_mr, "ibv_reg_mr", "IBVERBS_1.1")
    bind(library, &ibv.reg_dmabuf_mr, "ibv_reg_dmabuf_mr", "IBVERBS_1.12")
    bind(library, &ibv.dereg_mr, "ibv_dereg_mr", "IBVERBS_1.1")
    bind(library, &ibv.create_comp_channel, "ibv_create_comp_channel", "IBVERBS_1.0")
    bind(library, &ibv.destroy_comp_channel, "ibv_destroy_comp_channel", "IBVERBS_1.0")
    bind(library, &ibv.create_cq, "ibv_create_cq", "IBVERBS_1.1")
    bind(library, &ibv.destroy_cq, "ibv_destroy_cq", "IBVERBS_1.1")
    bind(library, &ibv.get_cq_event, "ibv_get_cq_event", "IBVERBS_1.1")
    bind(library, &ibv.ack_cq_events, "ibv_ack_cq_events", "IBVERBS_1.1")
    bind(library, &ibv.create_srq, "ibv_create_srq", "IBVERBS_1.1")
    bind(library, &ibv.destroy_srq, "ibv_destroy_srq", "IBVERBS_1.1")
    bind(library, &ibv.create_qp, "ibv_create_qp", "IBVERBS_1.1")
    bind(library, &ibv.modify_qp, "ibv_modify_qp", "IBVERBS_1.1")
    bind(library, &ibv.query_qp, "ibv_query_qp", "IBVERBS_1.1")
    bind(library, &ibv.destroy_qp, "ibv_destroy_qp", "IBVERBS_1.1")
    bind(library, &ibv.create_ah, "ibv_create_ah", "IBVERBS_1.1")
    bind(library, &ibv.destroy_ah, "ibv_destroy_ah", "IBVERBS_1.1")
    bind(library, &ibv.attach_mcast, "ibv_attach_mcast", "IBVERBS_1.1")
    bind(library, &ibv.detach_mcast, "ibv_detach_mcast", "IBVERBS_1.1")
    # Fork protection hides registered pages from a child, and their heap neighbours too. Kernels
    # that copy pinned pages at fork need none, but rdma-core before 51 would turn it on there.
    # The call is too late if another library has registered memory, whose choice then stands.
    if ibv.is_fork_initialized() != abi.IBV_FORK_UNNEEDED:
        ibv.fork_init()
    ibv.loaded = True


cdef load_librdmacm():
    if rdma.loaded:
        return
    cdef void* library = open_library("librdmacm.so.1", "librdmacm1", "librdmacm")
    bind(library, &rdma.create_event_channel, "rdma_create_event_channel", "RDMACM_1.0")
    bind(library, &rdma.destroy_event_channel, "rdma_destroy_event_channel", "RDMACM_1.0")
    bind(library, &rdma.get_cm_event, "rdma_get_cm_event", "RDMACM_1.0")
    bind(library, &rdma.ack_cm_event, "rdma_ack_cm_event", "RDMACM_1.0")
    bind(library, &rdma.create_id, "rdma_create_id", "RDMACM_1.0")
    bind(library, &rdma.destroy_id, "rdma_destroy_id", "RDMACM_1.0")
    bind(library, &rdma.set_option, "rdma_set_option", "RDMACM_1.0")
    bind(library, &rdma.bind_addr, "rdma_bind_addr", "RDMACM_1.0")
    bind(library, &rdma.listen, "rdma_listen", "RDMACM_1.0")
    bind(library, &rdma.resolve_addr, "rdma_resolve_addr", "RDMACM_1.0")
    bind(library, &rdma.resolve_route, "rdma_resolve_route", "RDMACM_1.0")
    bind(library, &rdma.init_qp_attr, "rdma_init_qp_attr", "RDMACM_1.2")
    bind(library, &rdma.connect, "rdma_connect", "RDMACM_1.0")
    bind(library, &rdma.establish, "rdma_establish", "RDMACM_1.2")
    bind(library, &rdma.accept, "rdma_accept", "RDMACM_1.0")
    bind(library, &rdma.reject, "rdma_reject", "RDMACM_1.0")
    bind(library, &rdma.disconnect, "rdma_disconnect", "RDMACM_1.0")
    bind(library, &rdma.join_multicast, "rdma_join_multicast", "RDMACM_1.0")
    bind(library, &rdma.leave_multicast, "rdma_leave_multicast", "RDMACM_1.0")
    rdma.loaded = True


cdef failure(int code, str verb):
    code = abs(code)  # siw negates them
    return OSError(code, f"{verb}: {os.strerror(code)}")


cdef check(int result, str verb):
    """For verbs that return an errno, or -1 with errno set. Taking the GIL back keeps errno."""
    if result:
        raise failure(errno if result == -1 else result, verb)


cdef void* created(void* pointer, str verb) except NULL:
    if pointer == NULL:
        raise failure(errno, verb)
    return pointer


cdef inline bint is_gone(void** guard) noexcept:
    """A borrowed object's guard is its owner's pointer to it, which closing sets to NULL."""
    return guard != NULL and guard[0] == NULL
