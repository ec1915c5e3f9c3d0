"""Dask's frames inside messages. docs/dask.md specifies it."""

import struct
from collections.abc import Sequence
from typing import Any

from distributed.protocol.utils import host_array
from distributed.utils import ensure_memoryview

from .._pipe import MessagePipe

# A frame up to this size rides in the first message. A larger one is a message of its own, which
# the peer receives into the buffer that Dask will keep.
SMALL_FRAME = 16 << 10
_COUNT = struct.Struct("!I")


class Garbled(Exception):
    """The peer's messages are not frames."""


async def send_frames(pipe: MessagePipe, frames: Sequence[Any]) -> int:
    """Gives the bytes sent. After any exception, the connection is of no more use."""
    # As over TCP: a frame is its bytes in memory order, which is what pickle expects back.
    views = [ensure_memoryview(frame) for frame in frames]
    sizes = struct.pack(f"!I{len(views)}Q", len(views), *map(len, views))
    await pipe.send(b"".join([sizes, *(view for view in views if len(view) <= SMALL_FRAME)]))
    for view in views:
        if len(view) > SMALL_FRAME:
            await pipe.send(view)
    return len(sizes) + sum(map(len, views))


async def receive_frames(pipe: MessagePipe) -> list[memoryview]:
    """Each is writable and has a buffer of its own, so that it is aligned and freed by itself."""
    first = memoryview(await pipe.recv())
    try:
        (count,) = _COUNT.unpack_from(first)
        sizes = struct.unpack_from(f"!{count}Q", first, _COUNT.size)
    except struct.error:
        raise Garbled("the list of frames is cut short") from None
    offset = _COUNT.size + 8 * count
    if offset + sum(size for size in sizes if size <= SMALL_FRAME) != len(first):
        raise Garbled("the small frames do not have the sizes listed")
    frames = []
    for size in sizes:
        if size <= SMALL_FRAME:
            frames.append(memoryview(bytearray(first[offset : offset + size])))
            offset += size
        elif await pipe.next_size() == size:
            frames.append(host_array(size))
            if await pipe.recv_into(frames[-1]) != size:
                raise Garbled("a large frame was withdrawn")
        else:
            raise Garbled("a large frame does not have the size listed")
    return frames
