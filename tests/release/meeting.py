"""Bringing today's code and the version 1 peer together."""

from contextlib import AsyncExitStack, asynccontextmanager

import anyio
from release import version1
from release.version1 import USUAL


async def together(*awaitables):
    """Their results, as from `asyncio.gather`, on any loop."""
    results = [None] * len(awaitables)

    async def run(index):
        results[index] = await awaitables[index]

    async with anyio.create_task_group() as tasks:
        for index in range(len(awaitables)):
            tasks.start_soon(run, index)
    return results


@asynccontextmanager
async def as_client(listener, service, terms=USUAL, secret=None):
    """The peer, connected to one of today's listeners."""
    async with version1.connect(listener.host, listener.port, service, terms) as peer:
        await peer.shake_hands(secret)
        yield peer


@asynccontextmanager
async def as_server(connect, service, terms=USUAL, secret=None, first_message=None):
    """The peer, and what `await connect(host, port)` gave, which is the caller's to close."""

    async def accept():
        peer = await stack.enter_async_context(version1.accept(listener, service, terms))
        await peer.shake_hands(secret)
        if first_message is not None:
            await peer.send(first_message)
        return peer

    async with version1.listen(service, terms) as listener, AsyncExitStack() as stack:
        yield await together(accept(), connect(listener.host, listener.port))
