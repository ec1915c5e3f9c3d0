"""Each layer moving payloads of one size, and the same work over loopback TCP, on one loop."""

import asyncio
import pickle
import socket
import struct
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from typing import Any

import numpy as np

from aiordma import messages, rpc, streams

# Moves that many payloads of that size.
Transfer = Callable[[int, int], Awaitable[object]]
Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]

_LENGTHS = struct.Struct("!QQ")
# The default of 64 KiB would pause and resume the reader all through a large payload.
_READER_LIMIT = 16 << 20


def _payload(size: int) -> bytes:
    return (bytes(range(251)) * (size // 251 + 1))[:size]


def _one_way(
    send: Callable[[Any], Awaitable[object]],
    receive: Callable[[bytearray], Awaitable[Any]],
    make: Callable[[bytes], Any] = bytes,
) -> Transfer:
    """One task sends while another receives. `receive` gives the payload, or its size."""
    made: dict[int, tuple[bytes, Any, bytearray]] = {}

    async def send_all(data: Any, count: int) -> None:
        for _ in range(count):
            await send(data)

    async def transfer(size: int, count: int) -> None:
        if size not in made:
            made[size] = _payload(size), make(_payload(size)), bytearray(size)
        expected, data, buffer = made[size]
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(send_all(data, count))
            for _ in range(count):
                last = await receive(buffer)
        if (buffer if isinstance(last, int) else memoryview(last).tobytes()) != expected:
            raise AssertionError("the payload has changed")

    return transfer


def _array(data: bytes) -> Any:
    return np.frombuffer(data, np.uint8).copy()


async def _streams(layer: Any, stack: AsyncExitStack) -> tuple[Streams, Streams]:
    accepted: asyncio.Future[Streams] = asyncio.get_running_loop().create_future()
    server = await layer.start_server(
        lambda *ends: accepted.set_result(ends), "127.0.0.1", 0, limit=_READER_LIMIT
    )
    port = server.sockets[0].getsockname()[1] if layer is asyncio else server.port
    near = await layer.open_connection("127.0.0.1", port, limit=_READER_LIMIT)
    far = await accepted
    server.close()
    for _, writer in near, far:
        stack.callback(writer.transport.abort)
    return near, far


async def _over_streams(layer: Any, stack: AsyncExitStack) -> Transfer:
    (_, writer), (reader, _) = await _streams(layer, stack)

    async def send(data: bytes) -> None:
        writer.write(data)
        await writer.drain()

    return _one_way(send, lambda buffer: reader.readexactly(len(buffer)))


async def over_tcp(stack: AsyncExitStack) -> Transfer:
    return await _over_streams(asyncio, stack)


async def over_sockets(stack: AsyncExitStack) -> Transfer:
    """The same calls as messages make: each send is one, and each receive fills a buffer."""
    loop = asyncio.get_running_loop()
    with socket.create_server(("127.0.0.1", 0)) as server:
        near = stack.enter_context(socket.create_connection(server.getsockname()))
        far = stack.enter_context(server.accept()[0])
    for end in near, far:
        end.setblocking(False)
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    async def receive(buffer: bytearray) -> int:
        filled = await loop.sock_recv_into(far, buffer)
        while filled < len(buffer):
            filled += await loop.sock_recv_into(far, memoryview(buffer)[filled:])
        return filled

    return _one_way(lambda data: loop.sock_sendall(near, data), receive)


async def over_streams(stack: AsyncExitStack) -> Transfer:
    return await _over_streams(streams, stack)


async def over_messages(stack: AsyncExitStack) -> Transfer:
    async with messages.listen("localhost", 0) as listener:
        near = await stack.enter_async_context(messages.connect("localhost", listener.port))
        far = await stack.enter_async_context(listener.accept())
    return _one_way(near.send, far.recv_into)


async def _over_dask(scheme: str, stack: AsyncExitStack) -> Transfer:
    from distributed.comm import connect, listen
    from distributed.protocol import to_serialize

    accepted: asyncio.Queue[Any] = asyncio.Queue()
    async with listen(f"{scheme}://127.0.0.1:0", accepted.put) as listener:
        near = await connect(listener.contact_address)
        far = await accepted.get()
    stack.push_async_callback(near.close)
    stack.push_async_callback(far.close)

    async def receive(_: bytearray) -> Any:
        return (await far.read())["data"]

    return _one_way(lambda array: near.write({"data": to_serialize(array)}), receive, _array)


async def over_dask(stack: AsyncExitStack) -> Transfer:
    return await _over_dask("rdma", stack)


async def over_dask_tcp(stack: AsyncExitStack) -> Transfer:
    return await _over_dask("tcp", stack)


def _calls(call: Callable[[Any], Awaitable[int]]) -> Transfer:
    async def transfer(size: int, count: int) -> None:
        if size not in arrays:
            arrays[size] = _array(_payload(size))
        for _ in range(count):
            if await call(arrays[size]) != (size - 1) % 251:
                raise AssertionError("the payload has changed")

    arrays: dict[int, Any] = {}
    return transfer


async def over_rpc(stack: AsyncExitStack) -> Transfer:
    server = rpc.Server()

    @server.method
    async def last(array: np.ndarray) -> int:
        return int(array[-1])

    listener = await stack.enter_async_context(server.listen("localhost", 0))
    client = await stack.enter_async_context(rpc.connect("localhost", listener.port))
    return _calls(lambda array: client.call("last", array))


async def over_tcp_calls(stack: AsyncExitStack) -> Transfer:
    """The least that a call over TCP can be: pickle with its buffer out of band, one at a time,
    with no call ids and no task for each."""
    (replies, requests), (reader, writer) = await _streams(asyncio, stack)

    async def serve() -> None:
        while True:
            sizes = _LENGTHS.unpack(await reader.readexactly(_LENGTHS.size))
            head, data = [await reader.readexactly(size) for size in sizes]
            writer.write(pickle.loads(head, buffers=[data])[-1:].tobytes())

    async def call(array: Any) -> int:
        buffers: list[pickle.PickleBuffer] = []
        head = pickle.dumps(array, 5, buffer_callback=buffers.append)
        requests.writelines([_LENGTHS.pack(len(head), array.nbytes), head, buffers[0].raw()])
        await requests.drain()
        return (await replies.readexactly(1))[0]

    stack.callback(asyncio.create_task(serve()).cancel)
    return _calls(call)
