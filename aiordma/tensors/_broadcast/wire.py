"""The broadcast's messages. docs/protocol.md specifies them. They come from a peer."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

import msgspec

from ..._pipe import MessagePipe, MessageSettings, Violation

MAX_NAME = 200
MAX_REASON = 400
MAX_NOTE = 16 << 20
MAX_MESSAGE = 81 << 20  # a description and a note
MAX_SOURCES = 3

Address = tuple[str, Annotated[int, msgspec.Meta(ge=1, le=65535)]]


class Message(msgspec.Struct, array_like=True, tag=True):
    pass


# On a control connection.


class Join(Message):
    name: Annotated[str, msgspec.Meta(max_length=MAX_NAME)]
    port: Annotated[int, msgspec.Meta(ge=1, le=65535)]


class Joined(Message):
    is_accepted: bool


class Offer(Message):
    round: int
    description: bytes
    piece_bytes: Annotated[int, msgspec.Meta(ge=4096)]
    note: bytes


class Ready(Message):
    round: int
    can_relay: bool


class Sources(Message):
    round: int
    relays: Annotated[list[Address], msgspec.Meta(max_length=MAX_SOURCES)]


class Outcome(Message):
    round: int
    failure: Annotated[str, msgspec.Meta(max_length=MAX_REASON)] | None


class End(Message):
    round: int


# On a data connection.


class Ask(Message):
    round: int


class Grant(Message):
    description: bytes | None


class Have(Message):
    pieces: int


class Done(Message):
    pass


M = TypeVar("M", bound=Message)
encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(
    Join | Joined | Offer | Ready | Sources | Outcome | End | Ask | Grant | Have | Done
).decode


def settings_for(options: Mapping[str, Any]) -> MessageSettings:
    return MessageSettings({"max_size": MAX_MESSAGE, **options}, "broadcast", MAX_MESSAGE)


def post(pipe: MessagePipe, message: Message) -> None:
    """Queue a message of one frame. It never waits or raises."""
    pipe.enqueue(encode(message), urgent=False)


async def receive(pipe: MessagePipe, *kinds: type[M]) -> M:
    """The next message. One of any other kind ends the connection."""
    data = await pipe.recv()
    try:
        message = _decode(data)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise violation(pipe, "sent a malformed broadcast message") from None
    if not isinstance(message, kinds):
        raise violation(pipe, f"sent {type(message).__name__} out of turn")
    return message


def violation(pipe: MessagePipe, fault: str) -> Exception:
    """End the connection for the peer's fault, and give the error to raise."""
    pipe.fail(Violation(fault))
    assert pipe.error is not None
    return pipe.error
