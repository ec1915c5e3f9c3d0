"""A client that outlives its connections."""

import copy
import logging
from contextvars import Context
from functools import partial
from time import monotonic

from .._errors import ClosedError, RdmaError, Reason
from .._loops import Cancellable
from ._caller import Caller, OpenCall
from ._context import Interceptor
from ._dialing import FIRST_DELAY, LONGEST_DELAY, Dialer
from ._route import Route
from ._stats import Ledger

logger = logging.getLogger("aiordma")

_CURED_BY_CONNECTING = Reason.SERVER_STOPPING, Reason.EVICTED, Reason.PEER_LOST


class Reconnecting(Route):
    """Replaces a connection that has ended, or whose server is stopping, from a task.

    The old one stays until the server has answered its calls. All are made on the first one's
    `Device`, so that the user's regions, and the keys in a call that is made again, stay valid.
    The first pipe may own that device, so it stays open, though failed, until the client closes.
    """

    reconnects = True

    def __init__(
        self, caller: Caller, interceptors: tuple[Interceptor, ...], ledger: Ledger, dialer: Dialer
    ) -> None:
        super().__init__(caller, interceptors, ledger)
        self._first = caller
        self._later: list[Caller] = []  # those that have not ended
        self._dialer = dialer
        self._runtime = caller.pipe.runtime
        self._changes = self._runtime.wait_queue()
        self._task: Cancellable | None = None
        self._failure: RdmaError | None = None  # why the latest task gave up
        self._is_closed = False
        self._connected_at = monotonic()
        dialer.device = caller.pipe.device

    def start(self) -> None:
        caller = self.caller
        self.ledger.add(caller.pipe)
        caller.on_goodbye = partial(self._on_goodbye, caller)
        caller.after_end = partial(self._after_end, caller)
        if caller.goodbye is not None:
            self._on_goodbye(caller)

    def open_calls(self) -> int:
        return sum(len(caller.calls) for caller in (self._first, *self._later))

    def will_retry(self, caller: Caller, call: OpenCall, error: BaseException) -> bool:
        if call.may_have_run or self._is_closed or not isinstance(error, RdmaError):
            return False
        if error.reason not in _CURED_BY_CONNECTING:
            return False
        self._retire(caller, copy.copy(error))  # a released server says no goodbye
        return True

    async def wait_for_connection(self) -> None:
        while self.caller.refusal is not None:
            if self._is_closed:
                raise ClosedError("the client is closed")
            earlier = self._failure
            self._start_dialing()
            await self._changes.wait()
            if self._failure is not earlier:
                assert self._failure is not None
                raise copy.copy(self._failure)

    def obstacle(self) -> Exception | None:
        return self._dialer.obstacle

    async def flush(self, after_error: bool) -> None:
        self._stop()
        await self._changes.until(lambda: self._task is None)
        if not after_error:
            for caller in list(self._later):
                await caller.pipe.ownership.flush()

    def destroy(self) -> None:
        self._stop()
        for caller in (*self._later, self._first):
            caller.pipe.abort()
            caller.fail_calls(ClosedError("the client is closed"))
        self.clean_ups.run()

    def _stop(self) -> None:
        self._is_closed = True
        self.caller.refuse_calls(ClosedError("the client is closed"))
        if self._task is not None and not self._runtime.loop.closed:
            self._task.cancel()
        self._changes.wake_all()

    def _on_goodbye(self, caller: Caller) -> None:
        assert caller.goodbye is not None
        self._retire(caller, caller.goodbye)

    def _after_end(self, caller: Caller) -> None:
        assert caller.error is not None
        if caller in self._later:
            self._later.remove(caller)
            caller.pipe.abort()
            self.ledger.remove(caller.pipe)
        if not isinstance(caller.error, ClosedError):
            self._retire(caller, caller.error)

    def _retire(self, caller: Caller, error: RdmaError) -> None:
        if caller.refusal is None:
            caller.refuse_calls(error)
        if caller is self.caller and self._task is None and not self._is_closed:
            logger.info("connecting again to %s: %s", caller.pipe.where, error)
            if monotonic() - self._connected_at > LONGEST_DELAY:  # else it may be flapping
                self._dialer.delay = FIRST_DELAY
            self._start_dialing()

    def _start_dialing(self) -> None:
        if self._task is None and self._runtime.loop.is_running():
            self._task = self._runtime.loop.spawn(self._dial, self._on_task_end, Context())

    async def _dial(self) -> None:
        try:
            caller = await self._dialer.dial_until_connected()
        except RdmaError as error:
            if not self._is_closed:
                logger.warning("not connecting again until the next call: %s", error)
            self._failure = error
            return
        if self._is_closed:
            caller.pipe.abort()
            return
        self._later.append(caller)
        self.caller, self._connected_at = caller, monotonic()
        self.start()
        self.on_change()

    def _on_task_end(self) -> None:
        self._task = None
        self._changes.wake_all()
