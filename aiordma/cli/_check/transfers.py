"""Checks of what every device has: sends, writes and reads, at each size and from each memory."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from aiordma import QP, Access, Pages, RdmaError, RemoteRegion

from .data import BOUNDARY_SIZES, Slots, blank, length, pattern, raises, require_equal, verify
from .trial import Trial

# A region is used in place. The others are copied if small and pinned if large.
_SOURCES = ("a region", "bytes", "a bytearray")
_SINKS = ("a region", "a bytearray")
_PART_COUNTS = (*range(2, 9), 13, 14, 30, 31, 32, 33)  # at and past the limits that NICs have


async def send(trial: Trial) -> None:
    depth = 8
    qp = await trial.connect(recv_size=max(BOUNDARY_SIZES), recv_depth=depth)
    slots = Slots(BOUNDARY_SIZES)
    for memory in _SOURCES:
        data = pattern(slots.nbytes, memory)
        with ExitStack() as held:
            source = (await _hold(qp, held, data, memory))[0] if trial.acts else None
            async for span in trial.paced(slots.spans, depth):
                trial.doing = f"a send of {length(span)} bytes from {memory}"
                if source is not None:
                    await qp.send(source[span])
                else:
                    verify(trial.doing, await qp.recv(), data[span])


async def post_recv(trial: Trial) -> None:
    await _post_receives(trial, BOUNDARY_SIZES)


async def write(trial: Trial) -> None:
    await _writes(trial, BOUNDARY_SIZES)


async def read(trial: Trial) -> None:
    await _reads(trial, BOUNDARY_SIZES)


async def large(trial: Trial) -> None:
    for operations in (_post_receives, _writes, _reads):
        await operations(trial, [trial.session.large])


async def _hold(
    qp: QP, held: ExitStack, content: bytes, memory: str, access: Access | None = None
) -> tuple[Any, memoryview]:
    """`content` in that kind of memory: what to slice for an operation, and its bytes."""
    if memory == "a region":
        region = await qp.device.alloc(len(content), access=access or Access(0))
        held.callback(region.abort)
        region.view[:] = content
        return region, region.view
    if memory == "bytes":
        return content, memoryview(content)
    view = memoryview(bytearray(content))
    return view, view


async def _post_receives(trial: Trial, sizes: Sequence[int]) -> None:
    depth = 32
    qp = await trial.connect(recv_size=None, recv_depth=depth)
    slots = Slots(sizes)
    for memory in _SINKS:
        data = pattern(slots.nbytes, memory)
        with ExitStack() as held:
            local, view = await _hold(qp, held, data if trial.acts else blank(len(data)), memory)
            for first in range(0, len(slots.spans), depth):
                spans = slots.spans[first : first + depth]
                trial.doing = f"posting receives of {length(spans[0])} bytes and up into {memory}"
                receives = [] if trial.acts else [qp.post_recv(local[span]) for span in spans]
                await trial.meet()
                for index, span in enumerate(spans):
                    trial.doing = f"a receive of {length(span)} bytes into {memory}"
                    if trial.acts:
                        await qp.post_send(local[span])
                    else:
                        nbytes = (await receives[index]).nbytes
                        require_equal(f"the length of {trial.doing}", nbytes, length(span))
            await trial.meet()
            if not trial.acts:
                slots.verify(f"{memory}'s receive", view, data)


async def _writes(trial: Trial, sizes: Sequence[int]) -> None:
    qp = await trial.connect()
    slots = Slots(sizes)
    for memory in _SOURCES:
        data = pattern(slots.nbytes, memory)
        with ExitStack() as held:
            if trial.acts:
                source, _ = await _hold(qp, held, data, memory)
                remote = await trial.remote()
                for span in slots.spans:
                    trial.doing = f"a write of {length(span)} bytes from {memory}"
                    await qp.write(source[span], remote[span])
                await qp.send(b"written")
            else:
                target = await trial.expose(qp, blank(slots.nbytes))
                held.callback(target.abort)
                trial.doing = f"waiting for the writes from {memory}"
                await qp.recv()  # a send does not overtake the writes before it
                slots.verify(f"{memory}'s write", target.view, data)


async def _reads(trial: Trial, sizes: Sequence[int]) -> None:
    qp = await trial.connect()
    slots = Slots(sizes)
    data = pattern(slots.nbytes, "read")
    if not trial.acts:
        source = await trial.expose(qp, data, Access.REMOTE_READ)
        trial.doing = "being read"
        await trial.meet()
        await source.aclose()
        return
    remote = await trial.remote()
    for memory in _SINKS:
        with ExitStack() as held:
            sink, view = await _hold(qp, held, blank(slots.nbytes), memory)
            for span in slots.spans:
                trial.doing = f"a read of {length(span)} bytes into {memory}"
                await qp.read(sink[span], remote[span])
            slots.verify(f"{memory}'s read", view, data)
    await trial.meet()


async def scatter_gather(trial: Trial) -> None:
    """Lists of parts: gathered by a send and a write, and scattered by a read and a receive."""
    qp = await trial.connect(recv_size=None)
    for count in _PART_COUNTS:
        slots = Slots((1, 70, 0, 1025, 300)[index % 5] for index in range(count))
        data = pattern(slots.nbytes, "parts")
        joined = b"".join(data[span] for span in slots.spans)
        trial.doing = f"operations with {count} parts"
        local = await trial.region(qp, data if trial.acts else blank(slots.nbytes))
        parts = [local[span] for span in slots.spans]
        if trial.acts:
            remote = await trial.remote()
            await qp.write(parts, remote)
            await qp.send(parts)
            local.view[:] = blank(slots.nbytes)
            await qp.read(parts, remote)
            slots.verify(f"a {count}-part read's part", local.view, data)
            await trial.meet()
            await local.aclose()
            continue
        whole = bytearray(len(joined))
        try:
            receive, is_scattered = qp.post_recv(parts), True
        except ValueError:  # more parts than the QP's receives have
            receive, is_scattered = qp.post_recv(whole), False
        target = await trial.expose(qp, blank(len(joined)))
        require_equal(f"the length of a {count}-part send", (await receive).nbytes, len(joined))
        verify(f"a {count}-part write", target.view, joined)
        if is_scattered:
            slots.verify(f"a {count}-part receive's part", local.view, data)
        else:
            verify(f"a {count}-part send", whole, joined)
        await trial.meet()
        await local.aclose()
        await target.aclose()


async def batches(trial: Trial) -> None:
    """Many more pages than the send queue has slots, each to a place of its own."""
    count, size = 500, 520
    qp = await trial.connect(send_depth=32)
    data = pattern(count * size, "pages")
    offsets = range(0, len(data), size)
    if not trial.acts:
        target = await trial.expose(qp, blank(len(data)))
        trial.doing = "waiting for write_many"
        await qp.recv()
        backwards = b"".join(data[at : at + size] for at in reversed(offsets))
        verify("what write_many wrote", target.view, backwards)
        return
    local, remote = await trial.region(qp, data), await trial.remote()
    trial.doing = f"write_many of {count} pages"
    await qp.write_many(
        Pages(local, remote, local_offsets=offsets, remote_offsets=offsets[::-1], nbytes=size)
    )
    await qp.send(b"written")
    local.view[:] = blank(len(data))
    trial.doing = f"read_many of {count} pairs"
    await qp.read_many(
        (local[here : here + size], remote[there : there + size])
        for here, there in zip(offsets, reversed(offsets), strict=True)
    )
    verify("what read_many read", local.view, data)


async def read_then_send(trial: Trial) -> None:
    """A read is done only once its data is there, even if a later send completes before it."""
    qp = await trial.connect()
    data = pattern(min(trial.session.large, 4 << 20), "order")
    if not trial.acts:
        await trial.expose(qp, data, Access.REMOTE_READ)
        return
    local, remote = await trial.region(qp, blank(len(data))), await trial.remote()
    trial.doing = "a read with a send behind it"

    async def read_and_verify() -> None:
        await qp.read(local, remote)
        verify(f"the end of {trial.doing}", local.view[-64:], data[-64:])
        verify(trial.doing, local.view, data)

    await trial.together([read_and_verify(), qp.send(b"behind")])


async def protection(trial: Trial) -> None:
    """The target's NIC must refuse these. Each ends its connection."""
    size = 4096
    for what, access, shift in (
        ("a write to a region without REMOTE_WRITE", Access.REMOTE_READ, 0),
        ("a read of a region without REMOTE_READ", Access.REMOTE_WRITE, 0),
        ("a write past the end of a region", Access.REMOTE_WRITE, size),
    ):
        qp = await trial.connect()
        trial.doing = what
        if trial.acts:
            theirs = await trial.remote()
            remote = RemoteRegion(addr=theirs.addr + shift, length=64, rkey=theirs.rkey)
            local = bytearray(64)
            with raises(RdmaError, what):
                await (qp.read if what.startswith("a read") else qp.write)(local, remote)
                if trial.nic.is_iwarp:  # where a write completes before the target has judged it
                    await qp.recv()
            verify(f"the local buffer after {what}", local, bytes(64))
            await trial.meet()
        else:
            memory = memoryview(bytearray(blank(2 * size)))
            region = trial.keep(await qp.device.register(memory[:size], access=access))
            trial.tell(region.remote.to_bytes())
            await trial.meet()
            verify(f"the memory after {what}", memory, blank(2 * size))
