"""Mooncake's Transfer Engine: one blocking batch for each transfer."""

import asyncio
from functools import partial

from mooncake.engine import TransferEngine

from . import Run, Setup
from .workloads import PAGES, Memory, ask_for_check, check_arrival, page_numbers


def _start(setup: Setup, memory: Memory) -> TransferEngine:
    engine = TransferEngine()
    assert engine.initialize(setup.host, "P2PHANDSHAKE", "rdma", setup.device) == 0
    for array in memory.arrays:
        assert engine.register_memory(array.ctypes.data, array.nbytes) == 0
    return engine


async def server(setup: Setup) -> None:
    memory = Memory(is_source=False)
    engine = _start(setup, memory)
    setup.swap([engine.get_rpc_port(), [array.ctypes.data for array in memory.arrays]])
    check_arrival(setup, memory)
    await asyncio.Event().wait()


async def client(setup: Setup) -> dict[str, Run]:
    def batch(test: str) -> tuple[list[int], list[int], list[int]]:
        if test not in PAGES:
            ours = [array.ctypes.data for array in memory.weights]
            return ours, addresses[len(PAGES) :], [array.nbytes for array in memory.weights]
        (size, count), (here, there) = PAGES[test], numbers[test]
        source, target = memory.pools[test].ctypes.data, addresses[list(PAGES).index(test)]
        return (source + here * size).tolist(), (target + there * size).tolist(), [size] * count

    async def push(test: str, count: int) -> None:
        for _ in range(count):
            assert engine.batch_transfer_sync_write(f"{setup.host}:{port}", *batch(test)) == 0

    memory, numbers = Memory(is_source=True), {test: page_numbers(test) for test in PAGES}
    engine = _start(setup, memory)
    port, addresses = setup.swap()
    runs: dict[str, Run] = {test: partial(push, test) for test in (*PAGES, "state-dict")}
    for run in runs.values():
        await run(1)
    ask_for_check(setup)
    return runs
