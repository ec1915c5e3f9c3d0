"""A call or a stream with all that it may have: options, an input, and interceptors."""

from collections import deque
from collections.abc import Awaitable, Mapping
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING, Any

from .._errors import ClosedError, RdmaError, UnsupportedError
from ._caller import Caller, OpenCall, late_result, with_verdict
from ._codec import Unpacker
from ._context import Call, current, intercept
from ._errors import outcome_at_client
from ._frames import (
    STREAM,
    Attachments,
    Frame,
    Options,
    checked_metadata,
    options_field,
    reissued,
    size_of,
)
from ._upload import Source, Upload, find_source

if TYPE_CHECKING:
    from ._route import Route


class Request:
    """One call as its caller made it. It is packed once, and may be sent several times.

    Attributes:
        open: Its newest `OpenCall`, on `caller`.
        is_sent: It has been sent at least once.
        may_have_run: One of its attempts that have ended may have reached a handler.
        is_closed: Its stream has been closed, so it must not be sent again.
        has_timed_out: That was because an item was late.
        items: A stream's items that have not been taken. `arrivals` is woken for each.
        needs_task: A stream has work to do until it ends, and not only until it is sent.
    """

    def __init__(
        self,
        route: "Route",
        kind: int,
        method: str,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any] | None,
        metadata: Mapping[str, str] | None,
        unpacker: Unpacker,
        frame: Frame | None = None,
    ) -> None:
        """Raises `TypeError` or `ValueError` for what cannot be sent."""
        caller = self.caller = route.caller
        caller.reactor.check()
        self.method, self.unpacker = method, unpacker
        self.open: OpenCall | None = None
        self.is_sent = self.is_closed = self.has_timed_out = self.may_have_run = False
        self._route = route
        self._metadata = {} if metadata is None else checked_metadata(metadata)
        self._expiry: float | None = None
        served = current.get(None)
        self._deadline: float | None = None if served is None else served.deadline
        self._call: Call | None = None
        self._source: Source | None = None
        self._input_at: int | str | None = None
        self._upload: Upload | None = None
        self._frame: Frame | None
        try:
            self._frame = frame or caller.request(kind, 0, method, args, kwargs)
        except TypeError:
            self._input_at = find_source(args, kwargs)
            if self._input_at is None:
                raise
        if self._input_at is not None:
            self._frame = caller.request(kind, 0, method, *self._take_source(args, kwargs))
        self.items: deque[tuple[bytes, Attachments]] | None = None
        if kind == STREAM:
            self.items, self.arrivals = deque(), caller.pipe.wait_queue()
            self.needs_task = (
                self._source is not None
                or not route.is_direct
                or route.reconnects
                or route.ledger.counters is not None
            )

    def _take_source(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None
    ) -> tuple[tuple[Any, ...], Mapping[str, Any] | None]:
        """The arguments with None in place of the one that is a stream."""
        at = self._input_at
        if isinstance(at, int):
            self._source = args[at]
            return (*args[:at], None, *args[at + 1 :]), kwargs
        assert at is not None
        assert kwargs is not None
        self._source = kwargs[at]
        return args, {**kwargs, at: None}

    async def run(self, timeout: float | None = None, started: float | None = None) -> Any:
        """Make the call, and return its result. A stream's result is None."""
        counters, started, outcome = self._route.ledger.counters, started or monotonic(), "ok"
        try:
            if timeout is None:
                return await self._intercepted()
            return await self._within(timeout, started)
        except BaseException as error:
            with_verdict(error, self.may_have_run)
            outcome = "timeout" if self.has_timed_out else outcome_at_client(error)
            raise
        finally:
            self.release()
            if counters is not None:
                counters.count(self.method, outcome, started)

    async def _within(self, timeout: float, started: float) -> Any:
        expiry = self._expiry = started + timeout
        self._deadline = expiry if self._deadline is None else min(expiry, self._deadline)
        is_ours = True
        try:
            async with self.caller.reactor.loop.timeout(expiry - monotonic()):
                try:
                    return await self._intercepted()
                except TimeoutError:  # an interceptor's, the input's or the server's
                    is_ours = False
                    raise
        except TimeoutError:
            if not is_ours:
                raise
            raise late_result(self.method, timeout) from self._route.obstacle()

    def release(self) -> None:
        """Drop the arguments, or a traceback would keep the caller's buffers exported."""
        self._frame = self._source = None

    def _intercepted(self) -> Awaitable[Any]:
        if not self._route.interceptors:
            return self._proceed()
        self._call = Call(self.method, self._metadata, self._deadline, self.items is not None)
        return intercept(self._route.interceptors, self._call, self._proceed)

    async def _proceed(self) -> Any:
        route = self._route
        while True:
            if route.reconnects and route.caller.refusal is not None:
                await route.wait_for_connection()
            caller = route.caller
            self._check(caller)
            call = caller.new_call(caller.new_id(), False)
            try:
                return await self._attempt(caller, call)
            except RdmaError as error:
                if not route.will_retry(caller, call, error):
                    raise
            finally:
                self.may_have_run |= call.may_have_run

    async def _attempt(self, caller: Caller, call: OpenCall) -> Any:
        self.caller, self.open = caller, call
        if self.items is not None:
            call.items, call.arrivals = self.items, self.arrivals
        call.has_input = self._source is not None
        upload = None
        try:
            await caller.send_in_turn(call, None, self._frame_for)
            self.is_sent = True
            if self.items is not None:
                self.arrivals.wake_all()
                if not self.needs_task:
                    return None
            if self._source is not None:
                upload = self._upload = Upload(caller, call, self._source)
            while not call.is_over:
                await call.changes.wait()
        except GeneratorExit:
            caller.cancel(call)
            upload = None  # a closed coroutine cannot wait
            raise
        except BaseException:
            caller.cancel(call)
            raise
        finally:
            if upload is not None:
                await upload.stop()
        if upload is not None and upload.error is not None:
            raise upload.error
        if self.items is not None and call.error is None:
            return None
        return caller.result_of(call, self.method, self.unpacker)

    def _check(self, caller: Caller) -> None:
        """Raise unless it can be sent on that connection, as the interceptors have left it."""
        if self.is_closed or self._frame is None:
            raise ClosedError(f"the call of {self.method}() is over")
        if self._upload is not None and self._upload.has_begun:
            raise RdmaError(f"{self.method}() cannot be called again, as its input has been read")
        if self._call is not None:
            self._metadata = checked_metadata(self._call.metadata)
            if self._call.optional_metadata and caller.has_services:
                with suppress(ValueError):
                    self._metadata = checked_metadata(self._call.optional_metadata | self._metadata)
        if not caller.has_services and (self._metadata or self._source is not None):
            what = "metadata" if self._metadata else "an iterator as an argument"
            raise UnsupportedError(f"the server's aiordma is too old to take {what}; upgrade it")

    def _frame_for(self, caller: Caller, call_id: int) -> Frame:
        """Called once the request has a place, so that the time left is that from now."""
        assert self._frame is not None
        is_needed = bool(self._metadata) or self._source is not None
        field = b""
        if is_needed or (self._deadline is not None and caller.has_services):
            now = monotonic()
            timeout = None if self._expiry is None else max(0.0, self._expiry - now)
            time_left = None if self._deadline is None else max(0.0, self._deadline - now)
            field = options_field(Options(timeout, time_left, self._metadata, self._input_at))
            if not is_needed and size_of(self._frame) + len(field) > caller.pipe.max_size:
                field = b""  # a timeout must not make a call too large
        return reissued(self._frame, call_id, field)
