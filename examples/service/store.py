"""A key-value service: `python store.py HOST PORT [METRICS_PORT]`.

SIGTERM or Ctrl-C stops it in good order, so it can be restarted under its clients. Run one for each
core, each on its own port. It needs the `prometheus` extra.
"""

import asyncio
import sys
from collections.abc import AsyncIterator
from typing import Protocol

import prometheus_client

from aiordma import rpc
from aiordma.rpc import prometheus


class Store(Protocol):
    """What clients may call."""

    async def put(self, key: str, value: bytes) -> None: ...

    async def get(self, key: str) -> bytes: ...

    async def load(self, pairs: AsyncIterator[tuple[str, bytes]]) -> int: ...

    def scan(self, prefix: str) -> AsyncIterator[str]: ...


class MemoryStore(Store):
    def __init__(self) -> None:
        self.values: dict[str, bytes] = {}

    async def put(self, key: str, value: bytes) -> None:
        self.values[key] = value

    async def get(self, key: str) -> bytes:
        if key not in self.values:
            raise rpc.Error("not_found", "no such key", details={"key": key})
        return self.values[key]

    async def load(self, pairs: AsyncIterator[tuple[str, bytes]]) -> int:
        """Store all of them, or none if their stream breaks off."""
        loaded = {key: value async for key, value in pairs}
        self.values |= loaded
        return len(loaded)

    async def scan(self, prefix: str) -> AsyncIterator[str]:
        for key in sorted(self.values):
            if key.startswith(prefix):
                yield key


def make_server() -> rpc.Server:
    server = rpc.Server()
    server.add(MemoryStore(), Store)
    return server


async def main(host: str, port: str, metrics_port: str | None = None) -> None:
    async with make_server().listen(host, port) as listener:
        if metrics_port is not None:
            prometheus.export(listener, name="store")
            prometheus_client.start_http_server(int(metrics_port), host)
        print(f"serving on port {listener.port}", flush=True)
        await listener.serve_until_signal()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
