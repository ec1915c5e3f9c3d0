"""The examples that move a language model and its KV cache, with a tiny GPT-2."""

import asyncio
import copy
import runpy
from contextlib import asynccontextmanager

import pytest
from helpers import PYTHON, ROOT, child, read_line

pytestmark = [
    pytest.mark.frameworks,
    pytest.mark.anyio,
    pytest.mark.one_loop,
    pytest.mark.asyncio_only,
    pytest.mark.usefixtures("rdma_device"),
]


@pytest.fixture(scope="module")
def model():
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    # With the default, smaller weights, the next token would hardly depend on the earlier ones.
    config = GPT2Config(
        vocab_size=200, n_positions=64, n_embd=32, n_layer=4, n_head=4, initializer_range=0.5
    )
    return GPT2LMHeadModel(config).eval()


@asynccontextmanager
async def served(example, role, model, folder):
    """Gives the example's names, and the address of a process that has that role in it."""
    path = ROOT / "examples" / example
    model.save_pretrained(folder)
    async with child(*PYTHON, path, role, folder) as process:
        names = await asyncio.to_thread(runpy.run_path, str(path))
        yield names, f"localhost:{(await read_line(process)).split()[-1]}"


async def test_a_workers_logits_come_to_equal_the_trainers(model, tmp_path, capsys):
    async with served("weight_push.py", "worker", model, tmp_path) as (example, address):
        await example["trainer"](copy.deepcopy(model), address)
    expected = f"{address} took 53 tensors. Logits equal: False before, True now\n"
    assert capsys.readouterr().out == expected


async def test_decode_generates_what_one_process_does(model, tmp_path, capsys):
    async with served("prefill_decode.py", "prefill", model, tmp_path) as (example, address):
        await example["decode"](model, address)
    assert capsys.readouterr().out.count("is what one process generates: True\n") == 3
