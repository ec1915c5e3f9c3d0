from contextlib import asynccontextmanager

import pytest

from aiordma import rpc


@pytest.fixture
def serve(rdma_device):
    """`async with serve(*handlers, **listen_options) as (client, listener)`."""

    @asynccontextmanager
    async def serving(*handlers, client=(), **options):
        server = rpc.Server()
        for handler in handlers:
            server.method(handler)
        async with (
            server.listen("127.0.0.1", 0, rnr_retries=0, **options) as listener,
            rpc.connect(listener.host, listener.port, rnr_retries=0, **dict(client)) as caller,
        ):
            yield caller, listener

    return serving
