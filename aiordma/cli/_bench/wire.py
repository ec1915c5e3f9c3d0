"""What the two ends of a bench say to each other.

The client sends a `Plan`, and the server answers `Ready` or `Refusal`. Three phases follow, each
ended by the client's `END`: the server echoes; it counts, and reports the count; it waits while
the client writes and reads its region.

Where a send that finds no receive ends the connection, as on iWARP, `Plan` asks for pacing. If
`Ready` agrees, the server sends a `CREDIT` for each `MESSAGES_PER_CREDIT` that it has counted.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any

import msgspec

from aiordma import QP, RdmaError
from aiordma._runtime import current_runtime

from .._kinds import Kind, kind_of
from .._options import MAX_SECONDS

GREETING = b"aiordma bench 1\0"  # each end's private data
END = b""
MAX_SIZE = 4096  # a QP's default recv_size
MAX_BULK_SIZE = 1 << 30
CREDIT = b"+"
MESSAGES_PER_CREDIT = 32


class Plan(msgspec.Struct):
    size: Annotated[int, msgspec.Meta(ge=1, le=MAX_SIZE)]
    bulk_size: Annotated[int, msgspec.Meta(ge=1, le=MAX_BULK_SIZE)]
    seconds: Annotated[float, msgspec.Meta(gt=0, le=MAX_SECONDS)]
    wants_pacing: bool = False

    @property
    def time_limit(self) -> float:
        """Generous even at 1 MB/s."""
        return 60 + 5 * self.seconds + 8 * self.bulk_size / 1e6


class End(msgspec.Struct):
    device: str
    kind: Kind
    loop: str

    @classmethod
    def of(cls, qp: QP, loop: str) -> "End":
        return cls(qp.device.name, kind_of(qp.device.name), loop)


class Ready(msgspec.Struct, tag=True):
    server: End
    region: bytes
    paced: bool = False


class Refusal(msgspec.Struct, tag=True):
    reason: str


async def tell(qp: QP, value: object) -> None:
    await qp.send(msgspec.json.encode(value))


async def hear(qp: QP, expected: Any) -> Any:
    async with patience(60):
        data = await qp.recv()
    try:
        return msgspec.json.decode(data, type=expected)
    except msgspec.DecodeError as error:
        raise RdmaError(
            f"the other end's message makes no sense ({error}). Run one version on both hosts."
        ) from None


@asynccontextmanager
async def patience(seconds: float) -> AsyncIterator[None]:
    """A plain QP sees nothing of a stopped process or a dead host."""
    try:
        async with current_runtime().loop.timeout(seconds):
            yield
    except TimeoutError:
        raise RdmaError(
            f"the other end did not finish in {seconds:.0f} seconds. Check its host and the link."
        ) from None
