"""The conformance suite's data path, on QPs and MRs that pyverbs made."""

import pytest
from conformance.test_data_path import *  # noqa: F403
from conformance.test_data_path import noise
from helpers import ALL_ACCESS

import aiordma
from aiordma.pyverbs import adopt

pytestmark = [pytest.mark.anyio, pytest.mark.pyverbs, pytest.mark.one_loop]


@pytest.fixture
async def qp_pair(program, rdma_device):
    """A plain QP on one CQ, and an extended one on two."""
    extended = program.qp(program.cq(), program.cq(), send_ops_flags=program.IBV_QP_EX_WITH_SEND)
    plain, _ = program.connect(program.qp(), extended)
    options = {"recv_size": 4096, "recv_depth": 32}
    async with adopt(plain, **options) as a, adopt(extended, **options) as b:
        yield a, b


@pytest.fixture
async def target(program, qp_pair):
    mr = program.MR(program.pd, 256 << 10, int(ALL_ACCESS | aiordma.Access.LOCAL_WRITE))
    async with adopt(mr) as region:
        yield region


@pytest.fixture
async def local(program, qp_pair):
    async with adopt(program.MR(program.pd, 256 << 10, program.IBV_ACCESS_LOCAL_WRITE)) as region:
        region.view[:] = noise(len(region))
        yield region
