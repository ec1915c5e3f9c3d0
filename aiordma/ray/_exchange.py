"""A process's published objects, and its connections to others'. All of it runs on one loop."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

from .. import rpc, tensors
from .._core import Device
from .._drivers import Access
from .._errors import ClosedError, ConnectionLostError
from ._hosts import open_on_node


@dataclass(frozen=True, kw_only=True, slots=True)
class Stats:
    """What the transport holds in this process, and has done there.

    Attributes:
        objects: Those made here that Ray has yet to collect.
        registered_bytes: The size of their tensors.
        connections_made: To processes that had an object.
        bytes_received: The size of the tensors read from them.
    """

    objects: int
    registered_bytes: int
    connections_made: int
    bytes_received: int


@dataclass(frozen=True)
class Source:
    """How to reach a process's objects. Ray gives it only to those who hold a reference to one."""

    host: str
    port: int
    secret: bytes = field(repr=False)


@dataclass
class _Published:
    tensors: tensors.TensorSet
    users: int = 1  # the readers, and Ray until it collects the object


class Exchange:
    """It listens from the first `publish` on, and connects on the first `fetch` from a source."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = dict(options)
        self._nic: str | None = self._options.pop("device", None)
        self._connect_timeout = self._options.pop("connect_timeout", 10.0)
        self._objects: dict[str, _Published] = {}
        self._listening: tuple[Device, Source] | None = None
        self._starting = asyncio.Lock()
        self._clients: dict[Source, asyncio.Task[rpc.Client]] = {}
        self._registered_bytes = self._connections_made = self._bytes_received = 0

    def stats(self) -> Stats:
        return Stats(
            objects=len(self._objects),
            registered_bytes=self._registered_bytes,
            connections_made=self._connections_made,
            bytes_received=self._bytes_received,
        )

    # The source's side.

    async def publish(self, key: str, values: Sequence[Any], node: str) -> Source:
        """Raises `UnsupportedError` if a peer cannot reach their memory."""
        device, source = await self._listen(node)
        if key not in self._objects:  # else Ray has run the task again, and kept its first result
            registered = await tensors.register(device, values, access=Access.REMOTE_READ)
            try:
                registered.remote.to_bytes()
            except BaseException:
                registered.abort()
                raise
            self._objects[key] = _Published(registered)
            self._registered_bytes += registered.nbytes
        return source

    async def withdraw(self, key: str) -> None:
        """Admit no more readers. The memory is unpinned now, or when the last has finished."""
        if (published := self._objects.pop(key, None)) is not None:
            await self._release(published)

    async def _listen(self, node: str) -> tuple[Device, Source]:
        async with self._starting:
            if self._listening is None:
                server, secret = rpc.Server(), secrets.token_bytes(32)
                server.method(self._lend, name="lend")
                device, host = await open_on_node(self._nic, node)
                with ExitStack() as undo:
                    undo.callback(device.abort)
                    listener = await server.listen(
                        host, 0, device=device, secret=secret, **self._options
                    )
                    undo.pop_all()
                self._listening = device, Source(listener.host, listener.port, secret)
        return self._listening

    async def _lend(self, key: str) -> AsyncIterator[tensors.RemoteTensorSet]:
        """Lend the object until the reader closes this stream, or is lost."""
        if (published := self._objects.get(key)) is None:
            raise rpc.Error("freed", "Ray has freed the object")
        published.users += 1
        try:
            async with rpc.current_connection().lend(published.tensors) as lease:
                yield lease.remote
                await asyncio.Event().wait()
        finally:
            await self._release(published)

    async def _release(self, published: _Published) -> None:
        published.users -= 1
        if not published.users:
            try:
                await published.tensors.aclose()
            finally:
                self._registered_bytes -= published.tensors.nbytes

    # The reader's side.

    async def fetch(self, source: Source, key: str, values: Sequence[Any]) -> None:
        """Fill `values`. Once it has returned or raised, nothing writes to them."""
        # A kept connection may just have been dropped, as after a long wait for the GIL.
        if source in self._clients and self._clients[source].done():
            with suppress(ConnectionLostError):
                return await self._read(source, key, values)
        return await self._read(source, key, values)

    async def _read(self, source: Source, key: str, values: Sequence[Any]) -> None:
        if source not in self._clients:  # a task, so that all who need it wait for one attempt
            self._clients[source] = connecting = asyncio.create_task(self._connect(source))
            connecting.add_done_callback(lambda task: task.cancelled() or task.exception())
        client = await asyncio.shield(self._clients[source])
        is_iwarp = client.device.capabilities.transport == "iwarp"
        access = Access.REMOTE_WRITE if is_iwarp else Access(0)
        try:
            async with (
                client.stream("lend", key, returns=tensors.RemoteTensorSet) as lent,
                tensors.register(client.device, values, access=access) as mine,
            ):
                await mine.pull(client, await anext(lent))
                self._bytes_received += mine.nbytes
        except ClosedError:  # by `forget`
            raise ConnectionLostError("the connection was lost.") from None

    async def _connect(self, source: Source) -> rpc.Client:
        def forget() -> None:
            del self._clients[source]
            asyncio.get_running_loop().call_soon(client.abort)

        try:
            client = await rpc.connect(
                source.host,
                source.port,
                device=self._nic,
                secret=source.secret,
                connect_timeout=self._connect_timeout,
                **self._options,
            )
        except BaseException:
            del self._clients[source]
            raise
        self._connections_made += 1
        client.on_close(forget)
        return client
