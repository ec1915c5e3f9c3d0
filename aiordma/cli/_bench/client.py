"""The end of a bench that drives and times it."""

import os
import zlib
from collections import deque
from collections.abc import Awaitable, Callable
from time import perf_counter

import msgspec

import aiordma
from aiordma import QP, Access, Pages, Pending, RdmaError, Region, RemoteRegion

from .._output import printable
from .wire import (
    END,
    GREETING,
    MESSAGES_PER_CREDIT,
    End,
    Plan,
    Ready,
    Refusal,
    hear,
    patience,
    tell,
)

IN_FLIGHT = 64
CREDITS = 3  # to begin with; these messages and an END fit the server's receives
WARM_UP = 0.1  # of a test's time
MAX_SAMPLES = 1_000_000
BATCH_BYTES = 8 << 20


class Report(msgspec.Struct):
    """The keys of `--json`."""

    client: End
    server: End
    size: int
    bulk_size: int
    round_trip_median_us: float
    round_trip_p99_us: float
    messages_per_second: float
    write_bytes_per_second: float
    read_bytes_per_second: float


async def measure(
    host: str,
    port: int,
    *,
    device: str | None,
    loop: str,
    plan: Plan,
    progress: Callable[[str], object],
) -> Report:
    async with aiordma.connect(host, port, device=device, private_data=GREETING) as qp:
        if not qp.private_data.startswith(GREETING):
            raise RdmaError(f"{host} port {port} is not an `aiordma bench --listen`. Check --port.")
        async with patience(plan.time_limit):
            return await drive(qp, plan, loop, progress)


async def drive(qp: QP, plan: Plan, loop: str, progress: Callable[[str], object]) -> Report:
    """Do the client's part."""
    small = await qp.device.alloc(plan.size)
    small.view[:] = os.urandom(plan.size)
    # On iWARP, each read into a region that the peer may not write to would pin it anew.
    needs_write = qp.device.capabilities.reads_need_remote_write
    bulk = await qp.device.alloc(
        plan.bulk_size, access=Access.REMOTE_WRITE if needs_write else Access(0)
    )
    ready = await _agree(qp, plan)
    theirs = RemoteRegion.from_bytes(ready.region)

    progress(f"[1/4] round trip on {qp.device.name}")
    trips = await _round_trips(qp, bytes(small.view), plan.seconds)
    progress("[2/4] message rate")
    rate = await _message_rate(qp, small, plan.seconds, paced=ready.paced)
    progress("[3/4] write bandwidth")
    bulk.view[:] = os.urandom(len(bulk))
    checksum = zlib.crc32(bulk.view)
    written = await _bandwidth(qp, qp.write_many, bulk, theirs, plan.seconds)
    progress("[4/4] read bandwidth")
    bulk.view[:] = bytes(len(bulk))
    read = await _bandwidth(qp, qp.read_many, bulk, theirs, plan.seconds)
    _verify(zlib.crc32(bulk.view) == checksum, "what was read back is not what was written")
    await qp.send(END)
    return Report(
        client=End.of(qp, loop),
        server=ready.server,
        size=plan.size,
        bulk_size=plan.bulk_size,
        round_trip_median_us=round(trips[len(trips) // 2] * 1e6, 3),
        round_trip_p99_us=round(trips[len(trips) * 99 // 100] * 1e6, 3),
        messages_per_second=round(rate, 1),
        write_bytes_per_second=round(written, 1),
        read_bytes_per_second=round(read, 1),
    )


async def _agree(qp: QP, plan: Plan) -> Ready:
    if not qp.device.capabilities.rnr_retries:
        plan = msgspec.structs.replace(plan, wants_pacing=True)
    await tell(qp, plan)
    answer: Ready | Refusal = await hear(qp, Ready | Refusal)
    if isinstance(answer, Refusal):
        raise RdmaError(f"on the server, {printable(answer.reason)}")
    return answer


def _verify(holds: bool, otherwise: str) -> None:
    if not holds:
        raise RdmaError(f"{otherwise}. The device or aiordma is at fault: please report it.")


async def _round_trips(qp: QP, message: bytes, seconds: float) -> list[float]:
    """Their durations, in order of length."""
    trips: deque[float] = deque(maxlen=MAX_SAMPLES)
    for duration in (seconds * WARM_UP, seconds):
        trips.clear()
        now = perf_counter()
        end = now + duration
        while not trips or now < end:
            start = now
            await qp.send(message)
            echo = await qp.recv()
            now = perf_counter()
            trips.append(now - start)
            _verify(echo == message, "an echo differs from its message")
    await qp.send(END)
    return sorted(trips)


async def _message_rate(qp: QP, message: Region, seconds: float, *, paced: bool) -> float:
    """The clock stops when the server's task has taken them all."""
    in_flight: deque[Pending] = deque()
    sent = credits_heard = 0
    start = perf_counter()
    while not sent or perf_counter() - start < seconds:
        if len(in_flight) == IN_FLIGHT:
            await in_flight.popleft()
        if paced and sent == (CREDITS + credits_heard) * MESSAGES_PER_CREDIT:
            await qp.recv()
            credits_heard += 1
        in_flight.append(qp.post_send(message))
        sent += 1
    await qp.send(END)
    for _ in range(sent // MESSAGES_PER_CREDIT - credits_heard if paced else 0):
        await qp.recv()
    received = await hear(qp, int)
    elapsed = perf_counter() - start
    _verify(received == sent, f"{received} of {sent} messages arrived")
    return sent / elapsed


async def _bandwidth(
    qp: QP,
    transfer: Callable[[Pages], Awaitable[None]],
    ours: Region,
    theirs: RemoteRegion,
    seconds: float,
) -> float:
    """Many transfers of one buffer keep the link full, with little memory pinned."""
    offsets = [0] * min(max(BATCH_BYTES // len(ours), 1), 1024)
    batch = Pages(ours, theirs, local_offsets=offsets, remote_offsets=offsets, nbytes=len(ours))
    moved = 0
    start = perf_counter()
    while not moved or perf_counter() - start < seconds:
        await transfer(batch)
        moved += len(batch) * len(ours)
    # On iWARP a write completes before it has arrived, but a read waits for those before it.
    await qp.read(ours[:1], theirs[:1])
    return moved / (perf_counter() - start)
