"""torch's and JAX's own tensors. Each test imports them, so that collecting the suite does not."""

import numpy as np
import pytest
from helpers import ALL_ACCESS

from aiordma import Access, rpc, tensors

pytestmark = [pytest.mark.frameworks, pytest.mark.anyio, pytest.mark.one_loop]

DTYPES = ["float32", "int32", "bfloat16", "float8_e4m3fn", "float8_e5m2", "bool", "complex64"]


@pytest.fixture
def torch():
    import torch

    return torch


@pytest.fixture
def jax():
    import jax

    return jax


async def echo(value):
    return value


def torch_views(torch):
    for name in DTYPES:
        grid = (torch.arange(3000) % 7).reshape(50, 60).to(getattr(torch, name))
        yield from (grid, grid.T, grid[3:5, ::2], grid[2, 3], grid[:0], grid[:1].expand(3, 60))
    yield torch.nn.Parameter(torch.rand(3, 4))
    yield torch.rand(5, dtype=torch.complex64).conj()
    yield torch.rand(5, dtype=torch.complex64).conj().imag


def bytes_of(torch, tensor):
    plain = torch.empty(tensor.numel(), dtype=tensor.dtype)
    plain.view(tensor.shape).copy_(tensor.detach())
    return plain.view(torch.uint8).numpy().tobytes()


async def test_torch_tensors_are_sent_as_their_values(torch, pair):
    async with pair() as (a, b):
        for tensor in torch_views(torch):
            await a.send(tensor)
            assert await b.recv() == bytes_of(torch, tensor)


async def test_a_parameter_is_filled_in_place(torch, qp_pair):
    a, b = qp_pair
    theirs = torch.rand(100, 100).bfloat16()
    mine = torch.nn.Parameter(torch.zeros_like(theirs))
    async with b.device.register(theirs, access=ALL_ACCESS) as region:
        await a.read(mine, region.remote)
    assert torch.equal(mine, theirs)
    assert mine.requires_grad


async def test_torch_tensors_that_cannot_be_used(torch, jax, pair):
    freed = torch.zeros(8)[4:]
    freed.untyped_storage().resize_(0)
    async with pair() as (a, _):
        for tensor, error, text in [
            (torch.zeros(1).expand(4), ValueError, "expanded"),
            (torch.zeros(4, dtype=torch.complex64).conj(), ValueError, "read-only"),
            (jax.numpy.zeros(4), ValueError, "read-only"),
            (jax.numpy.zeros(4, "bfloat16"), ValueError, "read-only"),
            (jax.numpy.zeros(4, "int4"), TypeError, "in place"),
            (torch.zeros(4, device="meta"), ValueError, "no memory"),
            (freed, ValueError, "no memory"),
            (torch.eye(2).to_sparse(), TypeError, "in place"),
        ]:
            with pytest.raises(error, match=text):
                await a.recv_into(tensor)


async def test_a_value_arrives_as_the_kind_of_array_that_was_sent(torch, jax, serve):
    async with serve(echo) as client:
        for tensor in torch_views(torch):
            (back,) = await client.call("echo", [tensor])
            assert (type(back), back.dtype, back.shape) == (
                torch.Tensor,
                tensor.dtype,
                tensor.shape,
            )
            assert bytes_of(torch, back) == bytes_of(torch, tensor)
        for name in DTYPES:
            grid = (np.arange(3000) % 7).reshape(50, 60).astype(name)
            for view in grid, grid.T, grid[2, 3, ...], grid[:0]:
                for array in view, jax.numpy.asarray(view):
                    back = await client.call("echo", array)
                    assert (type(back), back.dtype) == (type(array), array.dtype)
                    assert (back.shape, back.tobytes()) == (view.shape, view.tobytes())


async def test_an_annotation_converts_between_libraries(torch, jax, serve):
    async def kinds(a: torch.Tensor, b: dict[str, jax.Array], c: np.ndarray | None):
        c[0] = a[0] = 5  # each is writable
        return [a, b["b"], c]

    sent = [torch.ones(2000).bfloat16(), jax.numpy.ones(2000, "bfloat16")]
    async with serve(kinds) as client:
        for value in *sent, np.ones(2000, "bfloat16"):
            a, b, c = await client.call("kinds", value, {"b": value}, value)
            assert (a.dtype, b.dtype, c.dtype) == (torch.bfloat16, "bfloat16", "bfloat16")
            assert isinstance(b, jax.Array)
            assert [float(one[0] + one[-1]) for one in (a, b, c)] == [6, 2, 6]
        with pytest.raises(rpc.RemoteError, match="Expected `Tensor`, got `str`"):
            await client.call("kinds", "text", {}, None)


async def test_jax_never_rounds_what_arrives(jax, serve):
    with jax.enable_x64():
        precise = jax.numpy.asarray(np.array([1 + 2.0**-40]))
    async with serve(echo) as client:
        assert float((await client.call("echo", precise))[0]) == 1 + 2.0**-40


async def test_a_models_weights_are_pulled_in_place(torch, qp_pair):
    def model():
        layers = torch.nn.Sequential(
            torch.nn.Embedding(20, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 20)
        )
        layers[2].weight = layers[0].weight
        layers.register_buffer("scales", torch.rand(4, 6).to(torch.float8_e4m3fn).T)
        return layers.eval()

    (a, b), trained, served = qp_pair, model(), model()
    async with (
        tensors.register(b.device, trained.state_dict(), access=ALL_ACCESS) as theirs,
        tensors.register(a.device, served.state_dict(keep_vars=True)) as mine,
    ):
        await mine.pull(a, theirs.remote)
    assert torch.equal(served(torch.arange(20)), trained(torch.arange(20)))
    assert bytes_of(torch, served.scales) == bytes_of(torch, trained.scales)


async def test_each_library_names_a_dtype_alike(torch, jax, qp_pair):
    a, b = qp_pair
    arrays = {name: np.arange(6).astype(name) for name in DTYPES}
    targets = {name: torch.zeros(2, dtype=getattr(torch, name)) for name in DTYPES}
    for sources in arrays, {name: jax.numpy.asarray(one) for name, one in arrays.items()}:
        async with (
            tensors.register(b.device, sources, access=Access.REMOTE_READ) as theirs,
            tensors.register(a.device, targets) as mine,
        ):
            await mine.pull(a, theirs.remote.pages(torch.tensor([5, 2])))
        for name, target in targets.items():
            assert bytes_of(torch, target) == arrays[name][[5, 2]].tobytes()
            target.zero_()
