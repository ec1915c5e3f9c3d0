from contextlib import asynccontextmanager

import pytest
from fake_cuda import FakeCuda

from aiordma import messages, rpc
from aiordma._core import gpu_copies


@pytest.fixture
def pair(rdma_device):
    """`async with pair(**options) as (a, b)`: two ends of a message connection."""

    @asynccontextmanager
    async def connected(**options):
        options = {"rnr_retries": 0, **options}
        async with (
            messages.listen("127.0.0.1", 0, **options) as listener,
            messages.connect(listener.host, listener.port, **options) as a,
            listener.accept() as b,
        ):
            yield a, b

    return connected


@pytest.fixture
def serve(rdma_device):
    """`async with serve(*handlers) as client`."""

    @asynccontextmanager
    async def serving(*handlers):
        server = rpc.Server()
        for handler in handlers:
            server.method(handler)
        async with (
            server.listen("127.0.0.1", 0, rnr_retries=0) as listener,
            rpc.connect(listener.host, listener.port, rnr_retries=0) as client,
        ):
            yield client

    return serving


@pytest.fixture
def cuda(request, monkeypatch):
    """A fake `libcuda` on which GPU memory takes the test's `path`. Name it before other fixtures.

    Staging moves 8 KiB at a time.
    """
    fake = FakeCuda()
    path = request.getfixturevalue("path") if "path" in request.fixturenames else "staged"
    fake.nic_has_dmabuf, fake.peermem = path == "dmabuf", path != "staged"
    fake.install(monkeypatch)
    monkeypatch.setattr(gpu_copies, "LARGEST_CHUNK", 8 << 10)
    yield fake
    fake.close()
