/* Protection domains, memory regions and their keys. */
#include "model.h"

#include <sys/mman.h>
#include <sys/stat.h>

#undef ibv_reg_mr

#define WRITE_ACCESS (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)

/* A key is an index into this table, and 8 bits that change each time that the entry is reused. */
static struct key_entry {
    struct ibv_pd *pd; /* NULL while it is free */
    uint64_t addr, nbytes;
    uint32_t key, access, next_free;
} *keys;
static uint32_t key_count = 1, key_room, first_free; /* index 0 is never used */

bool key_allows(uint32_t key, struct ibv_pd *pd, uint64_t addr, uint64_t nbytes, unsigned access)
{
    if (key >> 8 == 0 || key >> 8 >= key_count)
        return false;
    const struct key_entry *entry = &keys[key >> 8];
    return entry->key == key && entry->pd == pd && (entry->access & access) == access &&
           nbytes <= entry->nbytes && addr - entry->addr <= entry->nbytes - nbytes;
}

static uint32_t new_key(struct ibv_pd *pd, void *addr, size_t nbytes, unsigned access)
{
    uint32_t index = first_free;
    if (index) {
        first_free = keys[index].next_free;
    } else {
        if (key_count >= key_room) {
            key_room = 2 * key_count;
            if (!(keys = reallocarray(keys, key_room, sizeof *keys)))
                die("out of memory");
        }
        keys[index = key_count++].key = 0;
    }
    uint32_t key = index << 8 | (uint8_t)(keys[index].key + 1);
    keys[index] = (struct key_entry){pd, (uintptr_t)addr, nbytes, key, access, 0};
    return key;
}

static void free_key(uint32_t key)
{
    keys[key >> 8].pd = NULL;
    keys[key >> 8].next_free = first_free;
    first_free = key >> 8;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
    LOCKED;
    if (CONTROL())
        return NULL;
    struct pd *pd = allocate(sizeof *pd);
    pd->ibv.context = context;
    count_context_user(context, 1);
    counters.pds++;
    return &pd->ibv;
}

int ibv_dealloc_pd(struct ibv_pd *pd)
{
    LOCKED;
    if (CONTROL())
        return errno;
    if (((struct pd *)pd)->users)
        return EBUSY;
    count_context_user(pd->context, -1);
    free(pd);
    counters.pds--;
    return 0;
}

static uintptr_t page_start(void *addr) { return (uintptr_t)addr & -(uintptr_t)getpagesize(); }

static size_t whole_pages(void *addr, size_t nbytes)
{
    return roundup((uintptr_t)addr + nbytes - page_start(addr), getpagesize());
}

/* Fault the pages in, as pinning does. False if they are not mapped with that access. */
static bool fault_in(void *addr, size_t nbytes, unsigned access)
{
    int advice = access & WRITE_ACCESS ? MADV_POPULATE_WRITE : MADV_POPULATE_READ;
    return !madvise((void *)page_start(addr), whole_pages(addr, nbytes), advice) ||
           madvise(NULL, 0, advice); /* a kernel before 5.14 cannot tell */
}

/* When a call that starts now ends. The kernel does this work on the caller's CPU. */
static nanoseconds end_of_work(double us, double us_per_mib, size_t nbytes)
{
    return is_timed() ? clock_now() + (nanoseconds)(1e3 * (us + us_per_mib * nbytes / (1 << 20))) : 0;
}

static struct ibv_mr *new_mr(struct ibv_pd *pd, void *addr, void *iova, size_t nbytes, int access)
{
    uint64_t pinned = counters.pinned_bytes + whole_pages(addr, nbytes);
    if ((settings.max_pinned && pinned > settings.max_pinned) || counters.mrs == (1 << 24) - 1)
        return no_object(ENOMEM);
    struct ibv_mr *mr = allocate(sizeof *mr);
    uint32_t key = new_key(pd, iova, nbytes, access);
    *mr = (struct ibv_mr){
        .context = pd->context, .pd = pd, .addr = addr, .length = nbytes, .lkey = key, .rkey = key};
    ((struct pd *)pd)->users++;
    counters.mrs++;
    counters.registrations++;
    counters.pinned_bytes = pinned;
    counters.peak_pinned_bytes = MAX(counters.peak_pinned_bytes, counters.pinned_bytes);
    return mr;
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *addr, size_t nbytes, int access)
{
    nanoseconds end;
    bool faults_in;
    {
        LOCKED;
        if (CONTROL("addr=%zu length=%zu access=%d", (size_t)addr, nbytes, access))
            return NULL;
        end = end_of_work(settings.register_us, settings.register_us_per_mib, nbytes);
        faults_in = is_timed() || settings.fault_in;
    }
    if (!nbytes || nbytes > UINTPTR_MAX - (uintptr_t)addr ||
        (access & WRITE_ACCESS && !(access & IBV_ACCESS_LOCAL_WRITE)))
        return no_object(EINVAL);
    if (faults_in && !fault_in(addr, nbytes, access))
        return no_object(EFAULT);
    spin_until(end);

    LOCKED;
    return new_mr(pd, addr, addr, nbytes, access);
}

/* verbs.h turns ibv_reg_mr into this. */
struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t nbytes, uint64_t iova,
                                unsigned access)
{
    return iova == (uintptr_t)addr ? ibv_reg_mr(pd, addr, nbytes, access) : no_object(EOPNOTSUPP);
}

/* A regular file stands for a dma-buf, and its bytes are taken to be at `iova`. The errno for a bad
 * fd is how programs probe for support. */
struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t nbytes, uint64_t iova,
                                 int fd, int access)
{
    struct stat file;
    LOCKED;
    if (CONTROL("fd=%d offset=%zu iova=%zu length=%zu access=%d", fd, (size_t)offset, (size_t)iova,
                nbytes, access))
        return NULL;
    if (!settings.dmabuf || fstat(fd, &file))
        return no_object(settings.dmabuf ? EBADF : EOPNOTSUPP);
    if (!S_ISREG(file.st_mode) || !nbytes || offset + nbytes > (uint64_t)file.st_size ||
        (offset ^ iova) % getpagesize())
        return no_object(EINVAL);
    return new_mr(pd, (void *)offset, (void *)iova, nbytes, access);
}

int ibv_dereg_mr(struct ibv_mr *mr)
{
    nanoseconds end;
    {
        LOCKED;
        if (CONTROL("addr=%zu length=%zu", (size_t)mr->addr, mr->length))
            return errno;
        end = end_of_work(settings.deregister_us, settings.deregister_us_per_mib, mr->length);
        free_key(mr->lkey);
        ((struct pd *)mr->pd)->users--;
        counters.mrs--;
        counters.pinned_bytes -= whole_pages(mr->addr, mr->length);
    }
    free(mr);
    spin_until(end);
    return 0;
}
