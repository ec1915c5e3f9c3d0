"""DLPack wherever a buffer goes, with no library but NumPy."""

import subprocess
import sys
import weakref

import numpy as np
import pytest
from foreign import Foreign, Legacy
from helpers import ALL_ACCESS, PYTHON
from msgspec.msgpack import Ext, encode

from aiordma import Access, UnsupportedError
from aiordma._engine import byte_view
from aiordma._pipe import Feature
from aiordma.rpc._codec import TENSOR, UNTYPED, Malformed, Packer
from aiordma.rpc._frames import HEADER, RESULT

GRID = np.arange(24, dtype=np.int32).reshape(4, 6)
VIEWS = [GRID, GRID.T, GRID[1:3], GRID[::-1, 1::2], GRID[2, 3, ...], GRID[:0], GRID > 7]


@pytest.mark.anyio
async def test_every_operation_takes_a_tensor(qp_pair):
    a, b = qp_pair
    for view in VIEWS:
        await a.send(Foreign(view))
        assert await b.recv() == view.tobytes()
    source = np.arange(20_000, dtype=np.float32)
    middle, back = np.zeros_like(source), np.zeros_like(source)
    async with b.device.register(Foreign(middle), access=ALL_ACCESS) as region:
        await a.write(Foreign(source), region.remote)
        await a.read(Foreign(back), region.remote)
        assert region.view == middle.tobytes() == back.tobytes() == source.tobytes()


@pytest.mark.anyio
async def test_a_destination_is_refused_unless_writing_it_changes_the_tensor(pair):
    frozen = np.zeros(4, np.uint8)
    frozen.flags.writeable = False
    expanded = np.lib.stride_tricks.as_strided(np.zeros(1, np.uint8), (4,), (0,))
    async with pair() as (a, b), b.device.alloc(4, access=ALL_ACCESS) as region:
        await b.send(Legacy(np.arange(4, dtype=np.uint8)))
        for tensor, why in [
            (Foreign(frozen), "read-only"),
            (Foreign(frozen.copy(), flags=2), "read-only"),  # the producer made a copy
            (Legacy(frozen.copy()), "read-only"),
            (Foreign(expanded), "expanded"),
        ]:
            with pytest.raises(ValueError, match=why):
                await a.recv_into(tensor)
            with pytest.raises(ValueError, match=why):
                await a.read(tensor, region.remote)
            with pytest.raises(ValueError, match=why):
                await a.device.register(tensor, access=Access.REMOTE_WRITE)
        assert await a.recv_into(Foreign(target := frozen.copy())) == 4
        assert list(target) == [0, 1, 2, 3]


def test_the_optional_fields_of_a_capsule():
    assert byte_view(Foreign(GRID, strides=0)) == GRID.tobytes()
    assert byte_view(Foreign(GRID[0], byte_offset=24)) == GRID[1].tobytes()
    assert byte_view(Foreign(GRID[:0], data=0)) == b""
    assert byte_view(Foreign(GRID, device=3)) == GRID.tobytes()  # pinned by CUDA


@pytest.mark.parametrize(
    ("fields", "error", "text"),
    [
        ({"device": 2}, UnsupportedError, "CUDA memory, and this call takes only host"),
        ({"device_type": 10}, UnsupportedError, "ROCm memory"),
        ({"major": 2}, TypeError, "DLPack 2"),
        ({"code": 17, "bits": 4}, TypeError, "as uint8"),
        ({"data": 0}, ValueError, "no memory"),
    ],
)
def test_a_tensor_that_cannot_be_used_says_why(fields, error, text):
    with pytest.raises(error, match=text):
        byte_view(Foreign(GRID, **fields))


def test_a_view_holds_its_tensor_and_then_frees_it():
    array = np.ones(4, np.uint8)
    alive = weakref.ref(array)
    view = byte_view(Foreign(array))
    del array
    assert alive() is not None
    del view
    assert alive() is None


@pytest.mark.anyio
async def test_an_unknown_librarys_tensor_arrives_as_a_numpy_array(serve):
    async def echo(value: np.ndarray):
        return value

    async with serve(echo) as client:
        for view in [*VIEWS, np.arange(50_000.0)]:
            np.testing.assert_array_equal(
                await client.call("echo", Foreign(view)), view, strict=True
            )
        with pytest.raises(UnsupportedError, match="ROCm"):
            await client.call("echo", Foreign(GRID, device=10))


def test_the_wire_format_and_a_peer_without_it():
    tensor = Foreign(np.array([1, 2], np.int16))
    frame = Packer(features=Feature.TENSORS).frame(RESULT, 1, b"", tensor)
    assert frame[HEADER.size :] == b"\xc7\x15\x04\x94\xa5numpy\xa5int16\x91\x02\xc4\x04\1\0\2\0"
    with pytest.raises(UnsupportedError, match="too old"):
        Packer().frame(RESULT, 1, b"", tensor)


def test_without_its_library_a_tensor_is_a_numpy_array_or_a_clear_error(monkeypatch):
    def unpack(*fields):
        return UNTYPED.unpack(encode(Ext(TENSOR, encode(fields))), ())

    for name in "torch", "jax", "ml_dtypes":
        monkeypatch.setitem(sys.modules, name, None)
    for library in "torch", "jax", "antigravity":
        assert unpack(library, "uint8", [2], b"ab").tolist() == [97, 98]
    assert "antigravity" not in sys.modules
    for fields, text in [
        (("torch", "complex32", [1], bytes(4)), "Install the tensor's library"),
        (("torch", "object", [1], bytes(8)), "unknown"),
        (("torch", "uint8", [-1, -1], b"a"), "malformed"),
        (("torch", "uint8", [1 << 40], b"a"), "does not fit"),
    ]:
        with pytest.raises(Malformed, match=text):
            unpack(*fields)


@pytest.mark.soft
def test_importing_aiordma_imports_no_array_library():
    code = "import sys, aiordma.rpc; print({'numpy', 'torch', 'jax'} & set(sys.modules))"
    assert subprocess.check_output([*PYTHON, "-c", code], text=True) == "set()\n"
