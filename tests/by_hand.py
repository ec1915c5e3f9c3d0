"""A peer that speaks the message protocol frame by frame, so that it can break it."""

from contextlib import asynccontextmanager

from release.version1 import BEGIN, frame, greeting, hello

import aiordma


def begin(size, first=b""):
    return frame(BEGIN, size.to_bytes(8, "big") + first)


def knock(listener, service="messages", **options):
    """A QP that has been let in, and has not said hello."""
    return aiordma.connect(listener.host, listener.port, private_data=greeting(service), **options)


@asynccontextmanager
async def raw_client(listener, service="messages", **options):
    async with knock(listener, service, **options) as qp:
        await qp.send(hello())
        await qp.recv()
        yield qp


async def read_to_the_end(qp):
    frames = []
    try:
        while True:
            frames.append(await qp.recv())
    except aiordma.RdmaError:
        return frames
