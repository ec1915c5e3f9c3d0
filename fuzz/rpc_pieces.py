"""Fuzz the pieces of large RPC frames: `python fuzz/rpc_pieces.py -max_total_time=60`.

The input is a peer's transfers, mixed with the turns of the task that names places. The assembler
may only refuse it. It hands on no more bytes than were announced, and leaves nothing pinned.
"""

import sys
from contextlib import suppress
from types import SimpleNamespace

import atheris
import from_source  # noqa: F401

with atheris.instrument_imports(include=["aiordma.rpc"]):
    from aiordma import RemoteRegion
    from aiordma._engine import Gather
    from aiordma._pipe.wire import Violation
    from aiordma.rpc import _frames as frames
    from aiordma.rpc._assembler import Assembler

MAX_SIZE = 64
KINDS = [frames.OPEN, frames.PIECE, frames.ASK, frames.FILLED, frames.ABANDON]


class Turn:
    def __await__(self):
        yield


class Surroundings:
    """The assembler's pipe, loop and handler."""

    own_max_size = MAX_SIZE

    def __init__(self) -> None:
        self.runtime = SimpleNamespace(loop=self)
        self.pins: list[object] = []
        self.task = None

    def direct_writes(self):
        return self

    def is_running(self) -> bool:
        return True

    def count_received(self, nbytes: int) -> None:
        pass

    def spawn(self, function, on_end, context) -> None:
        assert self.task is None
        self.task = function(), on_end

    def step(self) -> None:
        coroutine, on_end = self.task
        try:
            coroutine.send(None)
        except StopIteration:
            self.task = None
            on_end()

    async def pin(self, piece: memoryview, for_peer: bool):
        await Turn()
        remote = RemoteRegion(addr=0, length=len(piece), rkey=0)
        self.pins.append(SimpleNamespace(remote=remote, identity=object()))
        assert len(self.pins) <= frames.MAX_ASKS + 1  # and one that was abandoned meanwhile
        return self.pins[-1]

    def unpin(self, pin: object) -> None:
        self.pins.remove(pin)

    def on_frame(self, kind: int, call_id: int, body: bytes, attachments) -> None:
        held = len(body) + sum(len(one.getvalue()) for one in attachments)
        assert frames.HEADER.size + held <= call_id


def some_body(data: atheris.FuzzedDataProvider, kind: int) -> bytes:
    small = data.ConsumeIntInRange
    rest = data.ConsumeBytes(small(0, 20))
    if kind == frames.OPEN and small(0, 7):
        size = small(0, MAX_SIZE + 4)  # it is the call's id too, for `on_frame` to check
        inner = frames.CALL | data.PickValueInList([0, frames.ATTACHED])
        return frames.SIZE.pack(size) + frames.HEADER.pack(inner, size) + rest
    if kind == frames.ASK and small(0, 7):
        return frames.SIZE.pack(small(0, 20))
    return rest[: frames.SIZE.size] if kind == frames.OPEN else rest


def test_one_input(raw: bytes) -> None:
    data, around = atheris.FuzzedDataProvider(raw), Surroundings()
    assembler = Assembler(around, around, 3, lambda frame: None)
    with suppress(Violation):
        while data.remaining_bytes():
            if around.task and data.ConsumeBool():
                around.step()
            else:
                kind, number = data.PickValueInList(KINDS), data.ConsumeIntInRange(0, 3)
                assembler.on_frame(kind, number, Gather([some_body(data, kind)]))
    assembler.on_end()
    while around.task:
        around.step()
    assert not around.pins


if __name__ == "__main__":
    atheris.Setup(sys.argv, test_one_input)
    atheris.Fuzz()
