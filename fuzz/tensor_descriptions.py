"""Fuzz `RemoteTensorSet.from_bytes`: `python fuzz/tensor_descriptions.py -max_total_time=60`.

The input is a description, or the damage to do to a valid one. Parsing may only refuse it. What it
accepts must survive views and being sent on, and must not make a transfer touch our memory outside
our own tensors.
"""

import asyncio
import sys
from contextlib import suppress

import atheris
import from_source  # noqa: F401
import numpy as np

with atheris.instrument_imports(include=["aiordma.tensors"]):
    import aiordma
    from aiordma import Access, tensors
    from aiordma.tensors import RemoteTensorSet

MEMORY = np.zeros((3, 4, 6), np.int16)  # our tensors are in the middle third
OURS = {"a": MEMORY[1, :2], "b": MEMORY[1, 2:].T, "c": MEMORY[1, 0, 0, ...]}
THEIRS = {name: np.ones(array.shape, np.int16) for name, array in OURS.items()}
RUNNER = asyncio.Runner()


class Ends:
    """A connection, which is made again when the peer's NIC has refused a request."""

    async def open(self) -> None:
        self.pair = await aiordma.testing.connected_pair(device=self.device)

    async def start(self) -> None:
        self.device = await aiordma.open_device("soft")
        self.mine = await tensors.register(self.device, OURS)
        theirs = await tensors.register(self.device, THEIRS, access=Access.REMOTE_READ)
        await self.open()
        # The same elements, but with a list of pages in the description.
        paged = theirs.subset(["a"]).pages([0, 1]).remote.to_bytes()
        leased = paged[:9] + b"\x0d" + paged[10:22] + b"\x01" * 21 + paged[22:]
        self.seeds = [theirs.remote.to_bytes(), paged, leased]

    async def pull(self, remote: RemoteTensorSet) -> None:
        try:
            await self.mine.subset(remote).pull(self.pair[0], remote)
        except ValueError:
            pass
        except aiordma.CompletionError:
            self.pair.abort()
            await self.open()
        assert not MEMORY[::2].any()


ENDS = Ends()


def some_bytes(data: atheris.FuzzedDataProvider) -> bytes:
    seed = bytearray(data.PickValueInList(ENDS.seeds))
    if data.ConsumeBool():
        return bytes(seed[: data.ConsumeIntInRange(0, 10)]) + data.ConsumeBytes(400)
    while data.remaining_bytes():
        seed[data.ConsumeIntInRange(0, len(seed) - 1)] = data.ConsumeIntInRange(0, 255)
    return bytes(seed)


def test_one_input(raw: bytes) -> None:
    data = some_bytes(atheris.FuzzedDataProvider(raw))
    try:
        remote = RemoteTensorSet.from_bytes(data)
    except ValueError as error:
        assert str(error).isprintable()  # noqa: PT017
        return
    assert len(remote.to_bytes()) <= len(data)
    assert repr(remote).isprintable()
    for view in lambda: remote.pages([1, 0]), lambda: remote.narrow(-1, -1, 1), lambda: remote:
        with suppress(ValueError):
            shapes, data = view().shapes, view().to_bytes()
            assert RemoteTensorSet.from_bytes(data).shapes == shapes
    RUNNER.run(ENDS.pull(remote))


if __name__ == "__main__":
    RUNNER.run(ENDS.start())
    atheris.Setup(sys.argv, test_one_input)
    atheris.Fuzz()
