/* What tests and benchmarks can set and count. README.md, one folder up, says what each means. */
#pragma once
#include <stdint.h>

enum transport { ROCE, INFINIBAND, IWARP };
enum immediates { NO_IMMEDIATES, ON_WRITES, ON_WRITES_AND_SENDS };

#define SETTINGS(X)                          \
    X(int, devices, 1)                       \
    X(double, gbps, 0)                       \
    X(double, first_gbps, 0)                 \
    X(double, latency_us, 1)                 \
    X(double, register_us, 16)               \
    X(double, register_us_per_mib, 63)       \
    X(double, deregister_us, 16)             \
    X(double, deregister_us_per_mib, 23)     \
    X(uint64_t, copy_limit, 0)               \
    X(uint64_t, max_pinned, 0)               \
    X(int, fault_in, 0)                      \
    X(int, log, 0)                           \
    X(double, control_delay_ms, 0)           \
    X(int, hang_port, 0)                     \
    X(double, hang_seconds, 10)              \
    X(double, neighbour_seconds, 0)          \
    X(int, transport, ROCE)                  \
    X(uint32_t, vendor_id, 0)                \
    X(int, mtu, 4096)                        \
    X(uint32_t, max_inline, 256)             \
    X(uint32_t, max_sge, 30)                 \
    X(uint32_t, max_sge_rd, 30)              \
    X(uint32_t, max_msg_sz, 1 << 30)         \
    X(int, max_srq, 1 << 16)                 \
    X(int, max_ah, 1 << 16)                  \
    X(int, atomics, 1)                       \
    X(int, immediates, ON_WRITES_AND_SENDS)  \
    X(int, dmabuf, 1)                        \
    X(int, grh_required, 0)                  \
    X(int, neighbour_gids, 0)                \
    X(int, routable_gid, 1)                  \
    X(int, fork_status, 2)                   \
    X(int, irdma_trap, 0)                    \
    X(int, siw_trap, 0)

#define COUNTERS(X)       \
    X(contexts)           \
    X(pds)                \
    X(mrs)                \
    X(comp_channels)      \
    X(cqs)                \
    X(qps)                \
    X(srqs)               \
    X(ahs)                \
    X(cm_channels)        \
    X(cm_ids)             \
    X(unacked_cq_events)  \
    X(unacked_cm_events)  \
    X(pinned_bytes)       \
    X(peak_pinned_bytes)  \
    X(registrations)      \
    X(fork_inits)         \
    X(blocked_calls)      \
    X(rnr_waits)

#define SETTING_FIELD(type, name, initial) type name;
#define COUNTER_FIELD(name) int64_t name;
extern struct settings { SETTINGS(SETTING_FIELD) } settings;
extern struct counters { COUNTERS(COUNTER_FIELD) } counters;
