"""The frames of the RPC protocol, one to a message, with no I/O. See docs/protocol.md."""

import struct
from collections.abc import Generator, Sequence
from io import BytesIO
from typing import Any

import msgspec

from .._pipe import Violation
from ._errors import RemoteError

SERVICE = "rpc"
HEADER = struct.Struct("!BQ")  # the kind with its flags, and the call's id

# From the client.
CALL = 1
STREAM = 2
CANCEL = 3
MORE = 4
# From the server. A call ends with RESULT, END or ERROR.
WELCOME = 5  # in place of an id, how many calls may be open at once
RESULT = 6
ITEM = 7
END = 8
ERROR = 9

KEYWORDS = 0x40
ATTACHED = 0x80

COUNT = struct.Struct("!H")
MAX_ATTACHMENTS = 0xFFFF
STREAM_WINDOW = 8  # items that a stream may send before the first MORE
MAX_CALLS = 1 << 30  # a WELCOME that allows more counts as this
MAX_NAME_BYTES = 255
MAX_TEXT_BYTES = 3000
MIN_MAX_SIZE = 4096  # so that any error fits

Attachments = Sequence[BytesIO]
Frame = bytes | list[Any]  # as `messages.Connection.send` takes it

_error_decoder = msgspec.msgpack.Decoder(tuple[str, str])


def name_field(method: str) -> bytes:
    if not isinstance(method, str):
        raise TypeError(f"a method's name must be a string, not {type(method).__name__}")
    name = method.encode()
    if not 0 < len(name) <= MAX_NAME_BYTES:
        raise ValueError(f"a method's name must be from 1 to {MAX_NAME_BYTES} bytes long")
    return bytes([len(name)]) + name


def with_attachments(kind: int, call_id: int, body: bytes, attachments: list[Any]) -> Frame:
    table = struct.pack(f"!H{len(attachments)}Q", len(attachments), *map(len, attachments))
    return [HEADER.pack(kind | ATTACHED, call_id) + table, body, *attachments]


def parse_rest(kind: int, size: int) -> Generator[int, BytesIO, tuple[bytes, Attachments]]:
    """Split the `size` bytes after a header. It yields how many it wants next, and is sent them."""
    sizes: tuple[int, ...] = ()
    if kind & ATTACHED:
        if size < COUNT.size:
            raise Violation("sent a call or a reply that is cut short")
        (count,) = COUNT.unpack((yield COUNT.size).getvalue())
        size -= COUNT.size + 8 * count
        if size >= 0:
            sizes = struct.unpack(f"!{count}Q", (yield 8 * count).getvalue())
            size -= sum(sizes)
        if size < 0:
            raise Violation("announced more attachments than its message holds")
    body = (yield size).getvalue()
    attachments = []
    for nbytes in sizes:
        attachments.append((yield nbytes))
    return body, attachments


def split_rest(kind: int, rest: bytes) -> tuple[bytes, Attachments]:
    """`parse_rest` for bytes that are all here."""
    parser, source = parse_rest(kind, len(rest)), BytesIO(rest)
    try:
        wanted = next(parser)
        while True:
            wanted = parser.send(BytesIO(source.read(wanted)))
    except StopIteration as done:
        parsed: tuple[bytes, Attachments] = done.value
        return parsed


def error_frame(call_id: int, type_name: str, message: str) -> bytes:
    texts = _cut(type_name, MAX_NAME_BYTES), _cut(message, MAX_TEXT_BYTES)
    return HEADER.pack(ERROR, call_id) + msgspec.msgpack.encode(texts)


def parse_error(body: bytes) -> RemoteError:
    try:
        type_name, message = _error_decoder.decode(body)
    except (msgspec.DecodeError, UnicodeError):
        raise Violation("sent a malformed error") from None
    return RemoteError(_cut(type_name, MAX_NAME_BYTES), _cut(message, MAX_TEXT_BYTES))


def _cut(text: str, nbytes: int) -> str:
    return text[:nbytes].encode(errors="backslashreplace")[:nbytes].decode(errors="ignore")
