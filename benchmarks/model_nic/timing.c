/* Time: when a link delivers, the agenda of QPs with something due, and the alarm for sleepers. */
#include "model.h"

#include <sys/timerfd.h>
#include <time.h>

nanoseconds clock_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * (nanoseconds)1000000000 + now.tv_nsec;
}

void spin_until(nanoseconds time)
{
    while (time && clock_now() < time)
        ;
}

/* Links. Longer messages take turns whole. A single packet passes them, as a NIC interleaves its
 * QPs' packets, and the time that it takes is charged to the messages that follow. */

static void occupy(struct lane *lane, bool is_packet, nanoseconds start, nanoseconds duration)
{
    if (is_packet)
        lane->packets_free = start + duration;
    lane->bulk_free = MAX(lane->bulk_free, start) + duration;
}

static double gbps_of(const struct device *device)
{
    return !device->index && settings.first_gbps ? settings.first_gbps : settings.gbps;
}

/* Returns when the last byte has left. */
static nanoseconds transmit(struct device *from, struct device *to, uint64_t nbytes, nanoseconds start)
{
    bool is_packet = nbytes <= (uint64_t)settings.mtu;
    nanoseconds duration = nbytes * 8 / MIN(gbps_of(from), gbps_of(to)) + 0.999;
    start = MAX(start, is_packet ? MAX(from->out.packets_free, to->in.packets_free)
                                 : MAX(from->out.bulk_free, to->in.bulk_free));
    occupy(&from->out, is_packet, start, duration);
    occupy(&to->in, is_packet, start, duration);
    return start + duration;
}

void time_request(struct qp *qp, struct request *request, nanoseconds start)
{
    nanoseconds latency = settings.latency_us * 1e3;
    struct device *near = qp->device, *far = qp->path_end ?: near;
    start = MAX(start, qp->last_arrival - latency);
    if (request->wr.opcode == IBV_WR_RDMA_READ) {
        request->arrives = start + latency;
        request->completes = transmit(far, near, request->nbytes, request->arrives) + latency;
    } else {
        request->arrives = transmit(near, far, request->nbytes, start) + latency;
        request->completes = request->arrives + latency;
    }
    qp->last_arrival = request->arrives;
}

/* The agenda: a binary heap of QPs, from index 1, with the earliest `due` first. */

static struct qp **agenda;
static unsigned agenda_room;
atomic_uint agenda_size;

static void place(struct qp *qp, unsigned index)
{
    agenda[index] = qp;
    qp->agenda_index = index;
}

static void sift(struct qp *qp, unsigned index)
{
    unsigned size = agenda_size;
    for (; index > 1 && agenda[index / 2]->due > qp->due; index /= 2)
        place(agenda[index / 2], index);
    for (unsigned child; (child = 2 * index) <= size; index = child) {
        child += child < size && agenda[child + 1]->due < agenda[child]->due;
        if (agenda[child]->due >= qp->due)
            break;
        place(agenda[child], index);
    }
    place(qp, index);
}

static bool has_armed_cq(const struct qp *qp)
{
    return qp && (((struct cq *)qp->ibv.send_cq)->armed || ((struct cq *)qp->ibv.recv_cq)->armed);
}

void set_due(struct qp *qp, nanoseconds time)
{
    unsigned index = qp->agenda_index;
    qp->due = time;
    if (time == NEVER) {
        struct qp *last = index ? agenda[agenda_size--] : qp;
        qp->agenda_index = 0;
        if (last != qp)
            sift(last, index);
        return;
    }
    if (!index && (index = ++agenda_size) >= agenda_room &&
        !(agenda = reallocarray(agenda, agenda_room = 2 * index, sizeof *agenda)))
        die("out of memory");
    sift(qp, index);
    /* Setting the alarm is a system call, which a program that polls should not pay for. */
    if (qp->ibv.qp_type == IBV_QPT_UD || has_armed_cq(qp) || has_armed_cq(find_qp(qp->attr.dest_qp_num)))
        set_alarm();
}

void catch_up(void)
{
    nanoseconds now = clock_now();
    while (agenda_size && agenda[1]->due <= now)
        run_requests(agenda[1], now);
}

/* The alarm rings no later than anything that is due for an armed CQ. It makes every completion
 * channel readable, and the ibv_get_cq_event that follows catches up. */

static int timer = -1;
static nanoseconds alarm_time = NEVER;

int alarm_fd(void)
{
    if (timer < 0)
        timer = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK);
    return timer;
}

static void ring_at(nanoseconds time)
{
    struct itimerspec when = {0};
    if ((alarm_time = time) != NEVER)
        when.it_value = (struct timespec){time / 1000000000, time % 1000000000};
    timerfd_settime(alarm_fd(), TFD_TIMER_ABSTIME, &when, NULL);
}

void set_alarm(void)
{
    if (agenda_size && agenda[1]->due < alarm_time)
        ring_at(agenda[1]->due);
}

/* If it has rung, silence it until the next thing is due. */
void reset_alarm(void)
{
    if (alarm_time != NEVER && alarm_time <= clock_now())
        ring_at(agenda_size ? agenda[1]->due : NEVER);
}
