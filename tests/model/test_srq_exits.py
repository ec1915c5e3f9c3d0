"""QPs that leave an SRQ on a NIC that deletes their completions, as mlx5 does."""

import textwrap

import pytest
from model.snippets import on_model

pytestmark = pytest.mark.rdma_core

SERVER = """
device = await aiordma.open_device()
srq = await device.create_srq(depth=4)
listener = await aiordma.listen("localhost", 0, srq=srq)

async def pair():
    return await aiordma.connect("localhost", listener.port, rnr_retries=0), await listener.accept()

async def check_no_slot_is_lost():
    client, server = await pair()
    sends = [client.post_send(b"x") for _ in range(srq.depth)]  # nothing polls between these
    for sent in sends:
        await sent
        await server.recv()
    client.abort()
"""
END = """
await check_no_slot_is_lost()
await device.aclose()
assert not any(model_nic.counters()[kind] for kind in ("qps", "cqs", "srqs", "pinned_bytes"))
"""


def run(snippet, personality="mlx5-roce"):
    on_model(SERVER + textwrap.dedent(snippet) + END, personality)


@pytest.mark.parametrize("personality", ["mlx5-roce", "cxgb4", "siw"])
def test_unpolled_receives_go_back_to_the_srq(personality):
    run(
        """
        for is_exposed in False, True:  # if so, aborting destroys the QP before it returns
            if is_exposed:
                await device.alloc(8, access=aiordma.Access.REMOTE_WRITE)
            client, server = await pair()
            model_nic.clear_calls()
            for _ in range(srq.depth):
                client.post_send(b"never polled")
            server.abort()
            destroyed = [call.qp for call in model_nic.calls("ibv_destroy_qp")]
            assert (server.qp_num in destroyed) == is_exposed
            await client.aclose()
            await check_no_slot_is_lost()
        """,
        personality,
    )


def test_closing_the_srq_waits_for_no_event():
    run(
        """
        other = await device.create_srq(depth=4)
        qp = await device.create_qp(srq=other)
        with model_nic.held("ibv_modify_qp"):
            qp.abort()
            other.abort()
        """
    )


def test_a_failed_creation_leaves_nothing():
    run(
        """
        for verb in "ibv_reg_mr", "ibv_create_srq":
            model_nic.fail(verb, errno.EINVAL)
            try:
                await device.create_srq()
                raise AssertionError
            except aiordma.RdmaError as error:
                assert verb in str(error) or "registering" in str(error), error
        """
    )
