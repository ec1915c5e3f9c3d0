"""A peer that speaks the message protocol frame by frame, so that it can break it."""

from contextlib import asynccontextmanager

import aiordma
from aiordma.messages._handshake import Handshake, greeting
from aiordma.messages._wire import BEGIN, SIZE, SLOT_BYTES, WINDOW, Terms

TERMS = Terms(WINDOW, SLOT_BYTES, 1 << 30)


def frame(kind, body=b"", credits=0):
    return bytes([kind, credits]) + body


def begin(size, first=b""):
    return frame(BEGIN, SIZE.pack(size) + first)


def hello():
    frames = []
    Handshake(frames.append, TERMS, None, is_client=True)
    return frames[0]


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
