"""A KV cache for many clients: `python kv_cache_server.py [HOST [PORT]]`. SIGTERM stops it.

The pool is registered once, on a device that all connections share. It is local-only: the server
moves every page itself, so no client can reach another's. Clients lend their buffers, and a
transfer that outlives its lease raises `LeaseEndedError`. An entry lasts as long as the client that
put it, unless that client publishes it.
"""

import asyncio
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import aiordma
from aiordma import RegionSlice, RemoteRegion, rpc

PAGE = 16 << 10
POOL_PAGES = 128


@dataclass
class Entry:
    pages: list[int]
    users: int = 0  # the index, and each transfer under way


class Cache:
    def __init__(self, pool: aiordma.Region) -> None:
        self.pool = pool
        self.free = list(range(len(pool) // PAGE))
        self.index: dict[str, Entry] = {}
        self.private_keys: dict[rpc.Connection, set[str]] = {}

    async def put(self, key: str, buffer: RemoteRegion, pages: list[int]) -> None:
        """Store those pages of the client's buffer."""
        if len(pages) > len(self.free):
            raise MemoryError(f"{len(pages)} pages are wanted, and {len(self.free)} are free")
        client = rpc.current_connection()
        with self.using(Entry([self.free.pop() for _ in pages])) as entry:
            await client.read_many(self.pairs(entry, buffer, pages))
            if key in self.index:
                raise KeyError(f"{key!r} is taken")
            entry.users += 1
            self.index[key] = entry
            self.keys_of(client).add(key)

    async def get(self, key: str, buffer: RemoteRegion, pages: list[int]) -> None:
        """Fill those pages of the client's buffer."""
        with self.using(self.index[key]) as entry:
            await rpc.current_connection().write_many(self.pairs(entry, buffer, pages))

    async def publish(self, key: str) -> None:
        """Let an entry outlive its client."""
        self.keys_of(rpc.current_connection()).remove(key)

    async def free_pages(self) -> int:
        return len(self.free)

    def pairs(
        self, entry: Entry, buffer: RemoteRegion, pages: list[int]
    ) -> list[tuple[RegionSlice, RemoteRegion]]:
        return [
            (self.pool[ours * PAGE :][:PAGE], buffer[theirs * PAGE :][:PAGE])
            for ours, theirs in zip(entry.pages, pages, strict=True)
        ]

    @contextmanager
    def using(self, entry: Entry) -> Iterator[Entry]:
        """A transfer that ends, cancelled or not, is off its pages: they can be reused at once."""
        entry.users += 1
        try:
            yield entry
        finally:
            self.release(entry)

    def release(self, entry: Entry) -> None:
        entry.users -= 1
        if not entry.users:
            self.free += entry.pages

    def keys_of(self, client: rpc.Connection) -> set[str]:
        if client not in self.private_keys:
            self.private_keys[client] = set()
            client.on_close(lambda: self.forget(client))
        return self.private_keys[client]

    def forget(self, client: rpc.Connection) -> None:
        keys = self.private_keys.pop(client)
        for key in keys:
            self.release(self.index.pop(key))
        print(f"a client left, and {len(keys)} of its entries with it", flush=True)


async def main(host: str = "localhost", port: str = "7471") -> None:
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    async with aiordma.open_device() as device, device.alloc(POOL_PAGES * PAGE) as pool:
        cache = Cache(pool)
        server = rpc.Server()
        for handler in cache.put, cache.get, cache.publish, cache.free_pages:
            server.method(handler)
        async with server.listen(host, int(port), device=device, grace=10) as listener:
            print(f"listening on port {listener.port}", flush=True)
            await stop.wait()
    print("stopped")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
