import pytest
from release.releases import COMMITS, Release


@pytest.fixture(params=COMMITS, ids=lambda commit: commit[:7])
def release(request):
    return Release(request.config.getoption("releases"), request.param)
