"""Reading version 1's RPC frames, in any form that docs/protocol.md allows.

Do not change it to suit the product. The frames that the tests send are literal bytes.
"""

from typing import Any, NamedTuple

from msgspec.msgpack import decode
from release.version1 import number

NAMES = {
    0x01: "CALL",
    0x02: "STREAM",
    0x03: "CANCEL",
    0x04: "MORE",
    0x05: "WELCOME",
    0x06: "RESULT",
    0x07: "ITEM",
    0x08: "END",
    0x09: "ERROR",
}


class Region(NamedTuple):
    where: bytes


class Array(NamedTuple):
    descr: Any
    shape: list[int]
    data: bytes


class Frame(NamedTuple):
    """`value` is (method, args, kwargs) for a CALL or a STREAM, and the count for a MORE."""

    kind: str
    id: bytes
    value: Any = None


def parse(message):
    assert len(message) >= 9
    first, call_id, body = message[0], message[1:9], message[9:]
    kind = NAMES[first & 0x3F]
    attachments = {}
    if first & 0x80:
        count = number(body[:2])
        sizes = [number(body[2 + 8 * index : 10 + 8 * index]) for index in range(count)]
        body = body[2 + 8 * count :]
        for index in reversed(range(count)):
            start = len(body) - sizes[index]
            assert start >= 0
            body, attachments[index] = body[:start], body[start:]

    def extension(code, data):
        if code == 1:
            assert len(data) == 20
            return Region(bytes(data))
        if code == 2:
            descr, shape, where = decode(data)
            return Array(descr, shape, where if type(where) is bytes else attachments.pop(where))
        assert code == 3, f"the extension {code}"
        return attachments.pop(decode(data))

    if kind in ("CALL", "STREAM"):
        method, arguments = body[1 : 1 + body[0]], decode(body[1 + body[0] :], ext_hook=extension)
        args, kwargs = arguments if first & 0x40 else (arguments, {})
        return Frame(kind, call_id, (method.decode(), args, kwargs))
    assert not first & 0x40
    if kind in ("RESULT", "ITEM"):
        return Frame(kind, call_id, decode(body, ext_hook=extension))
    if kind == "ERROR":
        return Frame(kind, call_id, decode(body, type=tuple[str, str]))
    assert len(body) == (2 if kind == "MORE" else 0)
    return Frame(kind, call_id, number(body) if body else None)
