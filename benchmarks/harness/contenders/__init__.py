"""Each module is a contender, with two functions.

`server(setup)` serves for ever. `client(setup)` connects, and returns a `Run` for each test.
Neither closes anything: their processes are killed.
"""

import asyncio
import json
import socket
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

IN_FLIGHT = 64
SMALL = bytes(range(64))
BULK = 1 << 20
HUGE = 16 << 20

# Does that many operations.
Run = Callable[[int], Awaitable[object]]


@dataclass
class Setup:
    host: str
    device: str
    qp_options: dict[str, Any]
    wire: socket.socket
    gid_index: int = 0

    def swap(self, ours: Any = None) -> Any:
        """Trade a value with the other end, blocking until it gets here too."""
        self.wire.sendall(json.dumps(ours).encode() + b"\n")
        with self.wire.makefile("rb", buffering=0) as file:
            return json.loads(file.readline())


def in_flight(run: Run) -> Run:
    """Share the operations out among `IN_FLIGHT` tasks."""

    async def together(count: int) -> None:
        shares = (len(range(task, count, IN_FLIGHT)) for task in range(IN_FLIGHT))
        await asyncio.gather(*(run(share) for share in shares if share))

    return together


def check(echo: object) -> None:
    """Once after a run, so that it costs no contender anything."""
    if echo != SMALL:
        raise AssertionError(f"the echo is {echo!r}")
