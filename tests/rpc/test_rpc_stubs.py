"""`Server.add` and `Client.stub`. `typed_program.py` has what type checkers make of them."""

import subprocess
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Protocol

import pytest

from aiordma import RdmaError, rpc


@dataclass
class Entry:
    key: str
    size: int


class Reader(Protocol):
    async def get(self, key: str, timeout: int = ...) -> "Entry | None": ...


class Store(Reader, Protocol):
    def scan(self) -> AsyncIterator[Entry]: ...

    async def load(self, entries: AsyncIterator[Entry]) -> None: ...


class Memory:
    Error = KeyError

    def __init__(self):
        self.entries = {}

    async def get(self, key: str, timeout: int = 0) -> Entry | None:
        return Entry(key, timeout) if timeout else self.entries.get(key)

    async def scan(self) -> AsyncIterator[Entry]:
        for entry in self.entries.values():
            yield entry

    async def load(self, entries: AsyncIterator[Entry]) -> None:
        self.entries |= {entry.key: entry async for entry in entries}

    @staticmethod
    def about() -> tuple[dict[str, str], bool]:
        return rpc.current_call().metadata, rpc.current_call().time_left() is not None

    @classmethod
    async def lie(cls) -> int:
        return "text"

    @property
    def costly(self):
        raise AssertionError

    async def _private(self): ...


@pytest.mark.anyio
@pytest.mark.one_loop
async def test_an_object_is_served_and_called_through_its_interface(rdma_device):
    server = rpc.Server()
    server.add(Memory())
    server.add(Memory(), Reader, prefix="other.")
    names = {method.name for method in server._methods.values()}
    assert names == {"get", "scan", "load", "about", "lie", "other.get"}
    async with (
        server.listen("127.0.0.1", 0) as listener,
        rpc.connect(listener.host, listener.port) as client,
    ):
        store, entries = client.stub(Store), [Entry("a", 1), Entry("b", 2)]
        assert await store.load(iter(entries)) is None
        assert await store.get("a") == entries[0]
        assert await store.get(key="a", timeout=7) == Entry("a", 7)
        assert [entry async for entry in store.scan()] == entries
        assert await client.stub(Reader, prefix="other.").get("a") is None
        memory = client.stub(Memory, timeout=500, metadata={"a": "b"})
        assert await memory.about() == ({"a": "b"}, True)
        with pytest.raises(RdmaError, match="Expected `int`, got `str`"):
            await memory.lie()

        class Opaque(Protocol):
            async def start(self) -> subprocess.Popen: ...

        with pytest.raises(TypeError, match=r"Opaque\.start.*Popen"):
            client.stub(Opaque)
        with pytest.raises(TypeError, match="class or a Protocol"):
            client.stub(Memory())


def test_a_wrong_object_registers_nothing():
    class Partly:
        async def a(self): ...

        async def b(self, process: subprocess.Popen): ...

    server = rpc.Server()
    for arguments, words in [
        ((Memory,), "instance"),
        ((Partly(),), "Popen"),
        ((Partly(), Store), r"Partly lacks Store\.get"),
        ((object(),), "no public method"),
    ]:
        with pytest.raises(TypeError, match=words):
            server.add(*arguments)
    assert not server._methods
    server.add(Memory(), Reader)
    with pytest.raises(ValueError, match="'get' already"):
        server.add(Memory())
    assert len(server._methods) == 1
