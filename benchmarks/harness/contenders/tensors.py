"""`aiordma.tensors`, on a message connection."""

import asyncio
from contextlib import AsyncExitStack
from functools import partial

from aiordma import Access, messages, tensors

from . import Run, Setup
from .workloads import PAGES, Memory, ask_for_check, check_arrival, page_numbers

_kept = AsyncExitStack()


def _groups(memory: Memory) -> dict[str, list]:
    return {**{test: [pool] for test, pool in memory.pools.items()}, "state-dict": memory.weights}


async def server(setup: Setup) -> None:
    memory = Memory(is_source=False)
    listener = await messages.listen(setup.host, 0, device=setup.device, **setup.qp_options)
    setup.swap(listener.port)
    conn = await listener.accept()
    for arrays in _groups(memory).values():
        registering = tensors.register(conn.device, arrays, access=Access.REMOTE_WRITE)
        await conn.send((await _kept.enter_async_context(registering)).remote.to_bytes())
    await asyncio.to_thread(check_arrival, setup, memory)
    await asyncio.Event().wait()


async def client(setup: Setup) -> dict[str, Run]:
    async def push(
        test: str, mine: tensors.TensorSet, theirs: tensors.RemoteTensorSet, count: int
    ) -> None:
        for _ in range(count):
            if test in PAGES:
                here, there = numbers[test]
                await mine.pages(here).push(conn, theirs.pages(there))
            else:
                await mine.push(conn, theirs)

    numbers = {test: page_numbers(test) for test in PAGES}
    conn = await messages.connect(setup.host, setup.swap(), device=setup.device, **setup.qp_options)
    runs: dict[str, Run] = {}
    for test, arrays in _groups(Memory(is_source=True)).items():
        mine = await tensors.register(conn.device, arrays)
        theirs = tensors.RemoteTensorSet.from_bytes(await conn.recv())
        runs[test] = partial(push, test, mine, theirs)
        await runs[test](1)
    await asyncio.to_thread(ask_for_check, setup)
    return runs
