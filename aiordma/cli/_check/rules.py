"""Checks of the completion rules under load.

With `busy_poll=0` every wait arms the CQ and sleeps, so one lost event stops the traffic for good.
"""

import asyncio
import random
from contextlib import suppress
from time import perf_counter

import aiordma
from aiordma import CQ, QP, RemoteRegion

from .data import blank, pattern, require, require_equal, verify
from .trial import Trial


async def wake_ups(trial: Trial) -> None:
    qp = await trial.connect(busy_poll=0)
    await _echoes(trial, qp, rounds=1000, burst=1)
    stats = qp.cq.stats()
    require(stats.events > 0, "the CQ raised no event, so this shows nothing")
    require(stats.events <= stats.arms, f"{stats.arms} arms raised {stats.events} events")


async def shared_cq(trial: Trial) -> None:
    """Bursts on several QPs, so that entries land while their CQ is being polled and armed."""
    device = trial.keep(await aiordma.open_device(trial.nic.name))
    cq = await device.create_cq(size=256)
    options = {"send_depth": 16, "recv_depth": 8, "recv_size": 256, "busy_poll": 0}
    qps = [await trial.connect(device=device, cq=cq, **options) for _ in range(8)]
    await trial.together([_echoes(trial, qp, rounds=30, burst=8) for qp in qps])
    _require_acked(cq)


async def shared_receives(trial: Trial) -> None:
    """Two QPs on one SRQ. One is closed under traffic, and the other then needs every receive."""
    depth = 16
    device = trial.keep(await aiordma.open_device(trial.nic.name))
    srq = await device.create_srq(depth=depth, recv_size=256)
    qps = [await trial.connect(device=device, srq=srq, rnr_retries=0) for _ in range(2)]
    await trial.together([_echoes(trial, qp, rounds=10, burst=depth // 2) for qp in qps])
    trial.doing = "closing a QP under traffic"
    await trial.meet()
    with suppress(aiordma.RdmaError):
        for _ in range(depth // 2 if trial.acts else 0):
            qps[0].post_send(b"unread")
    await qps[0].aclose()
    await trial.meet()
    trial.doing = f"{depth} messages at once, after a QP has left the SRQ"
    messages = [pattern(200, number) for number in range(depth)]
    for send in [qps[1].post_send(message) for message in messages if trial.acts]:
        await send
    for message in () if trial.acts else messages:
        verify(f"one of {trial.doing}", await qps[1].recv(), message)


async def _echoes(trial: Trial, qp: QP, *, rounds: int, burst: int) -> None:
    for number in range(rounds):
        trial.doing = f"round {number} of {rounds}, after {qp.cq.stats().arms} arms"
        messages = [b"%d.%d " % (number, index) * 8 for index in range(1 + number % burst)]
        sends = [qp.post_send(message) for message in messages if trial.acts]
        for message in messages:
            verify(f"a message of {trial.doing}", await qp.recv(), message)
            # Vary when the next completion lands, against the other end's poll and arm.
            until = perf_counter() + random.uniform(0, 20e-6)
            while perf_counter() < until:
                pass
            if not trial.acts:
                await qp.send(message)
        for send in sends:
            await send


async def slot_reuse(trial: Trial) -> None:
    """Both ends at once, each with many tasks on a send queue of four slots."""
    tasks, rounds, size = 16, 10, 3000
    qp = await trial.connect(send_depth=4, busy_poll=0)
    await trial.open_both_ways(qp)
    await trial.expose(qp, blank(tasks * size))
    remote = await trial.remote()

    async def write_and_read_back(task: int, place: RemoteRegion) -> None:
        for number in range(rounds):
            data, back = pattern(size, (trial.acts, task, number)), bytearray(size)
            await qp.write(data, place)
            await qp.read(back, place)
            verify(f"what task {task} read back in round {number}", back, data)

    trial.doing = f"{tasks} tasks writing and reading"
    await trial.together(
        [write_and_read_back(task, remote[task * size :][:size]) for task in range(tasks)]
    )


async def teardown(trial: Trial) -> None:
    """A CQ is destroyed with completions and events on their way."""
    for turns in range(8):
        qp = await trial.connect(busy_poll=0)
        trial.doing = f"closing after {turns} turns"
        if trial.acts:
            with suppress(ConnectionError):  # the target may have closed first
                for _ in range(16):
                    qp.post_send(blank(4096))
        else:
            trial.start(qp.recv())
        for _ in range(turns):
            await asyncio.sleep(0)
        qp.abort()
        _require_acked(qp.cq)


def _require_acked(cq: CQ) -> None:
    require_equal("the count of events acknowledged", cq.events_acked, cq.events_fetched)
