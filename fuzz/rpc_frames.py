"""Fuzz RPC frames and the values in them: `python fuzz/rpc_frames.py -max_total_time=60`.

The input is what follows a frame's header. Parsing it may only refuse it, and an array that comes
out must lie within the bytes that went in.
"""

import sys
import warnings
from contextlib import suppress
from dataclasses import dataclass

import atheris
import from_source  # noqa: F401
import numpy as np
from msgspec.msgpack import Ext, encode

with atheris.instrument_imports(include=["aiordma.rpc"]):
    from aiordma import RemoteRegion
    from aiordma._engine import Gather
    from aiordma._pipe.wire import Violation
    from aiordma.rpc import _frames as frames
    from aiordma.rpc._codec import ARRAY, UNTYPED, Malformed
    from aiordma.rpc._errors import Refusal
    from aiordma.rpc._methods import Method

DTYPES = ["<f4", "|u1", "|O", "|V0", "|V3", "<U1", "<M8[s]", "T", "(2,)u1", "u1,O", ""]


@dataclass
class Layer:
    weights: np.ndarray
    where: RemoteRegion | None = None


async def handler(
    a: np.ndarray | None, b: dict[str, bytes] | None = None, *layers: Layer, **rest: int
) -> None: ...


METHOD = Method("handler", handler)


def some_dtype(data: atheris.FuzzedDataProvider, depth: int = 0) -> object:
    small = data.ConsumeIntInRange
    if depth < 2 and not small(0, 2):
        return [
            [data.ConsumeUnicodeNoSurrogates(1), some_dtype(data, depth + 1), [small(-1, 3)]][
                : small(2, 3)
            ]
            for _ in range(small(0, 3))
        ]
    return data.PickValueInList(DTYPES) or data.ConsumeUnicodeNoSurrogates(8)


def some_rest(data: atheris.FuzzedDataProvider) -> tuple[int, bytes]:
    """Raw bytes, or an array that is well enough formed to reach NumPy."""
    small = data.ConsumeIntInRange
    if data.ConsumeBool():
        return data.PickValueInList([0, frames.ATTACHED]), data.ConsumeBytes(200)
    shape = [small(-1, 4) << data.PickValueInList([0, 0, 0, 60]) for _ in range(small(0, 3))]
    content = bytes(small(0, 32))
    fields = some_dtype(data), shape, data.PickValueInList([content, 0, 1])
    body = encode([Ext(ARRAY, encode(fields))])
    whole = b"".join(frames.with_attachments(0, 0, body, [content]))
    return frames.ATTACHED, whole[frames.HEADER.size :]


def test_one_input(raw: bytes) -> None:
    kind, rest = some_rest(atheris.FuzzedDataProvider(raw))
    try:
        body, attachments = frames.split_rest(kind, Gather([rest]))
    except Violation:
        return
    with suppress(Violation):
        assert "\n" not in str(frames.parse_error(body))
    with suppress(Violation):
        options, _ = frames.split_options(body)
        assert options.timeout is None or options.timeout >= 0
    for has_keywords in False, True:
        with suppress(Refusal):
            METHOD.arguments(body, attachments, has_keywords)
    if body and (unpacker := METHOD.by_first_byte.get(body[0])):
        with suppress(Malformed):
            unpacker.unpack(body, ())
    with suppress(Malformed):
        value = UNTYPED.unpack(body, attachments)
        for array in value if isinstance(value, list) else ():
            if isinstance(array, np.ndarray):
                assert not array.dtype.hasobject
                assert len(array.tobytes()) <= len(rest)


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # NumPy's, about old spellings of dtypes
    atheris.Setup(sys.argv, test_one_input)
    atheris.Fuzz()
