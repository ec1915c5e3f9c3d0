"""Spinning, which needs a NIC that works while the loop stands still. The soft device does not."""

import pytest
from model.snippets import on_model

pytestmark = pytest.mark.rdma_core

# The link is timed, so the poll that follows a post finds nothing: only a spin gets the answer
# within the same turn of the loop.
ANSWERS_IN_EACH_TURN = """
    import collections

    def count_turns():
        global turn
        turn += 1
        asyncio.get_running_loop().call_soon(count_turns)

    async with (
        aiordma.open_device() as device,
        device.create_cq() as cq,
        aiordma.testing.connected_pair(cq=cq, busy_poll={busy_poll}) as (a, b),
        device.alloc(8, access=aiordma.Access.REMOTE_WRITE) as region,
    ):
        turn, answers = 0, collections.Counter()
        count_turns()
        for _ in range(2000):
            {operation}
            answers[turn] += 1
        print(max(answers.values()))
"""


@pytest.mark.parametrize(
    "operation",
    ["await a.write(b'spinning', region.remote)", "a.post_send(b'spinning'); await b.recv()"],
    ids=["write", "recv"],
)
def test_a_task_spins_for_its_answers_and_still_lets_the_loop_turn(operation):
    def most_in_one_turn(busy_poll):
        snippet = ANSWERS_IN_EACH_TURN.format(operation=operation, busy_poll=busy_poll)
        return int(on_model(snippet, gbps=100, latency_us=4))

    assert most_in_one_turn(busy_poll=0) < 4 <= most_in_one_turn(busy_poll=1000) <= 65


def test_a_spin_in_vain_ends_long_before_busy_poll_does():
    on_model("""
        async with aiordma.testing.connected_pair(busy_poll=1000) as (a, b):
            await asyncio.sleep(0)
            asyncio.get_running_loop().call_soon(a.post_send, b"from the next turn")
            assert await b.recv() == b"from the next turn"
    """)
