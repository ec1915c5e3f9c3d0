"""A NIC as one loop sees it: a context, one completion channel, and the asynchronous events."""

from contextlib import ExitStack
from typing import Protocol

from .._drivers.interface import AsyncEvent, CompChannel, Context, Driver
from .._engine import CompletionChannel, CompletionQueue, QueuePair
from .._errors import CompletionError, ConnectionLostError, RdmaError, Status
from .diagnosis import explained, tearing_down
from .runtime import Runtime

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


class User(Protocol):
    def _let_go(self, error: RdmaError) -> None: ...


class Adapter:
    """Open for as long as it has users."""

    def __init__(self, runtime: Runtime, driver: Driver, context: Context, channel: CompChannel):
        self.runtime = runtime
        self.driver = driver
        self.context = context
        self.channel = channel
        self.completions = CompletionChannel(runtime.reactor, channel)
        self.users: set[User] = set()
        self.cqs: dict[int, CompletionQueue] = {}  # by handle, as events name them
        self.qps: dict[int, QueuePair] = {}
        self._is_open = True
        self._removals = None
        if context.async_fd >= 0:
            runtime.loop.add_reader(context.async_fd, self.read_events)
            self._removals = driver.watch_removals(runtime.loop, self._on_removal)

    @classmethod
    def open(cls, runtime: Runtime, driver: Driver, name: str) -> "Adapter":
        """The caller must join, or leave at once."""
        adapter: Adapter | None = runtime.shared.get((driver, name))
        if adapter is None:
            with explained(f"opening {name}"), ExitStack() as undo:
                context = driver.open(name, runtime.loop)
                undo.callback(context.destroy)
                adapter = cls(runtime, driver, context, context.create_channel())
                undo.pop_all()
            runtime.shared[driver, name] = adapter
        return adapter

    def leave(self, user: User | None) -> None:
        if user is not None:
            self.users.discard(user)
        if self.users or not self._is_open:
            return
        self._is_open = False
        key = (self.driver, self.context.name)
        if self.runtime.shared.get(key) is self:
            del self.runtime.shared[key]
        self.completions.unwatch()
        if self._removals is not None:
            self._removals.cancel()
        if self.context.async_fd >= 0:
            self.runtime.loop.remove_reader(self.context.async_fd)
        with tearing_down("a completion channel"):
            self.channel.destroy()
        with tearing_down("a device context"):
            self.context.destroy()

    def read_events(self) -> None:
        while self._is_open and self.context.async_fd >= 0:
            try:
                event = self.context.get_async_event()
            except OSError:
                event = AsyncEvent.DEVICE_FATAL, 0
            if event is None:
                return
            self._handle(*event)

    def _handle(self, kind: int, handle: int) -> None:
        if kind == AsyncEvent.DEVICE_FATAL:
            self.remove()
        elif kind == AsyncEvent.CQ_ERR and (cq := self.cqs.get(handle)):
            cq._count_async_event()
            cq._fail(
                CompletionError(
                    "the CQ overran or failed, and its QPs with it. Close them, and connect again.",
                    Status.FATAL_ERR,
                )
            )
        elif kind in _QP_FAULTS and (qp := self.qps.get(handle)):
            status, cause = _QP_FAULTS[kind]
            qp._fail(CompletionError(f"the QP failed ({AsyncEvent(kind).name}): {cause}.", status))

    def _on_removal(self, name: str) -> None:
        if name == self.context.name:
            self.remove()

    def remove(self) -> None:
        """Fail everything and let go unasked: the kernel's removal of a device waits for us."""
        for user in list(self.users):
            user._let_go(removal_error(self.context.name))


def removal_error(name: str | None) -> RdmaError:
    return ConnectionLostError(
        f"the device {name} has failed or been removed. "
        "Close what was made on it, and open it again when it is back."
    )
