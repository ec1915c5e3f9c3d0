"""A NIC as one loop sees it: a context, one completion channel, and the asynchronous events."""

from collections.abc import Callable
from typing import Self

from .._drivers import AsyncEvent, CompChannel, Context, Driver
from .._engine import CompletionChannel, CompletionQueue, Link
from .._errors import IWARP_REFUSALS, CompletionError, ConnectionLostError, RdmaError, Status
from .._runtime import Handle, Lane, Ownership, Runtime
from .diagnosis import explained

_QP_FAULTS: dict[int, tuple[Status, str]] = {
    AsyncEvent.QP_FATAL: (Status.FATAL_ERR, "the NIC reported a fatal error. See the kernel log"),
    AsyncEvent.QP_REQ_ERR: (
        Status.REM_INV_REQ_ERR,
        "the peer made an invalid request. Check its sizes and alignment",
    ),
    AsyncEvent.QP_ACCESS_ERR: (
        Status.LOC_ACCESS_ERR,
        "the peer used a wrong rkey or range. Keep a region open, with the access= needed, "
        "for as long as the peer uses it",
    ),
}


class Adapter:
    """One NIC, shared by all of a loop's `Device`s on it. It closes with its last user.

    Attributes:
        lane: Where the driver's control calls run.
    """

    def __init__(
        self,
        runtime: Runtime,
        driver: Driver,
        lane: Lane,
        context: Handle[Context],
        channel: Handle[CompChannel],
    ) -> None:
        self.runtime = runtime
        self.driver = driver
        self.lane = lane
        self.context, self.context_handle = context.target, context
        self.channel, self.channel_handle = channel.target, channel
        self.completions = CompletionChannel(runtime.reactor, self.channel)
        self.cqs: dict[int, CompletionQueue] = {}  # by handle, as events name them
        self.links: dict[int, Link] = {}
        self.srqs: dict[int, Ownership] = {}
        self.last_wqe_handlers: dict[int, Callable[[], object]] = {}
        self.is_removed = False
        self._users: dict[object, Ownership | None] = {}  # each with what fails on a removal
        self._is_open = True
        self._removals = None
        if self.context.async_fd >= 0:
            runtime.loop.add_reader(self.context.async_fd, self.read_events)
            self._removals = driver.watch_removals(runtime.loop, self._on_removal)

    @classmethod
    async def open(cls, runtime: Runtime, driver: Driver, name: str, user: object) -> Self:
        """Return this loop's adapter for the NIC. `user` must release it, or it leaks."""
        async with runtime.sharing():
            adapter: Self | None = runtime.shared.get((driver, name))
            if adapter is None:
                adapter = runtime.shared[driver, name] = await cls._open(runtime, driver, name)
            adapter.add_user(user)
        return adapter

    @classmethod
    async def _open(cls, runtime: Runtime, driver: Driver, name: str) -> Self:
        lane = Lane.CONTROL if driver.blocks else Lane.INLINE
        with explained(f"opening {name}"):
            context = Handle[Context](runtime.workers, lane, "a device context")
            await context.create(lambda: driver.open(name, runtime.loop))
            channel = Handle[CompChannel](runtime.workers, lane, "a completion channel", context)
            try:
                await channel.create(context.target.create_channel)
                return cls(runtime, driver, lane, context, channel)
            except BaseException:
                channel.destroy()
                context.destroy()
                raise

    def add_user(self, user: object, ownership: Ownership | None = None) -> None:
        self._users[user] = ownership

    def release(self, user: object) -> None:
        del self._users[user]
        if self._users:
            return
        self._is_open = False
        self._stop_sharing()
        self.completions.unwatch()
        if self._removals is not None:
            self._removals.cancel()
        if self.context.async_fd >= 0:
            self.runtime.loop.remove_reader(self.context.async_fd)
        self.channel_handle.destroy()
        self.context_handle.destroy()

    def _stop_sharing(self) -> None:
        key = (self.driver, self.context.name)
        if self.runtime.shared.get(key) is self:
            del self.runtime.shared[key]

    def read_events(self) -> None:
        while self._is_open and self.context.async_fd >= 0:
            try:
                event = self.context.get_async_event()
            except OSError:
                self.fail_as_removed()
                return
            if event is None:
                return
            self._handle(*event)

    def _handle(self, kind: int, handle: int) -> None:
        if kind == AsyncEvent.DEVICE_FATAL:
            self.fail_as_removed()
        elif kind == AsyncEvent.CQ_ERR and (cq := self.cqs.get(handle)):
            cq.count_async_event()
            cq.fail(
                CompletionError(
                    "the CQ overran or failed, and its QPs with it. Close them, and connect again.",
                    Status.FATAL_ERR,
                )
            )
        elif kind == AsyncEvent.SRQ_ERR and (srq := self.srqs.get(handle)):
            message = "the SRQ failed, and its QPs with it. Close them, and connect again."
            srq.fail(CompletionError(message, Status.FATAL_ERR))
        elif kind == AsyncEvent.QP_LAST_WQE_REACHED and handle in self.last_wqe_handlers:
            self.last_wqe_handlers[handle]()
        elif kind in _QP_FAULTS and (link := self.links.get(handle)):
            status, cause = _QP_FAULTS[kind]
            message = f"the QP failed ({AsyncEvent(kind).name}): {cause}."
            if kind == AsyncEvent.QP_FATAL and self.context.capabilities.transport == "iwarp":
                message += f" {IWARP_REFUSALS}"
            link.fail(CompletionError(message, status))

    def _on_removal(self, name: str) -> None:
        if name == self.context.name:
            self.fail_as_removed()

    def fail_as_removed(self) -> None:
        """The NIC is gone: fail every user. That closes the context, which the kernel awaits."""
        self.is_removed = True
        self._stop_sharing()
        for ownership in list(self._users.values()):
            if ownership is not None:
                ownership.fail(removal_error(self.context.name))


def removal_error(name: str | None) -> RdmaError:
    return ConnectionLostError(
        f"the device {name} has failed or been removed. "
        "Close what was made on it, and open it again when it is back."
    )
