"""Testing your own RDMA code with pytest-asyncio: `pytest examples/test_with_faults.py`.

Add `--rdma-device=hardware` to run on a NIC; tests that inject faults are then skipped.
"""

import pytest

import aiordma
from aiordma.testing import Faults

Pair = tuple[aiordma.QP, aiordma.QP]


async def send_all(qp: aiordma.QP, records: list[bytes]) -> int:
    """The code under test. Returns how many records are known to have arrived."""
    for count, record in enumerate(records):
        try:
            await qp.send(record)
        except aiordma.ConnectionLostError:
            return count
    return len(records)


@pytest.mark.asyncio
async def test_all_records_arrive(qp_pair: Pair) -> None:
    sender, receiver = qp_pair
    assert await send_all(sender, [b"a", b"b"]) == 2
    assert [await receiver.recv(), await receiver.recv()] == [b"a", b"b"]


@pytest.mark.asyncio
async def test_a_lost_link_is_counted_right(qp_pair: Pair, rdma_faults: Faults) -> None:
    sender, _ = qp_pair
    rdma_faults.fail(sender, aiordma.Status.RETRY_EXC_ERR, nth=3)
    assert await send_all(sender, [b"a", b"b", b"c", b"d"]) == 2
