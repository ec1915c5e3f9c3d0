"""The soft device's wire format, version 1. docs/soft-device.md specifies it."""

import struct
from collections.abc import Iterator
from typing import NamedTuple, NoReturn

GREETING = b"aiordma-soft-1"  # opens the payload of a link's first frame, and of the answer
MAX_PAYLOAD = 256 << 10
MAX_HANDSHAKE_PAYLOAD = 256

# Setting up.
CONNECT, ACCEPT, REJECT, READY, JOIN, SILENCE = range(1, 7)
# Requests.
SEND, WRITE, READ, COMPARE_SWAP, FETCH_ADD = range(16, 21)
# Responses.
ACK, NAK, DATA = range(32, 35)

_KINDS = frozenset([*range(1, 7), *range(16, 21), *range(32, 35)])
_HEADER = struct.Struct("!B?HIQIIIIQ")
OPERANDS = struct.Struct("!QQ")


class ProtocolViolation(Exception):
    """The other end is not a well-behaved soft device."""


class Frame(NamedTuple):
    kind: int
    has_imm: bool = False
    status: int = 0
    psn: int = 0  # counts a link's requests, from 0
    total: int = 0  # the whole request's size; a large one takes several frames
    offset: int = 0
    imm: int = 0
    rkey: int = 0
    addr: int = 0
    payload: bytes | memoryview = b""

    def encode(self) -> bytes:
        return _HEADER.pack(*self[:3], len(self.payload), *self[3:9]) + self.payload


def out_of_turn(frame: Frame) -> NoReturn:
    raise ProtocolViolation(f"a frame of kind {frame.kind} out of turn")


class Parser:
    """Bytes to frames. It holds one unfinished frame at most."""

    def __init__(self) -> None:
        self.max_payload = MAX_HANDSHAKE_PAYLOAD
        self._unfinished = bytearray()
        self._needed = 0

    def feed(self, data: bytes) -> Iterator[Frame]:
        if self._unfinished:
            self._unfinished += data
            if len(self._unfinished) < self._needed:
                return
            view, self._unfinished = memoryview(self._unfinished), bytearray()
        else:
            view = memoryview(data)
        start, size = 0, len(view)
        while start < size:
            end = body = start + _HEADER.size
            if body <= size:
                kind, has_imm, status, length, *rest = _HEADER.unpack_from(view, start)
                if kind not in _KINDS or length > self.max_payload:
                    raise ProtocolViolation(f"a frame of kind {kind} and {length} bytes")
                end += length
            if end > size:
                self._unfinished += view[start:]
                self._needed = end - start
                return
            start = end
            yield Frame._make((kind, has_imm, status, *rest, view[body:end]))
