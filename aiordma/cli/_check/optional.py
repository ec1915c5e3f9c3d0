"""Checks of what only some devices have, and that the others refuse it cleanly."""

import asyncio
import sys

from aiordma import Access, UnsupportedError

from .data import BOUNDARY_SIZES, Slots, blank, length, pattern, raises, require_equal, verify
from .facts import Nic
from .trial import READ_WRITE, Trial

_IMMEDIATES = (0x01020304, 0, 1, 0x80000000, 0xFFFFFFFF)  # the first shows a wrong byte order
_OPTIONAL = ("send_immediates", "write_immediates", "atomics")
_ALL_ONES = (1 << 64) - 1


async def send_immediate(trial: Trial) -> None:
    depth = 8
    qp = await trial.connect(recv_size=max(BOUNDARY_SIZES), recv_depth=depth)
    async for index, size in trial.paced(list(enumerate(BOUNDARY_SIZES)), depth):
        data, imm = pattern(size, index), _IMMEDIATES[index % len(_IMMEDIATES)]
        trial.doing = f"a send of {size} bytes"
        if trial.acts:
            await qp.send(data, imm=imm)
        else:
            message = await qp.recv_message()
            require_equal(f"the immediate of {trial.doing}", message.imm, imm)
            verify(trial.doing, message.data, data)


async def write_immediate(trial: Trial) -> None:
    depth = 32
    qp = await trial.connect(recv_depth=depth)
    slots = Slots(BOUNDARY_SIZES)
    data = pattern(slots.nbytes, "immediate")
    if trial.acts:
        remote = await trial.remote()
    else:
        target = await trial.expose(qp, blank(slots.nbytes))
    async for index, span in trial.paced(list(enumerate(slots.spans)), depth):
        imm = _IMMEDIATES[index % len(_IMMEDIATES)]
        trial.doing = f"a write of {length(span)} bytes"
        if trial.acts:
            await qp.write(data[span], remote[span], imm=imm)
        else:
            message = await qp.recv_message()
            require_equal(f"the immediate of {trial.doing}", message.imm, imm)
            require_equal(f"is_write of {trial.doing}", message.is_write, True)
            require_equal(f"the length of {trial.doing}", message.nbytes, length(span))
            verify(trial.doing, target.view[span], data[span])  # there before the news of it


async def atomics(trial: Trial) -> None:
    count, start = 200, 0x0102030405060708
    qp = await trial.connect(send_depth=8)

    def between_guards(number: int) -> bytes:
        return blank(8) + number.to_bytes(8, sys.byteorder) + blank(8)

    if not trial.acts:
        target = await trial.expose(qp, between_guards(start), READ_WRITE | Access.REMOTE_ATOMIC)
        trial.doing = "waiting for the atomics"
        await trial.meet()
        verify("the counter and its neighbours", target.view, between_guards(count))
        return
    counter = (await trial.remote())[8:16]
    trial.doing = "one atomic at a time"
    require_equal("fetch_add's result", await qp.fetch_add(counter, 1), start)
    require_equal("a missed compare_swap's result", await qp.compare_swap(counter, 0, 5), start + 1)
    swapped = await qp.compare_swap(counter, start + 1, _ALL_ONES)
    require_equal("compare_swap's result", swapped, start + 1)
    require_equal("what compare_swap stored", await qp.fetch_add(counter, 1), _ALL_ONES)
    trial.doing = f"{count} atomics at once"
    results = await trial.together([qp.fetch_add(counter, 1) for _ in range(count)])
    for expected, result in enumerate(sorted(results)):
        require_equal(f"one result of {trial.doing}", result, expected)
    await trial.meet()


async def receiver_not_ready(trial: Trial) -> None:
    """Sends that find no receive are tried again until there is one."""
    qp = await trial.connect(recv_depth=2)
    messages = [pattern(2000, number) for number in range(16)]
    trial.doing = f"{len(messages)} sends to 2 receives"
    if trial.acts:
        sends = [qp.post_send(message) for message in messages]
        await trial.meet()
        for send in sends:
            await send
        return
    await trial.meet()
    await asyncio.sleep(0.05)  # time for many tries
    for number, message in enumerate(messages):
        verify(f"message {number}", await qp.recv(), message)


def why_nothing_is_unsupported(actor: Nic, target: Nic) -> str | None:
    has_all = all(actor.capabilities.get(name) for name in _OPTIONAL)
    return f"{actor.name} has every operation" if has_all else None


async def unsupported(trial: Trial) -> None:
    qp = await trial.connect()
    if not trial.acts:
        trial.doing = "the send after the refusals"
        await trial.expose(qp, blank(8))
        verify(trial.doing, await qp.recv(), b"still here")
        return
    remote = await trial.remote()
    capabilities = qp.device.capabilities
    if not capabilities.send_immediates:
        trial.doing = "a send with an immediate"
        with raises(UnsupportedError, trial.doing):
            await qp.send(b"refused", imm=1)
    if not capabilities.write_immediates:
        trial.doing = "a write with an immediate"
        with raises(UnsupportedError, trial.doing):
            await qp.write(bytes(8), remote, imm=1)
    if not capabilities.atomics:
        trial.doing = "an atomic"
        with raises(UnsupportedError, trial.doing):
            await qp.fetch_add(remote, 1)
    trial.doing = "a send after the refusals"
    await qp.send(b"still here")
