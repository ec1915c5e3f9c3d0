from contextlib import asynccontextmanager

import pytest

from aiordma import messages


@pytest.fixture
def pair(rdma_device):
    """`async with pair(**options) as (a, b)`. A frame that finds no receive posted is fatal."""

    @asynccontextmanager
    async def connected(server=(), **options):
        options = {"rnr_retries": 0, **options}
        async with (
            messages.listen("127.0.0.1", 0, **{**options, **dict(server)}) as listener,
            messages.connect(listener.host, listener.port, **options) as a,
            listener.accept() as b,
        ):
            yield a, b

    return connected
