"""The checkpoint engine, from verl's own registry, called as verl's manager calls it.

It starts no Ray. Each test imports what it needs, so that collecting the suite does not.
"""

import asyncio
import warnings
from contextlib import contextmanager

import pytest

import aiordma

pytestmark = [pytest.mark.frameworks, pytest.mark.asyncio]

BUCKET = 10_000


@pytest.fixture(scope="module")
def base():
    with warnings.catch_warnings(action="ignore"):  # verl's imports warn of each missing backend
        from verl.checkpoint_engine import base
        from verl.utils.import_utils import import_external_libs
    import_external_libs("aiordma.verl")
    return base


@pytest.fixture
def group(base):
    """`with group(workers) as update`; `update()` gives the trainers' engines and the workers'."""

    @contextmanager
    def engines(count):
        def new(**options):
            return base.CheckpointEngineRegistry.new("aiordma", bucket_size=BUCKET, **options)

        def update():
            metadata = [engine.prepare() for engine in trainers + workers]
            kind = base.CheckpointEngineRegistry.get("aiordma")
            topology = kind.build_topology(len(trainers), len(workers), metadata)
            for some, columns in zip((trainers, workers), topology, strict=True):
                assert {len(column) for column in columns.values()} == {len(some)}
                for rank, engine in enumerate(some):
                    assert isinstance(engine, base.CheckpointEngine)
                    engine.init_process_group(**{key: columns[key][rank] for key in columns})
            return trainers, workers

        trainers, workers = (
            [new(is_master=True), new(is_master=False)],
            [new() for _ in range(count)],
        )
        try:
            yield update
        finally:
            for engine in trainers + workers:
                engine.finalize()

    return engines


def model(seed):
    import torch

    torch.manual_seed(seed)
    return {
        "odd": torch.rand(3) > 0.5,
        "after odd": torch.rand(5, dtype=torch.float64),
        "larger than three buckets": torch.rand(90, 100),
        "one bucket exactly": torch.rand(BUCKET // 2).bfloat16(),
        "scalar": torch.tensor(seed),
        "empty": torch.rand(0, 4),
        "transposed": torch.nn.Parameter(torch.rand(30, 40)).T,
        "one of a column": torch.rand(1, 4)[:, 0],
        **{f"layer {n}": torch.rand(700).to(torch.float8_e4m3fn) for n in range(30)},
    }


async def load(engine, expected):
    got = {name: weight.clone() async for name, weight in engine.receive_weights(global_steps=1)}
    assert list(got) == list(expected)
    for name, weight in expected.items():
        assert (got[name].dtype, got[name].tolist()) == (weight.dtype, weight.tolist()), name


async def test_every_worker_gets_every_weight_in_each_update(group):
    async def slowly(weights):
        for weight in weights:
            yield weight

    with group(3) as update:
        for weights, wrap in (model(1), iter), (model(2), slowly), ({}, iter):
            (master, other), workers = update()
            others_weights = iter(weights.items())
            metrics, *_ = await asyncio.gather(
                master.send_weights(wrap(weights.items()), global_steps=1),
                other.send_weights(others_weights),
                *[load(worker, weights) for worker in workers],
            )
            assert metrics == {"checkpoint_engine/lost_workers": 0}
            assert next(others_weights, None) is None
            registered = [bucket.registered for bucket in master._buckets + workers[0]._buckets]
            for engine in master, other, *workers:
                engine.finalize()
            assert [one.closed for one in registered] == [True] * 4


async def test_workers_that_leave_stall_no_other(group, caplog):
    async def leave(engine):
        weights = engine.receive_weights()
        await anext(weights)
        await weights.aclose()

    with group(3) as update:
        (master, _), (early, midway, survivor) = update()
        early.finalize()
        metrics, *_ = await asyncio.gather(
            master.send_weights(model(1).items()), leave(midway), load(survivor, model(1))
        )
    assert metrics == {"checkpoint_engine/lost_workers": 2}
    assert "rollout worker 1 did not get the weights" in caplog.text


async def test_a_trainers_error_reaches_the_workers_and_the_next_update_works(group):
    def failing():
        yield from model(1).items()
        raise MemoryError

    with group(1) as update:
        (master, _), [worker] = update()
        errors = await asyncio.gather(
            master.send_weights(failing()), load(worker, {}), return_exceptions=True
        )
        assert list(map(type, errors)) == [MemoryError, aiordma.ConnectionLostError]
        update()
        await asyncio.gather(master.send_weights(model(2).items()), load(worker, model(2)))
