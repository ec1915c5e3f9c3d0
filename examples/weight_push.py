"""A trainer takes a step, and updates its workers' language model in place.

    python weight_push.py worker MODEL [HOST [PORT]]
    python weight_push.py trainer MODEL HOST:PORT...

MODEL is a folder, or a name on the model hub such as distilbert/distilgpt2. It needs torch and
transformers. Each end registers its weights once, and a worker reads them from the trainer's memory
into its own, with no copy.
"""

import asyncio
import sys

import torch
from transformers import AutoModelForCausalLM

import aiordma
from aiordma import Access, rpc, tensors

BATCH = torch.arange(1, 9)[None]  # token numbers


@torch.no_grad()
def logits_of(model: torch.nn.Module, batch: torch.Tensor) -> torch.Tensor:
    return model(batch).logits


def train(model: torch.nn.Module) -> None:
    model(BATCH, labels=BATCH).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.01).step()  # in place, so the registration holds


async def worker(model: torch.nn.Module, host: str = "localhost", port: str = "0") -> None:
    server = rpc.Server()
    in_use = asyncio.Lock()  # no answer may come from half-updated weights

    @server.method
    async def load(theirs: tensors.RemoteTensorSet) -> None:
        async with in_use:
            await weights.pull(rpc.current_connection(), theirs)

    @server.method
    async def logits(batch: torch.Tensor) -> torch.Tensor:
        async with in_use:
            return await asyncio.to_thread(logits_of, model, batch)

    async with (
        aiordma.open_device() as device,
        tensors.register(device, model.state_dict()) as weights,
        server.listen(host, int(port), device=device) as listener,
    ):
        print(f"listening on port {listener.port}", flush=True)
        await listener.wait_closed()


async def trainer(model: torch.nn.Module, *addresses: str) -> None:
    async def update(address: str) -> None:
        host, _, port = address.rpartition(":")
        async with rpc.connect(host, int(port), device=device) as client:
            before = torch.equal(await client.call("logits", BATCH), expected)
            async with client.lend(weights) as lease:  # once this ends, training may go on
                await client.call("load", lease.remote)
            after = torch.equal(await client.call("logits", BATCH), expected)
        print(f"{address} took {len(weights)} tensors. Logits equal: {before} before, {after} now")

    async with (
        aiordma.open_device() as device,
        tensors.register(device, model.state_dict(), access=Access.REMOTE_READ) as weights,
    ):
        await asyncio.to_thread(train, model)
        expected = await asyncio.to_thread(logits_of, model, BATCH)
        async with asyncio.TaskGroup() as tasks:
            for address in addresses:
                tasks.create_task(update(address))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["worker", name, *where] if len(where) <= 2:
            asyncio.run(worker(AutoModelForCausalLM.from_pretrained(name), *where))
        case ["trainer", name, *addresses] if addresses:
            asyncio.run(trainer(AutoModelForCausalLM.from_pretrained(name), *addresses))
        case _:
            sys.exit(__doc__)
