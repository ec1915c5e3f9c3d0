"""A prefill process hands a paged KV cache to a decode process, while other requests are cancelled.

    python prefill_decode.py prefill MODEL [HOST [PORT]]
    python prefill_decode.py decode MODEL HOST:PORT

MODEL is a GPT-2: a folder, or a name on the model hub such as distilbert/distilgpt2. It needs torch
and transformers. Decode lends each request's pages, and prefill writes them a layer at a time. A
cancelled request's pages go straight to the next one, which is safe once their lease has ended.
"""

import asyncio
import math
import random
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager

import torch
from transformers import DynamicCache, GPT2LMHeadModel

import aiordma
from aiordma import Access, rpc, tensors

PAGES, PAGE_TOKENS = 64, 4
PROMPT_LENGTHS, NEW_TOKENS = (6, 13, 17), 8


class PagedCache:
    """Each layer is (K and V, pages, heads, tokens, head size)."""

    def __init__(self, model: torch.nn.Module) -> None:
        heads = model.config.num_attention_heads
        shape = 2, PAGES, heads, PAGE_TOKENS, model.config.hidden_size // heads
        self.layers = [torch.zeros(shape) for _ in range(model.config.num_hidden_layers)]
        self.free = random.sample(range(PAGES), PAGES)

    @contextmanager
    def pages_for(self, tokens: int) -> Iterator[list[int]]:
        count = math.ceil(tokens / PAGE_TOKENS)
        if count > len(self.free):
            raise MemoryError(f"{count} pages are wanted, and {len(self.free)} are free")
        pages = [self.free.pop() for _ in range(count)]
        try:
            yield pages
        finally:
            self.free += pages

    def store(self, pages: list[int], past: DynamicCache) -> None:
        for layer, computed in zip(self.layers, past.layers, strict=True):
            both = torch.cat([computed.keys, computed.values])
            for page, part in zip(pages, both.split(PAGE_TOKENS, dim=2), strict=True):
                layer[:, page, :, : part.shape[2]] = part

    def load(self, pages: list[int], tokens: int) -> DynamicCache:
        past = DynamicCache()
        for number, layer in enumerate(self.layers):
            both = layer[:, pages].transpose(1, 2).flatten(2, 3)[:, :, :tokens]
            past.update(both[:1], both[1:], number)
        return past


@torch.no_grad()
def compute_past(model: torch.nn.Module, tokens: list[int]) -> DynamicCache:
    model.transformer(torch.tensor([tokens]), past := DynamicCache())
    return past


@torch.no_grad()
def generate(model: torch.nn.Module, tokens: list[int], past: DynamicCache) -> list[int]:
    """The likeliest continuation of what `past` holds, followed by `tokens`."""
    generated = []
    for _ in range(NEW_TOKENS):
        tokens = [int(model(torch.tensor([tokens]), past).logits[0, -1].argmax())]
        generated += tokens
    return generated


async def prefill(model: torch.nn.Module, host: str = "localhost", port: str = "0") -> None:
    cache = PagedCache(model)
    server = rpc.Server()

    @server.method
    async def fill(tokens: list[int], theirs: tensors.RemoteTensorSet) -> AsyncIterator[str]:
        """Gives each layer's name once it has been written."""
        with cache.pages_for(len(tokens)) as pages:
            cache.store(pages, await asyncio.to_thread(compute_past, model, tokens))
            mine = registered.pages(pages, dim=1)
            for layer in mine:
                await mine.subset([layer]).push(rpc.current_connection(), theirs.subset([layer]))
                yield layer

    async with (
        aiordma.open_device() as device,
        tensors.register(device, cache.layers) as registered,
        server.listen(host, int(port), device=device) as listener,
    ):
        print(f"listening on port {listener.port}", flush=True)
        await listener.wait_closed()


async def decode(model: torch.nn.Module, address: str) -> None:
    cache = PagedCache(model)
    host, _, port = address.rpartition(":")

    async def request(prompt: list[int], first_layer: asyncio.Event | None = None) -> list[int]:
        *known, last = prompt
        with cache.pages_for(len(known)) as pages:
            async with (
                client.lend(registered.pages(pages, dim=1)) as lease,
                client.stream("fill", known, lease.remote) as layers,
            ):
                async for _ in layers:
                    if first_layer is not None:
                        first_layer.set()
            past = cache.load(pages, len(known))
        return await asyncio.to_thread(generate, model, [last], past)

    async def request_after_a_cancelled_one(prompt: list[int]) -> list[int]:
        first_layer = asyncio.Event()
        async with asyncio.TaskGroup() as tasks:
            other = tasks.create_task(request(prompt[::-1], first_layer))
            await first_layer.wait()
            other.cancel()  # while its later layers are being written
        return await request(prompt)

    numbers = random.Random(0)
    prompts = [numbers.choices(range(model.config.vocab_size), k=k) for k in PROMPT_LENGTHS]
    async with (
        rpc.connect(host, int(port)) as client,
        tensors.register(client.device, cache.layers, access=Access.REMOTE_WRITE) as registered,
    ):
        answers = await asyncio.gather(*map(request_after_a_cancelled_one, prompts))
    for prompt, answer in zip(prompts, answers, strict=True):
        alone = generate(model, prompt, DynamicCache())
        print(f"{answer} is what one process generates: {answer == alone}")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["prefill", name, *where] if len(where) <= 2:
            asyncio.run(prefill(GPT2LMHeadModel.from_pretrained(name), *where))
        case ["decode", name, address]:
            asyncio.run(decode(GPT2LMHeadModel.from_pretrained(name), address))
        case _:
            sys.exit(__doc__)
