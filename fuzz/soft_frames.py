"""Fuzz the soft device from its socket inwards: `python fuzz/soft_frames.py -max_total_time=60`.

The input is played to a connected QP that has work in flight. It may end the connection, but must
raise nothing else, nor touch memory that was not offered.
"""

import asyncio
import logging
import sys
from contextlib import suppress

import atheris

with atheris.instrument_imports(include=["aiordma._drivers.soft"]):
    import aiordma
    from aiordma._drivers.soft.frames import Frame, ProtocolViolation
    from aiordma.testing import connected_pair

ACCESS = aiordma.Access.REMOTE_READ | aiordma.Access.REMOTE_WRITE | aiordma.Access.REMOTE_ATOMIC
KINDS = [*range(1, 7), *range(16, 21), *range(32, 35)]


def plausible_frame(data: atheris.FuzzedDataProvider, region: aiordma.Region) -> bytes:
    """With the right key, which chance would never find."""
    small = data.ConsumeIntInRange
    return Frame(
        data.PickValueInList(KINDS),
        data.ConsumeBool(),
        small(0, 14),
        psn=small(0, 5),
        total=small(0, 80),
        offset=small(0, 16),
        imm=small(0, 40),
        rkey=region.rkey,
        addr=region.addr + small(-8, 72),
        payload=data.ConsumeBytes(small(0, 24)),
    ).encode()


async def play(raw: bytes) -> None:
    data = atheris.FuzzedDataProvider(raw)
    memory = memoryview(bytearray(192))
    async with (
        connected_pair(device="soft", recv_size=32, recv_depth=2, send_depth=4) as (qp, _),
        qp.device.register(memory[64:128], access=ACCESS) as region,
    ):
        link = qp._control.handle.target.responder.link
        operations = qp.send(b"x"), qp.read(region[:16], region.remote[:16]), qp.send(b"y")
        tasks = [asyncio.Task(operation) for operation in operations]
        await asyncio.sleep(0)
        with suppress(ProtocolViolation):
            while data.remaining_bytes():
                chunk = (
                    plausible_frame(data, region) if data.ConsumeBool() else data.ConsumeBytes(50)
                )
                for frame in link.parser.feed(chunk):
                    qp._control.handle.target.on_frame(frame)
                link.flush()
        await asyncio.sleep(0)
        qp.abort()
        for result in await asyncio.gather(*tasks, return_exceptions=True):
            assert isinstance(result, aiordma.RdmaError | None), result
    assert memory[:64] == memory[128:] == bytes(64)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    with asyncio.Runner() as runner:
        atheris.Setup(sys.argv, lambda raw: runner.run(play(raw)))
        atheris.Fuzz()
