"""The store's tests: `pytest examples/service`. They need the `testing` extra, and no NIC."""

from collections.abc import AsyncIterator

import pytest
from store import Store, make_server

from aiordma import ConnectionLostError, rpc
from aiordma.testing import Faults, RpcServe

pytestmark = pytest.mark.asyncio


async def test_a_missing_key(rpc_serve: RpcServe) -> None:
    store = (await rpc_serve(make_server(), count_calls=True)).stub(Store)
    with pytest.raises(rpc.RemoteError) as caught:
        await store.get("nobody")
    assert (caught.value.code, caught.value.details) == ("not_found", {"key": "nobody"})
    assert rpc_serve.listener.stats().methods["get"].outcomes == {"error:not_found": 1}


async def test_a_restart_goes_unnoticed(rpc_serve: RpcServe) -> None:
    store = (await rpc_serve(make_server(), client={"reconnect": True})).stub(Store)
    await store.put("key", b"value")
    await rpc_serve.restart()
    assert await store.get("key") == b"value"


async def test_a_load_that_is_cut_stores_nothing(rpc_serve: RpcServe, rdma_faults: Faults) -> None:
    async def pairs() -> AsyncIterator[tuple[str, bytes]]:
        for number in range(100):
            if number == 50:
                rdma_faults.cut(rpc_serve.listener)
            yield str(number), b"value"

    store = (await rpc_serve(make_server(), client={"reconnect": True})).stub(Store)
    with pytest.raises(ConnectionLostError) as caught:
        await store.load(pairs())
    assert not caught.value.safe_to_retry
    assert [key async for key in store.scan("")] == []
