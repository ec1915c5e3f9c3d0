"""`tox -e lint` gives this to mypy and pyright. An `ignore` that is not needed fails both."""

# pyright: reportUnnecessaryTypeIgnoreComment=true

from collections.abc import AsyncIterator
from typing import Any, Protocol, assert_type

from aiordma import rpc


class Store(Protocol):
    async def get(self, key: str) -> bytes | None: ...

    def keys(self) -> AsyncIterator[str]: ...


class Memory:
    async def get(self, key: str) -> bytes | None:
        return None

    async def keys(self) -> AsyncIterator[str]:
        yield "key"


async def log(call: rpc.Call, proceed: rpc.Proceed) -> Any:
    assert_type(call.time_left(), float | None)
    return await proceed()


async def use(client: rpc.Client, untyped: rpc.Stream) -> None:
    assert_type(rpc.Server(interceptors=[log]).add(Memory(), Store), Memory)
    assert_type(await client.call("f", 1), Any)
    assert_type(await client.call("f", 1, returns=int), int)
    assert_type(await client.call("f", returns=dict[str, int], timeout=1), dict[str, int])
    assert_type(await client.call("f", returns=int | None), int | None)
    async with client.stream("f", returns=str) as items:
        assert_type(await anext(items), str)
    assert_type(await anext(untyped), Any)

    store = client.stub(Store, timeout=1)
    assert_type(await store.get("key"), bytes | None)
    async for key in store.keys():
        assert_type(key, str)
    await store.get(1)  # type: ignore
    await store.put("key")  # type: ignore
