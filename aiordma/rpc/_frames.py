"""The frames of the RPC protocol, one to a message, with no I/O. See docs/protocol.md."""

import struct
from collections.abc import Generator, Mapping, Sequence
from io import BytesIO
from typing import Annotated, Any, Protocol

import msgspec

from .._arguments import FOR_EVER
from .._engine import Gather
from .._errors import RdmaError
from .._pipe import Violation
from ._errors import MAX_CODE_BYTES, Error, RemoteError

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
# These need `Feature.RPC_SERVICES`. So does a call's input: ITEM and END from the client, and MORE
# from the server.
CODED_ERROR = 10
GOODBYE = 11  # in place of an id, one of these:
STOPPING = 1
EVICTED = 2
# These need `Feature.RPC_PIECES`, and carry a large frame in either direction. In place of a call's
# id they have the transfer's.
OPEN = 12
PIECE = 13
ASK = 14
PLACE = 15  # the answer to ASK, and so the only one from the transfer's receiver
FILLED = 16
ABANDON = 17

OPTIONS = 0x20
KEYWORDS = 0x40
ATTACHED = 0x80

COUNT = struct.Struct("!H")
SIZE = struct.Struct("!Q")
MAX_TRANSFERS = 16  # open at once in one direction, unless `max_calls` is less
MAX_ASKS = 4  # whose bytes are not covered yet, of all those transfers
MAX_PLACE_BYTES = 2 << 20
MAX_ATTACHMENTS = 0xFFFF
STREAM_WINDOW = 8  # items that a stream may send before the first MORE
MAX_CALLS = 1 << 30  # a WELCOME that allows more counts as this
MAX_NAME_BYTES = 255
MAX_TEXT_BYTES = 3000
MAX_GOODBYE_BYTES = 200  # so that it fits in any peer's frame
MAX_METADATA_BYTES = 8192
MAX_METADATA_ENTRIES = 128
MIN_MAX_SIZE = 4096  # so that any error fits

Attachments = Sequence[BytesIO]
Frame = bytes | list[Any]  # as `messages.Connection.send` takes it

_Seconds = Annotated[float, msgspec.Meta(ge=0, le=FOR_EVER)]


class Options(msgspec.Struct, array_like=True):
    """What a request says besides its method and arguments.

    Attributes:
        timeout: Seconds after which the server cancels the handler.
        time_left: Seconds until its caller stops waiting. With an inherited deadline, that is less.
        input_at: The position or the keyword of the argument that follows as a stream.
    """

    timeout: _Seconds | None
    time_left: _Seconds | None
    metadata: dict[str, str]
    input_at: Annotated[int, msgspec.Meta(ge=0)] | str | None


class FrameHandler(Protocol):
    """A client's `Caller`, or a server's `Dispatcher`. All but the last may raise `Violation`."""

    def on_frame(self, kind: int, call_id: int, body: bytes, attachments: Attachments) -> None: ...

    def on_unreadable(self, kind: int, call_id: int, error: RdmaError) -> None: ...

    def on_end(self) -> None: ...


CodedError = tuple[str, str, str, Any]  # the type's name, the message, the code and the details

_encode = msgspec.msgpack.Encoder().encode
_options_decoder = msgspec.msgpack.Decoder(Options)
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


def checked_metadata(metadata: Mapping[str, str]) -> dict[str, str]:
    """A copy. Raises `TypeError` unless it is all strings, and `ValueError` if too large."""
    if not isinstance(metadata, Mapping):
        raise TypeError(f"metadata must be a mapping of strings, not {type(metadata).__name__}")
    if len(metadata) > MAX_METADATA_ENTRIES:
        raise ValueError(f"metadata has {MAX_METADATA_ENTRIES} entries at most")
    checked, nbytes = {}, 0
    for key, value in metadata.items():
        if not (isinstance(key, str) and isinstance(value, str)):
            kinds = f"{type(key).__name__} and {type(value).__name__}"
            raise TypeError(f"metadata's keys and values must be strings, not {kinds}")
        nbytes += len(key[: MAX_METADATA_BYTES + 1].encode())
        nbytes += len(value[: MAX_METADATA_BYTES + 1].encode())
        if nbytes > MAX_METADATA_BYTES:
            raise ValueError(f"metadata has {MAX_METADATA_BYTES} bytes at most; use an argument")
        checked[str.__str__(key)] = str.__str__(value)  # msgspec takes no subclass
    return checked


def options_field(options: Options) -> bytes:
    packed = _encode(options)
    return COUNT.pack(len(packed)) + packed


def split_options(body: bytes) -> tuple[Options, bytes]:
    """The options at the start of a request's body, and the rest of it."""
    end = COUNT.size + int.from_bytes(body[: COUNT.size])
    try:
        options = _options_decoder.decode(body[COUNT.size : end])
        if options.metadata:
            checked_metadata(options.metadata)
    except (msgspec.DecodeError, ValueError, RecursionError):
        raise Violation("sent a call whose options are malformed or too large") from None
    return options, body[end:]


def reissued(request: Frame, call_id: int, options: bytes) -> Frame:
    """A request with another id, and an `options_field` or b"". Attachments are not copied."""
    first = request if isinstance(request, bytes) else request[0]
    header = HEADER.pack(first[0] | OPTIONS if options else first[0], call_id)
    if isinstance(request, bytes):
        return b"".join((header, options, request[HEADER.size :]))
    return [header + first[HEADER.size :] + options, *request[1:]]


def size_of(frame: Frame) -> int:
    return len(frame) if isinstance(frame, bytes) else sum(map(len, frame))


def more_frame(call_id: int, items: int) -> bytes:
    return HEADER.pack(MORE, call_id) + COUNT.pack(items)


def goodbye_frame(why: int, text: str = "") -> bytes:
    return HEADER.pack(GOODBYE, why) + _cut(text, MAX_GOODBYE_BYTES).encode()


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


def split_rest(kind: int, rest: Gather) -> tuple[bytes, Attachments]:
    """`parse_rest` for bytes that are all here."""
    parser = parse_rest(kind, len(rest))
    try:
        wanted = next(parser)
        while True:
            wanted = parser.send(BytesIO(rest.take(wanted)))
    except StopIteration as done:
        parsed: tuple[bytes, Attachments] = done.value
        return parsed


def split_header(message: Gather) -> tuple[int, int]:
    """Take the kind and the id from the start of a frame."""
    if len(message) < HEADER.size:
        raise Violation("sent a call or a reply with no header")
    return HEADER.unpack(message.take(HEADER.size))


def error_frame(call_id: int, type_name: str, message: str) -> bytes:
    texts = _cut(type_name, MAX_NAME_BYTES), _cut(message, MAX_TEXT_BYTES)
    return HEADER.pack(ERROR, call_id) + msgspec.msgpack.encode(texts)


def parse_error(body: bytes) -> RemoteError:
    try:
        type_name, message = _error_decoder.decode(body)
    except (msgspec.DecodeError, UnicodeError):
        raise Violation("sent a malformed error") from None
    return RemoteError(_cut(type_name, MAX_NAME_BYTES), _cut(message, MAX_TEXT_BYTES))


def fields_of(error: Error) -> CodedError:
    type_name = _cut(type(error).__name__, MAX_NAME_BYTES)
    return type_name, _cut(error.message, MAX_TEXT_BYTES), str.__str__(error.code), error.details


def coded_error(fields: CodedError) -> RemoteError:
    type_name, message, code, details = fields
    error = RemoteError(_cut(type_name, MAX_NAME_BYTES), _cut(message, MAX_TEXT_BYTES))
    error.code, error.details = _cut(code, MAX_CODE_BYTES), details
    return error


def _cut(text: str, nbytes: int) -> str:
    return text[:nbytes].encode(errors="backslashreplace")[:nbytes].decode(errors="ignore")
