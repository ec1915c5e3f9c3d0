"""What a check is, and what it gets to work with.

A check is one coroutine function that both ends run at once. The end that `acts` connects and
starts the operations; the other is their target. It runs twice, so that each end has each role.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import msgspec

import aiordma
from aiordma import QP, Access, Listener, Region, RemoteRegion

from .._bench.client import Report as Speed
from .control import Control, Note
from .facts import Nic

T = TypeVar("T")
READ_WRITE = Access.REMOTE_READ | Access.REMOTE_WRITE
_MAX_NOTES = 64


class _Resource(Protocol):
    def abort(self) -> None: ...


R = TypeVar("R", bound=_Resource)


@dataclass(frozen=True)
class Check:
    """`skip` is given the acting device and the target, and says why the check does not apply."""

    name: str
    run: Callable[["Trial"], Coroutine[Any, Any, None]]
    skip: Callable[[Nic, Nic], str | None] = lambda actor, target: None


def unless(capability: str) -> Callable[[Nic, Nic], str | None]:
    def skip(*nics: Nic) -> str | None:
        lacking = [nic.name for nic in nics if not nic.capabilities.get(capability)]
        return f"{min(lacking)} lacks {capability}" if lacking else None

    return skip


@dataclass(kw_only=True)
class Session:
    """What the checks of one run share.

    Attributes:
        device: As the user named it.
        large: The size of a large transfer, which both ends are able to pin.
        nics: Ours and the other end's, once `connect` has passed.
        speeds: By whether this end acted.
    """

    control: Control
    device: str | None
    timeout: float
    large: int
    nics: tuple[Nic, Nic] | None = None
    speeds: dict[bool, Speed] = field(default_factory=dict)


class Trial:
    """One end of one check in one direction. Set `doing` to say where it is, should it fail."""

    def __init__(self, session: Session, *, acts: bool) -> None:
        self.session = session
        self.acts = acts
        self.doing = "starting"
        self.notes: asyncio.Queue[Note] = asyncio.Queue(_MAX_NOTES)
        self.resources = ExitStack()

    @property
    def nic(self) -> Nic:
        assert self.session.nics is not None
        return self.session.nics[0]

    def keep(self, resource: R) -> R:
        """Close it once both ends have finished the check."""
        self.resources.callback(resource.abort)
        return resource

    def start(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """A task that does not outlast the check."""
        task = asyncio.create_task(coroutine)
        # After one task has failed, the errors of the others tell nothing new.
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        self.resources.callback(task.cancel)
        return task

    async def together(self, coroutines: Sequence[Coroutine[Any, Any, T]]) -> list[T]:
        return await asyncio.gather(*map(self.start, coroutines))

    # Over TCP.

    def tell(self, value: object) -> None:
        self.session.control.send(Note(msgspec.Raw(msgspec.json.encode(value))))

    async def hear(self, expected: type[T]) -> T:
        return msgspec.json.decode((await self.notes.get()).value, type=expected)

    async def meet(self) -> None:
        """Wait until the other end has come as far."""
        self.tell(True)
        await self.hear(bool)

    async def paced(self, items: Sequence[T], receives: int) -> AsyncIterator[T]:
        """Keep the ends within `receives` items, since on iWARP a send must find a receive."""
        for index, item in enumerate(items):
            if index % receives == 0:
                await self.meet()
            yield item

    # Over RDMA. `layer` is `aiordma.listen` and `aiordma.connect`, or their like in a layer above.

    async def listen(self, layer: Callable[..., Any] = aiordma.listen, **options: Any) -> Any:
        """Listen on a free port, and tell the other end which."""
        host = self.session.control.local_host
        self.doing = f"listening on {host}"
        options.setdefault("device", self.session.device)
        listener: Listener = self.keep(await layer(host, 0, **options))
        self.tell(listener.port)
        return listener

    async def dial(
        self, port: int, layer: Callable[..., Any] = aiordma.connect, **options: Any
    ) -> Any:
        host = self.session.control.peer_host
        self.doing = f"connecting to {host}"
        options.setdefault("device", self.session.device)
        return self.keep(await layer(host, port, connect_timeout=None, **options))

    async def connect(self, **options: Any) -> QP:
        """This end of a new connection."""
        if self.acts:
            qp: QP = await self.dial(await self.hear(int), **options)
        else:
            listener: Listener = await self.listen(**options)
            qp = await listener.accept()
            self.keep(qp)
            await listener.aclose()
        await self.meet()
        self.doing = "connected"
        return qp

    async def open_both_ways(self, qp: QP) -> None:
        """On iWARP, the end that accepted may send only once it has received."""
        if self.acts:
            await qp.send(b"first")
        else:
            await qp.recv()
        await self.meet()

    async def region(self, qp: QP, content: bytes, access: Access | None = None) -> Region:
        region = self.keep(await qp.device.alloc(len(content), access=access or Access(0)))
        region.view[:] = content
        return region

    async def expose(self, qp: QP, content: bytes, access: Access = READ_WRITE) -> Region:
        """A region for the other end, which takes it with `remote`."""
        region = await self.region(qp, content, access)
        self.tell(region.remote.to_bytes())
        return region

    async def remote(self) -> RemoteRegion:
        return RemoteRegion.from_bytes(await self.hear(bytes))
