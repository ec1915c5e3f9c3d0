from contextlib import asynccontextmanager

import pytest

from aiordma import messages
from aiordma._pipe.options import NARROW_COPY_LIMIT


@pytest.fixture
def pair(rdma_device):
    """`async with pair(**options) as (a, b)`. A frame that finds no receive posted is fatal.

    Its `copy_limit` is low, so that a message that is read need not be slow to send in the lab.
    """

    @asynccontextmanager
    async def connected(server=(), **options):
        options = {"rnr_retries": 0, "copy_limit": NARROW_COPY_LIMIT, **options}
        async with (
            messages.listen("127.0.0.1", 0, **{**options, **dict(server)}) as listener,
            messages.connect(listener.host, listener.port, **options) as a,
            listener.accept() as b,
        ):
            yield a, b

    return connected
