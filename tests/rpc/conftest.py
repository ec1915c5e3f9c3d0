from contextlib import asynccontextmanager

import pytest

from aiordma import rpc
from aiordma._pipe import Feature


@pytest.fixture
def serve(rdma_device):
    """`async with serve(*handlers, **listen_options) as (client, listener)`."""

    @asynccontextmanager
    async def serving(*handlers, client=(), interceptors=(), **options):
        # A low copy_limit, so that a value that is read need not be slow to send in the lab.
        usual = {"rnr_retries": 0, "copy_limit": "48KiB"}
        server = rpc.Server(interceptors=interceptors)
        for handler in handlers:
            server.method(handler)
        async with (
            server.listen("127.0.0.1", 0, **usual | options) as listener,
            rpc.connect(listener.host, listener.port, **usual | dict(client)) as caller,
        ):
            yield caller, listener

    return serving


@pytest.fixture
def as_released(monkeypatch):
    """Connections that are made from now on have no features, as with a released peer."""
    monkeypatch.setattr("aiordma._pipe.options.ALL_FEATURES", Feature.NONE)
