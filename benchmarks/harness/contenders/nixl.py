"""NIXL on UCX, as vLLM uses it: descriptors are prepared once, and a transfer picks from them."""

import asyncio
from functools import partial

import numpy as np
from nixl_cu12._api import nixl_agent

from . import Run, Setup
from .workloads import PAGES, Memory, ask_for_check, check_arrival, page_numbers


def _start(name: str, memory: Memory) -> nixl_agent:
    agent = nixl_agent(name)
    agent.memory = memory  # NIXL holds only addresses
    agent.register_memory([(one.ctypes.data, one.nbytes, 0, "") for one in memory.arrays], "DRAM")
    return agent


def _descriptors(memory: Memory, addresses: list[int]) -> dict[str, list[tuple[int, int, int]]]:
    pools = zip(memory.pools.items(), addresses[: len(PAGES)], strict=True)
    weights = zip(memory.weights, addresses[len(PAGES) :], strict=True)
    return {
        test: [(start + offset, len(pool[0]), 0) for offset in range(0, pool.nbytes, len(pool[0]))]
        for (test, pool), start in pools
    } | {"state-dict": [(start, array.nbytes, 0) for array, start in weights]}


async def server(setup: Setup) -> None:
    memory = Memory(is_source=False)
    agent = _start("target", memory)
    setup.swap([agent.get_agent_metadata().hex(), [array.ctypes.data for array in memory.arrays]])
    await asyncio.to_thread(check_arrival, setup, memory)
    await asyncio.Event().wait()


async def client(setup: Setup) -> dict[str, Run]:
    async def push(test: str, count: int) -> None:
        here, there = numbers[test]
        for _ in range(count):
            handle = agent.make_prepped_xfer("WRITE", ours[test], here, theirs[test], there)
            state = agent.transfer(handle)
            while state == "PROC":
                state = agent.check_xfer_state(handle)
            assert state == "DONE"
            handle.release()

    def prepare(name: str, addresses: list[int]) -> dict[str, object]:
        lists = _descriptors(memory, addresses)
        return {test: agent.prep_xfer_dlist(name, lists[test], "DRAM") for test in lists}

    memory = Memory(is_source=True)
    numbers = {test: np.int32(page_numbers(test)) for test in PAGES}
    numbers["state-dict"] = np.int32([range(len(memory.weights))] * 2)
    agent = _start("source", memory)
    metadata, addresses = setup.swap()
    agent.add_remote_agent(bytes.fromhex(metadata))
    ours = prepare("NIXL_INIT_AGENT", [array.ctypes.data for array in memory.arrays])
    theirs = prepare("target", addresses)
    runs: dict[str, Run] = {test: partial(push, test) for test in numbers}
    for run in runs.values():
        await run(1)
    ask_for_check(setup)
    return runs
