"""How values map to the wire and back, and how signatures are checked. No I/O."""

import dataclasses
import datetime
import decimal
import enum
import functools
import subprocess
import sys
import uuid
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
import numpy.typing as npt
import pytest
from helpers import PYTHON
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from msgspec.msgpack import Ext, encode

from aiordma import RemoteRegion, rpc
from aiordma._engine import Gather
from aiordma._pipe.wire import Violation
from aiordma.rpc import _codec
from aiordma.rpc._codec import ARRAY, BUFFER, Malformed, Packer, Unpacker
from aiordma.rpc._errors import Refusal
from aiordma.rpc._frames import ATTACHED, HEADER, RESULT, split_rest
from aiordma.rpc._methods import Method

pytestmark = pytest.mark.soft

LARGE = bytes(range(256)) * 100
REMOTE = RemoteRegion(addr=1 << 40, length=5, rkey=7)


@dataclasses.dataclass
class Tree:
    weights: np.ndarray | None
    children: "list[Tree]"


class Colour(enum.Enum):
    RED = "red"


class Point(msgspec.Struct):
    x: int
    where: RemoteRegion


def wire(value):
    frame = Packer().frame(RESULT, 1, b"", value)
    whole = frame if isinstance(frame, bytes) else b"".join(frame)
    return split_rest(whole[0], Gather([whole[HEADER.size :]]))


def carried(value, kind=Any):
    return Unpacker(kind).unpack(*wire(value))


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        (2**64 - 1, int),
        ((1, "a"), tuple[int, str]),
        ({1, 2}, set[int]),
        ({(1, 2): None}, dict[tuple[int, int], None]),
        (bytearray(b"ab"), bytearray),
        (memoryview(b"ab"), memoryview),
        (datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC), datetime.datetime),
        (datetime.datetime(2020, 1, 2), datetime.datetime),
        (uuid.UUID(int=5), uuid.UUID),
        (decimal.Decimal("1.10"), decimal.Decimal),
        (Colour.RED, Colour),
        (REMOTE, RemoteRegion | None),
        (Point(1, REMOTE), Point),
        (Tree(None, [Tree(None, [])]), Tree),
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_annotation_restores_the_type_with_attachments_and_without(value, kind):
    for got in carried(value, kind), carried((value, LARGE), tuple[kind, bytes])[0]:
        assert type(got) is type(value)
        assert got == value


def test_without_an_annotation_values_are_plain():
    value = [(1,), {2}, bytearray(b"a"), Point(1, REMOTE), np.int8(3), np.float32(0.5), np.False_]
    assert carried(value) == [[1], [2], b"a", {"x": 1, "where": REMOTE}, 3, 0.5, False]


@settings(max_examples=150, deadline=None, database=None)
@given(
    arrays.arrays(
        arrays.nested_dtypes(max_leaves=3), arrays.array_shapes(min_dims=0, min_side=0, max_side=9)
    )
)
def test_any_array_keeps_its_dtype_shape_and_bytes(array):
    for sent in array, array.T:
        got = carried(sent)
        assert (got.dtype, got.shape, got.tobytes()) == (sent.dtype, sent.shape, sent.tobytes())
        assert got.flags.writeable
        assert got.flags.aligned


def test_the_fields_left_out_of_a_view_are_not_sent():
    inner = np.dtype([("id", "u4"), ("password", "S8"), ("age", "u1")])
    records = np.array([(7, b"hunter22", 30)] * 2, inner)[["id", "age"]]
    for sent in records, records.view([("nested", records.dtype)]):
        assert b"hunter22" not in wire(sent)[0]
        assert carried(sent).tolist() == sent.tolist()


def test_text_is_no_buffer():
    for kind in bytes, bytearray, memoryview:
        with pytest.raises(Malformed, match="got `str`"):
            carried(("test", LARGE), tuple[kind, bytes])


def test_large_things_are_attached_without_a_copy():
    array = np.zeros(1000)
    _, body, first, second = Packer().frame(RESULT, 1, b"", [{"blob": LARGE}, Tree(array, [])])
    assert len(body) < 100
    assert first.obj is LARGE
    assert np.shares_memory(np.asarray(second), array)

    body, attachments = wire([LARGE, array])
    blob, got = Unpacker(tuple[bytes, np.ndarray]).unpack(body, attachments)
    assert blob is attachments[0].getvalue()
    assert np.shares_memory(got, np.asarray(attachments[1].getbuffer()))


def test_attachments_past_the_limit_go_inline(monkeypatch):
    monkeypatch.setattr(_codec, "MAX_ATTACHMENTS", 1)
    value = [LARGE, LARGE, np.ones(500)]
    assert len(wire(value)[1]) == 1
    assert [bytes(one) for one in carried(value)] == [bytes(one) for one in value]


def test_an_arrays_dtype_is_held_to_its_annotation():
    array = np.zeros(2, "f4")
    for kind in np.float32, np.floating, np.floating[Any], np.int8 | np.float32, Any:
        assert carried(array, npt.NDArray[kind]).dtype == "f4"
    assert carried(np.zeros(2, np.longlong), npt.NDArray[np.longlong]).dtype == "i8"
    with pytest.raises(Malformed, match="array of `float64`, got `float32`"):
        carried(array, npt.NDArray[np.float64])
    with pytest.raises(Malformed, match="ndarray"):
        carried([1, 2], np.ndarray)


def test_what_cannot_be_sent_is_refused():
    cycle = []
    cycle.append(cycle)
    reordered = np.zeros(1, "u1,u1")[["f1", "f0"]]
    for value in object(), np.array([{}]), np.ma.array([1]), np.longdouble(1), 1j, reordered:
        with pytest.raises(TypeError):
            wire([LARGE, value])
    for value in 2**64, cycle:
        with pytest.raises(ValueError, match="cannot be sent"):
            wire(value)


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"\x91" * 100_000,
        b"\xdd\x7f\xff\xff\xff",
        encode(Ext(99, b"")),
        encode(Ext(1, b"short")),
        encode(Ext(BUFFER, encode(1))),
        encode([Ext(BUFFER, encode(0))] * 2),
        encode(Ext(ARRAY, encode(["|O", [1], bytes(8)]))),
        encode(Ext(ARRAY, encode([[["field", "|O"]], [1], bytes(8)]))),
        encode(Ext(ARRAY, encode(["<f8", [1 << 40], bytes(8)]))),
        encode(Ext(ARRAY, encode(["<f8", [-1, -1], bytes(8)]))),
        encode(Ext(ARRAY, encode(["|V0", [1 << 60], b""]))),
        encode(Ext(ARRAY, encode([7, [1], bytes(8)]))),
    ],
    ids=lambda body: body[:24].hex(),
)
def test_hostile_bytes_are_only_malformed(body):
    for attachments in (), wire(LARGE)[1]:
        with pytest.raises(Malformed):
            Unpacker(Any).unpack(body, attachments)


@given(st.binary(max_size=40) | st.binary(max_size=30).map(lambda rest: b"\0\1" + bytes(7) + rest))
@settings(deadline=None, database=None)
def test_attachments_never_exceed_their_message(rest):
    try:
        body, attachments = split_rest(RESULT | ATTACHED, Gather([rest]))
    except Violation:
        return
    assert 2 + len(body) + sum(8 + len(one.getvalue()) for one in attachments) == len(rest)


async def everything(
    a: "Annotated[int, msgspec.Meta(gt=0)]",
    /,
    b: Literal["x"] = "x",
    *rest: tuple[int],
    flag: bool = False,
    **others: Colour,
) -> "Unresolvable": ...  # noqa: F821


def arguments(*args, **kwargs):
    body, attachments = wire((args, kwargs) if kwargs else args)
    args, kwargs = Method("f", everything).arguments(body, attachments, bool(kwargs))
    return tuple(args), kwargs


def test_every_kind_of_parameter_is_checked():
    assert arguments(1) == ((1,), {})
    assert arguments(1, "x", [2], [3]) == ((1, "x", (2,), (3,)), {})
    assert arguments(1, flag=True, c="red") == ((1,), {"flag": True, "c": Colour.RED})
    for args, kwargs, text in [
        ((0,), {}, "argument a: Expected `int` >= 1"),
        ((1, "y"), {}, "argument b"),
        ((1, "x", 2), {}, "argument rest"),
        ((1,), {"flag": 1}, "argument flag"),
        ((1,), {"c": "blue"}, "argument others"),
        ((1, "x"), {"b": "x"}, "multiple values"),
    ]:
        with pytest.raises(Refusal, match=text):
            arguments(*args, **kwargs)


def test_the_one_step_decoders_check_as_much():
    def decoded(*args):
        body, _ = wire(args)
        return Method("f", everything).by_first_byte[body[0]].unpack(body, ())

    assert decoded(1) == (1,)
    assert decoded(1, "x") == (1, "x")
    for args in (0,), (1, "y"):
        with pytest.raises(Malformed):
            decoded(*args)


def test_a_handler_is_checked_when_it_is_registered():
    async def opaque(things: list[subprocess.Popen]): ...

    server = rpc.Server()
    assert server.method(name="other")(everything) is everything
    server.method(functools.partial(everything, 1), name="partial")
    with pytest.raises(ValueError, match="already"):
        server.method(everything, name="other")
    with pytest.raises(TypeError, match="must be a function"):
        server.method(Point)
    with pytest.raises(TypeError, match=r"'things'.*Popen"):
        server.method(opaque)
    for kind in msgspec.Raw, dict[Point, int]:
        with pytest.raises(TypeError, match="cannot be received"):
            Unpacker(kind)


def test_what_a_partial_binds_is_out_of_a_callers_reach():
    async def named(key: int, *, store: subprocess.Popen): ...

    async def open_ended(key: int, **options: str): ...

    for handler in named, open_ended:
        method = Method("get", functools.partial(handler, store=object()))
        assert method.arguments(*wire((1,)), False) == ((1,), {})
        with pytest.raises(Refusal, match="unexpected keyword argument 'store'"):
            method.arguments(*wire(((1,), {"store": "theirs"})), True)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="lazy annotations came with Python 3.14")
def test_a_return_type_may_be_imported_for_checkers_alone():
    async def handler(point: Point) -> Unresolvable: ...  # noqa: F821

    args, _ = Method("handler", handler).arguments(*wire((Point(1, REMOTE),)), False)
    assert args == (Point(1, REMOTE),)


def test_numpy_is_optional():
    program = f"""
import sys
sys.modules["numpy"] = None
from aiordma.rpc._codec import UNTYPED, Malformed, Packer
assert UNTYPED.unpack(Packer().frame(6, 1, b"", [1, b"a"])[9:], ()) == [1, b"a"]
try:
    UNTYPED.unpack({wire(np.zeros(1))[0]!r}, ())
except Malformed as error:
    print(error)
"""
    assert "NumPy is not installed" in subprocess.check_output([*PYTHON, "-c", program], text=True)


HASHABLES = st.recursive(
    st.none() | st.integers(-5, 5) | st.text(max_size=3) | st.sampled_from([b"a", LARGE, REMOTE]),
    lambda inner: st.lists(inner, max_size=3).map(tuple),
    max_leaves=4,
)
VALUES = st.recursive(
    HASHABLES
    | st.floats(allow_nan=False)
    | st.sampled_from(["red", "2020-01-02", str(uuid.UUID(int=5)), bytes(16), "1.5"])
    | st.just(datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC)),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.sets(HASHABLES, max_size=3)
        | st.dictionaries(HASHABLES | st.sampled_from(["x", "where"]), inner, max_size=2)
    ),
    max_leaves=5,
)
KINDS = st.recursive(
    st.sampled_from(
        [
            *(Any, int, float, str, bytes, bytearray, set, frozenset, tuple, list, dict, Colour),
            *(Point, RemoteRegion, uuid.UUID, decimal.Decimal, datetime.date, datetime.datetime),
        ]
    ),
    lambda inner: st.one_of(
        inner.map(lambda kind: list[kind]),
        inner.map(lambda kind: set[kind]),
        inner.map(lambda kind: tuple[kind, ...]),
        inner.map(lambda kind: dict[Any, kind]),
    ),
    max_leaves=2,
)


@settings(max_examples=500, deadline=None, database=None)
@given(VALUES, KINDS)
@example({(0, 1)}, set)
@example([(0, LARGE)], frozenset)
@example([{(0, 1)}, LARGE], tuple[set, bytes])
def test_how_a_value_is_decoded_does_not_depend_on_what_travels_with_it(value, kind):
    async def handler(it, other=None): ...

    def outcome(decode, *args):
        try:
            return repr(decode(*args))
        except (Malformed, Refusal):
            return "refused"

    def as_an_argument(args, kwargs):
        body, attachments = wire((args, kwargs) if kwargs else args)
        return method.arguments(body, attachments, bool(kwargs))[0][0]

    def beside_an_attachment():
        return carried((value, LARGE), tuple[kind, bytes])[0]

    handler.__annotations__["it"] = kind
    method = Method("handler", handler)
    inline = encode(value, enc_hook=lambda remote: Ext(1, remote.to_bytes()))
    assert {
        outcome(carried, value, kind),
        outcome(beside_an_attachment),
        outcome(as_an_argument, (value,), {"other": 1}),
        outcome(as_an_argument, (), {"it": value}),
        outcome(as_an_argument, (value, np.zeros(500)), {}),
        outcome(as_an_argument, (value, LARGE), {}),
    } == {outcome(Unpacker(kind).unpack, inline, ())}


def test_a_scattered_view_is_sent_beside_any_number_of_values():
    assert carried([memoryview(b"abcd")[::2], *range(2000)])[0] == b"ac"
