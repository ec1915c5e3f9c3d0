"""`aiordma.tensors`, with NumPy's arrays."""

import weakref
from contextlib import asynccontextmanager

import anyio
import numpy as np
import pytest
from cancelling import at_every_await
from foreign import Foreign
from helpers import ALL_ACCESS, rdma_resources
from hypothesis import given, settings
from hypothesis import strategies as st
from inside import driver_qp, pins_on

import aiordma
from aiordma import Access, ClosedError, UnsupportedError, rpc, tensors
from aiordma.tensors import RemoteTensorSet

pytestmark = pytest.mark.anyio


def numbered(*shape, dtype=np.int32):
    return np.arange(1, np.prod(shape, dtype=int) + 1).astype(dtype).reshape(shape)


@asynccontextmanager
async def both(a, b, mine, theirs, access=ALL_ACCESS):
    """Our set at `a`, and the description of the peer's at `b`, through its bytes."""
    async with (
        tensors.register(a.device, mine) as here,
        tensors.register(b.device, theirs, access=access) as there,
    ):
        yield here, RemoteTensorSet.from_bytes(there.remote.to_bytes())


async def settle(a, b):
    """On iWARP a write can complete before its data is there, but a later send cannot arrive."""
    await a.send(b"")
    await b.recv()


def state_dict():
    embedding = numbered(50, 40, dtype=np.float32)
    return {
        "embedding": embedding,
        "head": embedding,
        "transposed": numbered(30, 20, dtype=np.float16).T,
        "sliced": numbered(8, 6)[::-2, 1:4],
        "step": np.array(7),
        "empty": np.zeros((0, 3)),
        "mask": numbered(9) % 2 == 0,
        "ß": bytearray(b"any buffer"),
    }


def zeroed(state):
    for value in state.values():
        np.asarray(value)[...] = 0
    return state


def assert_equal(left, right):
    for name in left:
        np.testing.assert_array_equal(left[name], right[name], err_msg=name, strict=True)


async def test_a_state_dict_is_pulled_through_rpc_and_pushed_back(serve):
    trained, served = state_dict(), dict(reversed(zeroed(state_dict()).items()))

    async def move(theirs: RemoteTensorSet, how: str):
        connection = rpc.current_connection()
        async with tensors.register(connection.device, served) as mine:
            await getattr(mine, how)(connection, theirs)

    async with (
        serve(move) as client,
        tensors.register(client.device, trained, access=ALL_ACCESS) as weights,
    ):
        await client.call("move", weights.remote, "pull")
        assert_equal(served, state_dict())
        zeroed(trained)
        await client.call("move", weights.remote, "push")
        assert_equal(trained, state_dict())
        with pytest.raises(TypeError, match=r"its \.remote"):
            await client.call("move", weights, "pull")


async def test_pages_of_every_layer_and_some_of_their_heads(pair):
    prefill = [numbered(2, 12, 4, 8, 2) + 10_000 * layer for layer in range(3)]
    pool = np.zeros((10, 3, 2, 4, 4, 2), np.int32)  # here the layers are views of one pool
    decode = [pool[:, layer].swapaxes(0, 1) for layer in range(3)]
    async with pair() as (a, b), both(a, b, prefill, decode) as (cache, theirs):
        await cache.pages([3, 9], dim=1).narrow(3, 4, 4).push(a, theirs.pages([7, 0], dim=1))
        await settle(a, b)
    for source, target in zip(prefill, decode, strict=True):
        expected = np.zeros_like(target)
        expected[:, [7, 0]] = source[:, [3, 9], :, 4:]
        np.testing.assert_array_equal(target, expected)


@st.composite
def views(draw, shape):
    """An array with any strides, and the calls that make a view of it with this shape."""
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 1, -1, 2])) for _ in shape]
    sizes, calls = list(shape), []
    for _ in range(draw(st.integers(0, 3)) if shape else 0):
        dim, extra = draw(st.integers(0, len(shape) - 1)), draw(st.integers(0, 2))
        if draw(st.booleans()):
            pages = draw(st.permutations(range(sizes[dim] + extra)))[: sizes[dim]]
            calls.insert(0, ("pages", pages, dim))
        else:
            calls.insert(0, ("narrow", dim, draw(st.integers(0, extra)), sizes[dim]))
        sizes[dim] += extra
    base = numbered(*[sizes[dim] * abs(steps[dim]) for dim in order])
    array = base.transpose(np.argsort(order))[(*[slice(None, None, s) for s in steps], ...)]
    return base, array, calls


def viewed(thing, calls):
    for name, *args in calls:
        if not isinstance(thing, np.ndarray):
            thing = getattr(thing, name)(*args)
        elif name == "pages":
            thing = thing.take(np.array(args[0], int), args[1])
        else:
            thing = thing.take(np.arange(args[1], args[1] + args[2]), args[0])
    return thing


@pytest.mark.soft
@pytest.mark.one_loop
@settings(max_examples=80, deadline=None, database=None)
@given(
    st.lists(st.integers(0, 4), max_size=4).flatmap(lambda shape: st.tuples(*[views(shape)] * 2)),
    st.booleans(),
)
async def test_any_view_moves_what_numpy_would_and_nothing_else(ends, is_pull):
    (_, source, source_calls), (base, target, target_calls) = ends
    source *= -1
    expected = base.copy()
    expected.reshape(-1)[viewed(target, target_calls) - 1] = viewed(source, source_calls)
    async with (
        aiordma.testing.connected_pair() as (a, b),
        tensors.register(a.device, [source], access=ALL_ACCESS) as sources,
        tensors.register(
            b.device, [target], access=Access(0) if is_pull else ALL_ACCESS
        ) as targets,
    ):
        sources, targets = viewed(sources, source_calls), viewed(targets, target_calls)
        if is_pull:
            await targets.pull(b, RemoteTensorSet.from_bytes(sources.remote.to_bytes()))
        else:
            await sources.push(a, RemoteTensorSet.from_bytes(targets.remote.to_bytes()))
            await settle(a, b)
    np.testing.assert_array_equal(base, expected)


async def test_a_shard_cuts_only_the_tensors_that_it_names(qp_pair):
    whole = {"a": numbered(4, 6), "b": numbered(4, 6), "norm": numbered(6), "other": numbered(1)}
    shard = zeroed({"a": numbered(2, 6), "b": numbered(4, 3), "norm": numbered(6)})
    async with both(*qp_pair, shard, whole) as (mine, theirs):
        part = theirs.subset(mine).narrow(0, 2, 2, names=["a"]).narrow(-1, -3, 3, names=["b"])
        assert (part.names, part.shapes) == (mine.names, {"a": (2, 6), "b": (4, 3), "norm": (6,)})
        assert (part.nbytes, part.dtypes["a"], len(part), "other" in part) == (
            120,
            "int32",
            3,
            False,
        )
        await mine.pull(qp_pair[0], part)
    assert_equal(shard, {"a": whole["a"][2:], "b": whole["b"][:, 3:], "norm": whole["norm"]})


@pytest.mark.one_loop
async def test_more_runs_than_a_batch_holds(qp_pair):
    """They merge, so this posts few requests."""
    source, target = numbered(3, 7000), np.zeros((3, 7000), np.int32)
    shifted = np.roll(np.arange(7000, dtype=np.int32), 5)
    async with both(*qp_pair, [target], [source]) as (mine, theirs):
        await mine.pages(range(7000), dim=1).pull(qp_pair[0], theirs.pages(shifted, dim=1))
    assert qp_pair[0].stats().reads == 2
    np.testing.assert_array_equal(target, source[:, shifted])


@pytest.mark.soft
@pytest.mark.one_loop
async def test_a_long_run_is_pulled_in_short_requests_and_several_batches(qp_pair):
    a, b = qp_pair
    length = (128 << 18) + 3  # a batch, and 12 bytes
    source = np.arange(2 * length + 2, dtype=np.int32).reshape(2, -1)[:, 1:]
    target = np.zeros((2, length), np.int32)
    async with both(a, b, [target], [source]) as (mine, theirs):
        before = driver_qp(a).requests_posted
        await mine.pull(a, theirs)
        assert driver_qp(a).requests_posted - before == 2 * (128 // 4 + 1)
    assert a.stats().reads == 3
    assert np.array_equal(target, source)


@pytest.mark.soft
async def test_shared_memory_is_pinned_and_moved_once_and_neighbours_merge(qp_pair):
    def model():
        flat, tied = numbered(100), numbered(10)
        return {"x": flat[:60], "y": flat[60:], "embedding": tied, "head": tied}

    a, b = qp_pair
    async with both(a, b, model(), model()) as (mine, theirs):
        assert len(mine._regions[0].lkeys) == 2
        soft = driver_qp(a)
        before = soft.requests_posted
        await mine.push(a, theirs)
        assert (soft.requests_posted - before, a.stats().bytes_written) == (2, 440)


@pytest.mark.parametrize(
    ("changed", "text"),
    [
        ({"b": None}, "the peer's set has no tensor named 'b'"),
        ({"c\n": numbered(1)}, r"this set has no tensor named 'c\\n'"),
        ({"b": numbered(2, 3, dtype=np.float32)}, "'b' has the dtype 'int32' here and 'float32'"),
        ({"b": numbered(2, 3, dtype=">i4")}, "'b' has the dtype 'int32' here and '>i4'"),
        ({"b": numbered(3, 2)}, r"'b' has the shape \(2, 3\) here and \(3, 2\)"),
    ],
)
@pytest.mark.one_loop
async def test_a_mismatch_is_refused_before_anything_is_posted(qp_pair, changed, text):
    a, b = qp_pair
    mine = {"a": numbered(4), "b": numbered(2, 3)}
    other = {name: one for name, one in (mine | changed).items() if one is not None}
    async with both(a, b, mine, other) as (here, theirs):
        for move in here.pull, here.push:
            with pytest.raises(ValueError, match=text):
                await move(a, theirs)
    assert a.stats().doorbells == 0


@pytest.mark.one_loop
async def test_a_destination_that_cannot_be_written_is_refused(qp_pair):
    a, b = qp_pair
    expanded = np.lib.stride_tricks.as_strided(numbered(1), (4,), (0,))
    frozen = np.frombuffer(bytes(16), np.int32)
    for mine, theirs, access, move, text in [
        (expanded, numbered(4), ALL_ACCESS, "pull", "'0' is expanded"),
        (numbered(4), expanded, ALL_ACCESS, "push", "'0' is expanded"),
        (frozen, numbered(4), ALL_ACCESS, "pull", "'0' is read-only"),
        (Foreign(numbered(4), flags=2), numbered(4), ALL_ACCESS, "pull", "or a copy"),
        (numbered(4), frozen, Access.REMOTE_READ, "push", "REMOTE_WRITE"),
        (numbered(4), numbered(4), Access.REMOTE_WRITE, "pull", "REMOTE_READ"),
    ]:
        async with both(a, b, [mine], [theirs], access) as (here, there):
            with pytest.raises(ValueError, match=text):
                await getattr(here, move)(a, there)
    assert a.stats().doorbells == 0
    async with both(a, b, [target := numbered(4) * 0], [expanded]) as (here, there):
        await here.pull(a, there)
        assert list(target) == [1] * 4
        async with aiordma.open_device() as other, tensors.register(other, [target]) as elsewhere:
            with pytest.raises(ValueError, match="another Device"):
                await elsewhere.pull(a, there)
        with pytest.raises(TypeError, match="RemoteTensorSet, not TensorSet"):
            await here.pull(a, here)
    with pytest.raises(ClosedError):
        await here.pages([0]).pull(a, there.pages([0]))


@pytest.mark.soft
@pytest.mark.one_loop
async def test_views_take_input_as_it_comes_and_refuse_what_is_out_of_range(rdma_device):
    async with tensors.register(rdma_device, {"kv": numbered(2, 5), "scale": numbered(2)}) as mine:
        kv = mine.subset(["kv"])
        expected = kv.pages([4, 1], dim=1).remote.to_bytes()
        as_arrays = [np.array([4, 0, 1], kind)[::2] for kind in ("i8", "i4", "u2", "u8")]
        for numbers in *as_arrays, Foreign(as_arrays[1]), range(4, 0, -3), iter(as_arrays[0]):
            assert kv.pages(numbers, dim=-1).remote.to_bytes() == expected
        for view, error, text in [
            (lambda: kv.pages([0, 5], 1), ValueError, "in 'kv', page 5 is out of range"),
            (lambda: kv.pages(np.array([-1]), 1), ValueError, "page -1 is out of range"),
            (lambda: kv.pages([1 << 64]), ValueError, "out of range"),
            (lambda: kv.pages([3, 4], 1).pages([2], 1), ValueError, "page 2 is out of range"),
            (lambda: mine.pages([0], 1), ValueError, r"'scale', the shape \(2,\) has no dimension"),
            (lambda: kv.pages([[0]]), TypeError, "integer"),
            (lambda: kv.pages(np.zeros((1, 1), int)), ValueError, "one dimension"),
            (lambda: kv.pages(np.ones(2, bool)), TypeError, "not bool"),
            (lambda: kv.pages([True, False]), TypeError, "not bool"),
            (lambda: kv.pages(1), TypeError, "a list or an array"),
            (lambda: kv.narrow(1, 3, 3), ValueError, "out of range"),
            (lambda: kv.narrow(1, 3, -1), ValueError, "out of range"),
            (lambda: kv.narrow(1, 0, 1, names=["scale"]), ValueError, "no tensor named 'scale'"),
            (lambda: mine.subset("kv"), TypeError, "list of names"),
        ]:
            with pytest.raises(error, match=text):
                view()


@pytest.mark.soft
@pytest.mark.one_loop
async def test_register_names_the_tensor_that_it_refuses(rdma_device):
    for given_tensors, error, text in [
        ({"a": numbered(1), "extra": None}, TypeError, "cannot register 'extra': expected"),
        (
            {"gpu": Foreign(numbered(1), device=10)},
            UnsupportedError,
            "'gpu': the tensor is in ROCm",
        ),
        ({"fixed": b"bytes"}, ValueError, "'fixed' is read-only"),
        ({1: numbered(1), "1": numbered(1)}, ValueError, "must differ"),
        (numbered(2, 2), TypeError, "in a list"),
        ([numbered(1)] * 300_000, ValueError, "at most 262144"),
    ]:
        with pytest.raises(error, match=text):
            await tensors.register(rdma_device, given_tensors, access=Access.REMOTE_WRITE)
    async with tensors.register(rdma_device, iter([("named", numbered(0))])) as empty:
        assert empty.shapes == {"named": (0,)}


async def test_a_set_holds_its_tensors_until_it_is_closed(rdma_device):
    array = numbered(100).copy()
    alive, before = weakref.ref(array), rdma_resources()
    mine = await tensors.register(rdma_device, [array, array[:10]])
    del array
    assert alive() is not None
    await mine.subset([1]).aclose()
    assert (mine.closed, alive(), rdma_resources()) == (True, None, before)


@pytest.mark.soft
async def test_cancelling_at_every_await_leaves_nothing_pinned_and_the_qp_working(qp_pair):
    a, b = qp_pair
    source, target = ([numbered(3) + n for n in range(70)] for _ in range(2))

    async def register_and_pull():
        async with tensors.register(a.device, target) as mine:
            await mine.pull(a, there.remote)

    async with tensors.register(b.device, source, access=ALL_ACCESS) as there:
        pinned = pins_on(a.device)
        async for _ in at_every_await(register_and_pull):
            assert pins_on(a.device) == pinned
            await settle(a, b)


@pytest.mark.soft
@pytest.mark.one_loop
async def test_the_loop_turns_while_many_tensors_are_registered_and_planned(qp_pair):
    async def count_turns():
        nonlocal turns
        while True:
            await anyio.lowlevel.checkpoint()
            turns += not a.stats().doorbells

    (a, b), turns = qp_pair, 0
    source, target = numbered(3000, 2), np.zeros((3000, 2), np.int32)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(count_turns)
        async with both(a, b, list(target), list(source)) as (mine, theirs):
            registering = turns
            await mine.pull(a, theirs)
        tasks.cancel_scope.cancel()
    assert registering >= 80
    assert turns - registering >= 4
    np.testing.assert_array_equal(target, source)
