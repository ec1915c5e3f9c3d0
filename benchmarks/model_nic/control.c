/* What all control verbs share: the lock, the log, and the delays and failures that tests ask for. */
#include "model.h"

#include <fcntl.h>
#include <poll.h>
#include <stdarg.h>
#include <stdio.h>

pthread_mutex_t model_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER, acked = PTHREAD_COND_INITIALIZER;

/* What a test has asked of one verb. */
struct fault {
    SLIST_ENTRY(fault) in_list;
    int code, calls_to_fail;
    bool held;
    char verb[];
};
static SLIST_HEAD(, fault) faults;

static FILE *log_stream;
static char *log_text;
static size_t log_size;

void die(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fputs("model NIC: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    abort();
}

void *allocate(size_t nbytes)
{
    return calloc(1, MAX(nbytes, 1)) ?: (die("out of memory"), NULL);
}

static void lock(void) { pthread_mutex_lock(&model_lock); }
static void unlock(void) { pthread_mutex_unlock(&model_lock); }

static void unlock_in_child(void)
{
    changed = acked = (pthread_cond_t)PTHREAD_COND_INITIALIZER; /* their waiters were not copied */
    unlock();
}

__attribute__((constructor)) static void survive_forks(void)
{
    pthread_atfork(lock, unlock, unlock_in_child);
}

/* Waiting */

void announce_change(void) { pthread_cond_broadcast(&changed); }
void announce_ack(void) { pthread_cond_broadcast(&acked); }

static void block(pthread_cond_t *condition, nanoseconds time)
{
    struct timespec limit = {time / 1000000000, time % 1000000000};
    counters.blocked_calls++;
    pthread_cond_clockwait(condition, &model_lock, CLOCK_MONOTONIC, &limit);
    counters.blocked_calls--;
}

void wait_for_ack(void) { block(&acked, NEVER); }

/* The setting is read again on each change, so a test can end the sleep by lowering it. */
static void sleep_for(const double *setting, double unit)
{
    nanoseconds start = clock_now(), end;
    while (clock_now() < (end = start + (nanoseconds)(*setting * unit)))
        block(&changed, end);
}

void hang_if_port_is(int port)
{
    if (port && port == settings.hang_port)
        sleep_for(&settings.hang_seconds, 1e9);
}

void wait_for_neighbour(void) { sleep_for(&settings.neighbour_seconds, 1e9); }

bool wait_until_readable(int fd)
{
    int flags = fcntl(fd, F_GETFL);
    if (flags < 0)
        return false;
    if (flags & O_NONBLOCK)
        return errno = EAGAIN, false;
    return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, -1) > 0;
}

/* Faults */

static struct fault *find_fault(const char *verb)
{
    struct fault *fault;
    SLIST_FOREACH(fault, &faults, in_list)
        if (!strcmp(fault->verb, verb))
            break;
    return fault;
}

static struct fault *fault_for(const char *verb)
{
    struct fault *fault = find_fault(verb);
    if (!fault) {
        fault = allocate(sizeof *fault + strlen(verb) + 1);
        strcpy(fault->verb, verb);
        SLIST_INSERT_HEAD(&faults, fault, in_list);
    }
    return fault;
}

void model_fail(const char *verb, int code, int calls)
{
    LOCKED;
    struct fault *fault = fault_for(verb);
    fault->code = code;
    fault->calls_to_fail = calls;
}

void model_hold(const char *verb, int held)
{
    LOCKED;
    fault_for(verb)->held = held;
    announce_change();
}

/* The log: a line for each call, as it starts. The verb comes first, then `name=value` words. */

int begin_verb(const char *verb, bool is_control, const char *format, ...)
{
    struct fault *fault = find_fault(verb);
    int code = 0;
    if (fault && fault->calls_to_fail > 0) {
        fault->calls_to_fail--;
        code = fault->code;
    }
    if (settings.log) {
        if (!log_stream && !(log_stream = open_memstream(&log_text, &log_size)))
            die("out of memory");
        va_list arguments;
        va_start(arguments, format);
        fprintf(log_stream, "%s main_thread=%d control=%d injected=%d", verb, gettid() == getpid(),
                is_control, code);
        vfprintf(log_stream, format, arguments);
        fputc('\n', log_stream);
        va_end(arguments);
    }
    while (fault && fault->held)
        block(&changed, NEVER);
    if (is_control && settings.control_delay_ms)
        sleep_for(&settings.control_delay_ms, 1e6);
    if (code)
        errno = code;
    return code;
}

/* Copies as much of the log as fits, and returns its whole size. */
size_t model_read_log(char *text, size_t room)
{
    LOCKED;
    if (!log_stream)
        return 0;
    fflush(log_stream);
    if (room)
        memcpy(text, log_text, MIN(room, log_size));
    return log_size;
}

void model_clear_log(void)
{
    LOCKED;
    if (log_stream)
        rewind(log_stream);
}
