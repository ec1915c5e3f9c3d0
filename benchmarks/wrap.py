"""One QP on the untimed model NIC, run far past the wrap of its sequence numbers, with checks."""

import argparse
import os
from time import perf_counter

import model_nic
import numpy as np
import uvloop
from harness.traffic import expect

from aiordma import Access, Pages
from aiordma.testing import connected_pair

SEQUENCE_NUMBERS = 1 << 21  # in a `wr_id`, for each queue
WORDS = 1 << 15
MESSAGES = 128  # for each batch of writes and of reads, so that the receive queue wraps too


async def run(operations: int) -> None:
    access = Access.REMOTE_READ | Access.REMOTE_WRITE
    async with (
        connected_pair() as (a, b),
        a.device.alloc(8 * WORDS) as ours,
        b.device.alloc(8 * WORDS, access=access) as theirs,
    ):
        here, there = np.frombuffer(ours.view, "u8"), np.frombuffer(theirs.view, "u8")
        order = np.random.default_rng().permutation(WORDS)
        pages = Pages(
            ours,
            theirs.remote,
            local_offsets=8 * order,
            remote_offsets=range(0, 8 * WORDS, 8),
            nbytes=8,
        )
        done = received = 0
        start, words = perf_counter(), np.frombuffer(os.urandom(8 * WORDS), "u8").copy()
        while done < operations:
            words += 1
            here[:] = words
            await a.write_many(pages)
            expect(np.array_equal(there, words[order]), f"a write went wrong after {done:,}")
            here[:] = 0
            await a.read_many(pages)
            expect(np.array_equal(here, words), f"a read went wrong after {done:,}")
            for number in range(received, received + MESSAGES):
                await b.send(number.to_bytes(8))
                expect(await a.recv() == number.to_bytes(8), f"message {number:,} went wrong")
            received += MESSAGES
            done += 2 * WORDS + MESSAGES
        del here, there
    print(
        f"{done:,} operations on the model NIC (no hardware) in {perf_counter() - start:.0f} s. "
        f"Wraps of the send queue: {(done - received) // SEQUENCE_NUMBERS}, "
        f"and of the receive queue: {received // SEQUENCE_NUMBERS}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--operations", type=int, default=1_100_000_000)
    arguments = parser.parse_args()
    model_nic.switch_to_it()
    uvloop.run(run(arguments.operations))


if __name__ == "__main__":
    main()
