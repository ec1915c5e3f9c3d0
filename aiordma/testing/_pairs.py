"""Two QPs, connected to each other."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Unpack

from .._cm import connect, listen
from .._core import QP, Device, QPOptions, aclose_links, link_of
from .._runtime import Resource, current_runtime, factory


class Pair(Resource):
    """Unpacks as `(client, server)`; closing it closes both."""

    def __init__(self, client: QP, server: QP) -> None:
        super().__init__(current_runtime())
        self._ownership.give_to_library()  # a leak warning names the QPs
        self._qps = client, server

    def __iter__(self) -> Iterator[QP]:
        return iter(self._qps)

    def __getitem__(self, index: int) -> QP:
        return self._qps[index]

    def __len__(self) -> int:
        return 2

    async def _flush(self, after_error: bool) -> None:
        await aclose_links([link_of(qp) for qp in self._qps])

    def _destroy(self) -> None:
        for qp in self._qps:
            qp.abort()


@factory
async def connected_pair(
    *, device: Device | str | None = None, **options: Unpack[QPOptions]
) -> Pair:
    """Connect two QPs through rdma_cm on this host: `async with connected_pair() as (a, b)`.

    `device` and the options are as for `aiordma.connect`. Unless `device` is a `Device`, each end
    has its own, as two processes would.
    """
    with ExitStack() as undo:
        async with listen("127.0.0.1", 0, device=device, **options) as listener:
            client = await connect(listener.host, listener.port, device=device, **options)
            undo.callback(client.abort)
            server = await listener.accept()
            undo.callback(server.abort)
        undo.pop_all()
    return Pair(client, server)
