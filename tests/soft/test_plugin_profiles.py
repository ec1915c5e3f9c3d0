"""A user's own tests on one profile, or on several."""

import pytest

pytestmark = pytest.mark.soft

USERS_TESTS = """
import os
import pytest

@pytest.mark.asyncio
async def test_pair(qp_pair, rdma_faults, request):
    a, b = qp_pair
    with rdma_faults.holding(b):
        await a.send(b"ping")
    assert await b.recv() == b"ping"
    assert a.device.name == os.environ["AIORDMA_DEVICE"]
    print(f"\\n{request.node.name} ran on {a.device.name}.")

@pytest.mark.asyncio
@pytest.mark.parametrize("rdma_device", ["soft:mana"], indirect=True)
async def test_own_choice(rdma_device):
    assert rdma_device.name == "soft:mana"

def test_without_the_fixtures():
    pass
"""
ALL = [f"soft:{nic}" for nic in ("mlx5-ib", "mlx5-roce", "bnxt", "irdma-iwarp", "cxgb4", "mana")]


@pytest.mark.parametrize(
    ("option", "names"),
    [
        ("soft:cxgb4", ["soft:cxgb4"]),
        ("soft:all", ALL),
        ("soft, soft:bnxt,soft", ["soft", "soft:bnxt"]),
    ],
)
def test_each_test_runs_on_each_device(pytester, option, names):
    pytester.makepyfile(USERS_TESTS)
    result = pytester.runpytest_subprocess("-s", f"--rdma-device={option}")
    result.assert_outcomes(passed=len(names) + 2)
    for name in names:
        test = "test_pair" if len(names) == 1 else f"test_pair[{name}]"
        assert f"{test} ran on {name}." in result.outlines
        assert f"aiordma: device {name} (TCP, not RDMA)" in result.outlines


def test_an_unknown_profile_stops_the_run(pytester):
    result = pytester.runpytest_subprocess("--rdma-device=soft:bnxt,soft:mlx6")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*no profile 'mlx6'*soft:mlx5-ib*soft:mana."])
