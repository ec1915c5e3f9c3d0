"""A client's open calls: sending requests, and matching replies to them."""

import copy
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any, TypeVar

from .._arguments import duration
from .._engine import WaitQueue
from .._errors import ClosedError, ConnectionLostError, PeerClosedError, RdmaError, Reason
from .._loops import Cancellable
from .._pipe import Feature, Violation
from .._pipe.pipe import MessagePipe
from ._codec import UNTYPED, Malformed, Packer, Unpacker, unpacker_for
from ._context import current
from ._errors import (
    CANCELLED,
    DEADLINE_EXCEEDED,
    IS_STOPPING,
    NEVER_RAN,
    UNAVAILABLE,
    RemoteError,
    outcome_at_client,
)
from ._framer import Framer
from ._frames import (
    CALL,
    CANCEL,
    CODED_ERROR,
    COUNT,
    END,
    ERROR,
    EVICTED,
    GOODBYE,
    HEADER,
    ITEM,
    KEYWORDS,
    MAX_CALLS,
    MAX_GOODBYE_BYTES,
    MORE,
    OPTIONS,
    RESULT,
    STOPPING,
    STREAM_WINDOW,
    WELCOME,
    Attachments,
    CodedError,
    Frame,
    Options,
    coded_error,
    name_field,
    options_field,
    parse_error,
)

if TYPE_CHECKING:
    from ._route import Route

E = TypeVar("E", bound=BaseException)

_REMEMBERED_NAMES = 1024
_CODED_ERROR = Unpacker(CodedError)
_get_current = current.get
_BODY_AT = HEADER.size
_FLAGGED = {kind: bytes([kind | OPTIONS]) for kind in (CALL, CALL | KEYWORDS)}


def with_verdict(error: E, may_have_run: bool) -> E:
    """Set `safe_to_retry` on the error of a call, and return it."""
    if isinstance(error, RdmaError | TimeoutError):
        setattr(error, "safe_to_retry", not may_have_run)  # noqa: B010 (a TimeoutError lacks it)
    return error


def late_result(method: str, timeout: float) -> TimeoutError:
    return TimeoutError(f"{method}() gave no result in {timeout:g} seconds")


class OpenCall:
    """A call or a stream, from its request until the server's last frame for it."""

    def __init__(self, call_id: int, changes: WaitQueue) -> None:
        self.id = call_id
        self.changes = changes
        self.result: tuple[bytes, Attachments] | None = None
        self.items: deque[tuple[bytes, Attachments]] | None = None  # only a stream has them
        self.arrivals: WaitQueue | None = None  # where a stream's reader waits
        self.window = STREAM_WINDOW
        self.has_input = False
        self.input_window = 0
        self.error: Exception | None = None
        self.is_over = False  # for its caller; a cancelled call may still be open on the server
        self.is_being_sent = False
        self.may_have_run = False  # from when it is wholly sent, unless the server says otherwise

    def on_sent(self) -> None:
        self.may_have_run = True

    def failure(self) -> Exception:
        """Its error, as a copy that may be raised."""
        assert self.error is not None
        return with_verdict(copy.copy(self.error), self.may_have_run)

    def finish(self, error: Exception | None) -> None:
        self.is_over, self.error = True, error
        self.changes.wake_all()
        if self.arrivals is not None:
            self.arrivals.wake_all()


class Caller:
    """A client's end of the protocol.

    The server allows `max_calls` open calls. Each holds one of these *places* from its request
    until the server's last frame for it, and further calls wait in `line`.

    Attributes:
        places: How many there are; 0 before the server's welcome, and once there is a `refusal`.
        refusal: Why it takes no more calls. Open ones go on until there is an `error`.
        on_goodbye: Called when the server says that it is stopping, or evicts the client.
        after_end: Called once the connection has ended, and its calls have failed.
    """

    def __init__(self, pipe: MessagePipe) -> None:
        self.on_goodbye: Callable[[], object] = _nothing
        self.after_end: Callable[[], object] = _nothing
        self.places = 0
        self.refusal: RdmaError | None = None
        self.goodbye: RdmaError | None = None
        self.pipe = pipe
        self.reactor = pipe.runtime.reactor
        self.has_services = Feature.RPC_SERVICES in pipe.features
        self._packer = Packer(pipe.max_size, pipe.features)
        self._names: dict[str, bytes] = {}
        self.calls: dict[int, OpenCall] = {}
        self._last_id = 0
        self._last_timeout: float | None = None
        self._timeout_field = b""  # the options of a call that has only that timeout
        self.line = WaitQueue(self.reactor)  # callers beyond the server's `max_calls`
        self._streams: set[int] = set()
        self._stream_line = WaitQueue(self.reactor)
        self._always_yields = self.reactor.loop.asyncio_loop is None
        self.error: RdmaError | None = None
        self.framer = Framer(pipe, self, max_calls=0)  # until the server's welcome

    def try_send(self, frame: Frame, timeout: float | None) -> bool:
        """Send a request now, if there is a place for it and it need not wait."""
        if len(self.calls) >= self.places or self.line or self._always_yields:
            return False
        if timeout is not None and self.has_services:
            if not isinstance(frame, bytes):
                return False
            if timeout != self._last_timeout:
                self._timeout_field = options_field(Options(timeout, timeout, {}, None))
                self._last_timeout = timeout
            frame = _FLAGGED[frame[0]] + frame[1:_BODY_AT] + self._timeout_field + frame[_BODY_AT:]
        return self.framer.try_send(frame)

    def start_timer(self, call: OpenCall, method: str, timeout: float) -> Cancellable:
        return self.reactor.loop.call_later(timeout, partial(self._time_out, call, method, timeout))

    def _time_out(self, call: OpenCall, method: str, timeout: float) -> None:
        self.cancel(call, late_result(method, timeout))

    def new_id(self) -> int:
        self.reactor.check()
        self._last_id += 1
        return self._last_id

    def new_call(self, call_id: int, is_sent: bool) -> OpenCall:
        call = OpenCall(call_id, self.pipe.wait_queue())
        if is_sent:
            call.may_have_run = True
            self.calls[call_id] = call
        return call

    def request(
        self, kind: int, call_id: int, method: str, args: Any, kwargs: Mapping[str, Any] | None
    ) -> Frame:
        name = self._names.get(method)
        if name is None:
            name = name_field(method)
            if len(self._names) < _REMEMBERED_NAMES:
                self._names[method] = name
        if not kwargs:
            return self._packer.frame(kind, call_id, name, args)
        return self._packer.frame(kind | KEYWORDS, call_id, name, (args, _checked(kwargs)))

    def plain_request(
        self, call_id: int, method: str, args: Any, kwargs: Mapping[str, Any] | None
    ) -> Frame | None:
        """A call's frame, or None for a call that needs a `Request`.

        That is one which inherits a deadline, lacks a connection, or may have an iterator.
        """
        served = _get_current(None)
        if self.refusal is not None or (served is not None and served.deadline is not None):
            return None
        try:
            return self.request(CALL, call_id, method, args, kwargs)
        except TypeError:
            return None

    def item(self, call_id: int, value: object) -> Frame:
        return self._packer.frame(ITEM, call_id, b"", value)

    async def send_in_turn(
        self,
        call: OpenCall,
        frame: Frame | None,
        make_frame: "Callable[[Caller, int], Frame] | None" = None,
    ) -> None:
        """Wait for a place, and send `frame`, or what `make_frame` then returns."""
        call.is_being_sent = True
        try:
            if self.pipe.closed:
                raise ClosedError("the client is closed")
            if call.items is not None or call.has_input:
                await self._stream_line.until(self._has_room_for_stream)
                self._streams.add(call.id)
            await self._wait_for_place()
            if make_frame is not None:
                frame = make_frame(self, call.id)
            assert frame is not None
            self.calls[call.id] = call
            if self.framer.try_send(frame):
                call.may_have_run = True
            else:
                await self.framer.send_in_turn(frame, call.on_sent)
        except RdmaError as error:
            if isinstance(error, PeerClosedError | ConnectionLostError):
                call.error = self._explained(error)
                call.may_have_run = call.may_have_run and not call.error.safe_to_retry
                raise call.failure() from None
            with_verdict(error, call.may_have_run)
            raise
        finally:
            call.is_being_sent = False
            if isinstance(frame, list):
                frame.clear()  # or a traceback would keep the caller's buffers exported
            if call.id not in self.calls:
                self._free_stream_place(call)
            elif call.is_over:
                self._enqueue_cancel(call)

    def _has_room_for_stream(self) -> bool:
        """Streams leave some places free, as their readers may make calls before they go on."""
        most = max(1, self.framer.max_calls * 3 // 4)
        return len(self._streams) < most or self.refusal is not None

    def _free_stream_place(self, call: OpenCall) -> None:
        if call.id in self._streams:
            self._streams.remove(call.id)
            self._stream_line.wake_one()

    def _free_place(self, call: OpenCall) -> None:
        del self.calls[call.id]
        if self.line:
            self.line.wake_one()
        if call.items is not None or call.has_input:
            self._free_stream_place(call)

    async def _wait_for_place(self) -> None:
        if self.line:
            await self.line.wait()
        elif (checkpoint := self.line.pace()) is not None:
            await checkpoint
        while len(self.calls) >= self.places:
            if self.refusal is not None:
                raise copy.copy(self.refusal)
            await self.line.wait()

    def cancel(self, call: OpenCall, error: Exception | None = None) -> None:
        """End a call for its caller, and tell the server. It keeps its place until answered."""
        if not call.is_over:
            call.finish(error)
            if call.id in self.calls and not call.is_being_sent:  # it would overtake the request
                self._enqueue_cancel(call)

    def _enqueue_cancel(self, call: OpenCall) -> None:
        if not self.reactor.forked:
            self.framer.enqueue(HEADER.pack(CANCEL, call.id), urgent=True)

    def result_of(self, call: OpenCall, method: str, unpacker: Unpacker) -> Any:
        """Once a call is over: return its value, or raise its error."""
        if call.result is None:
            raise call.failure()
        try:
            return unpacker.unpack(call.result[0], call.result[1])
        except Malformed as error:
            raise self.unusable(method, error) from None

    def unusable(self, method: str, error: Malformed) -> RdmaError:
        return RdmaError(f"the result of {method}() is malformed or of the wrong type: {error!r}")

    def on_frame(self, kind: int, call_id: int, body: bytes, attachments: Attachments) -> None:
        call = self.calls.get(call_id)
        if kind in (RESULT, END):
            if call is None:
                return  # a cancellation crossed the reply, and has been answered too
            if (kind == END) == (call.items is None):
                raise Violation("answered a call as a stream, or a stream as a call")
            self._free_place(call)
            if not call.is_over:
                if kind == RESULT:
                    call.result = body, attachments
                call.finish(None)
        elif kind == ITEM:
            if call is None or call.items is None or not call.window:
                raise Violation("sent an item that was not asked for")
            call.window -= 1
            if not call.is_over:
                assert call.arrivals is not None
                call.items.append((body, attachments))
                call.arrivals.wake_one()
        elif kind == ERROR or (kind == CODED_ERROR and self.has_services):
            if call is not None and not self._is_evicted():  # if it is, the end is near
                error = self._error_of(kind, body, attachments)
                self._free_place(call)
                if getattr(error, "safe_to_retry", False):
                    call.may_have_run = False
                if not call.is_over:
                    call.finish(error)
        elif kind == MORE and self.has_services and len(body) == COUNT.size:
            if call is not None:
                call.input_window = min(call.input_window + COUNT.unpack(body)[0], MAX_CALLS)
                call.changes.wake_all()
        elif kind == WELCOME and call_id and not self.framer.max_calls:
            self.places = self.framer.max_calls = min(call_id, MAX_CALLS)
            self.line.wake_all()
        elif kind == GOODBYE and self.has_services:
            self._on_goodbye(call_id, body)
        else:
            raise Violation(f"sent an RPC frame of kind {kind}, which is malformed or unknown")

    def _error_of(self, kind: int, body: bytes, attachments: Attachments) -> Exception:
        if kind == CODED_ERROR:
            try:
                return coded_error(_CODED_ERROR.unpack(body, attachments))
            except Malformed as malformed:
                return RdmaError(f"the server's error cannot be read: {malformed!r}")
        error = parse_error(body)
        if error.type_name == DEADLINE_EXCEEDED:  # our own timer is late, as our loop was blocked
            return TimeoutError("the call's timeout passed, and the server cancelled it")
        error.safe_to_retry = error.type_name in NEVER_RAN
        if error.args == (UNAVAILABLE, IS_STOPPING) or (
            error.type_name == CANCELLED and self.goodbye
        ):
            error.reason = Reason.SERVER_STOPPING
        return error

    def _on_goodbye(self, why: int, body: bytes) -> None:
        if why == STOPPING and self.goodbye is None:
            self.goodbye = RemoteError(UNAVAILABLE, IS_STOPPING)
            self.goodbye.reason = Reason.SERVER_STOPPING
        elif why == EVICTED:
            text = body[:MAX_GOODBYE_BYTES].decode(errors="replace")
            saying = f", saying {text!r}" if text else ""
            self.goodbye = ConnectionLostError(
                f"the server at {self.pipe.where} evicted this client{saying}"
            )
            self.goodbye.reason = Reason.EVICTED
        else:
            return  # a later version's reason
        self.on_goodbye()

    def _is_evicted(self) -> bool:
        return self.goodbye is not None and self.goodbye.reason is Reason.EVICTED

    def _explained(self, error: RdmaError) -> RdmaError:
        """The connection's error, with what this protocol adds to its meaning."""
        if isinstance(error, PeerClosedError):  # a server first answers every call that it began
            error.reason, error.safe_to_retry = Reason.SERVER_STOPPING, True
        elif isinstance(error, ConnectionLostError) and self._is_evicted():
            assert self.goodbye is not None
            return self.goodbye
        return error

    def on_unreadable(self, kind: int, call_id: int, error: RdmaError) -> None:
        call = self.calls.get(call_id)
        if call is not None:
            if kind != ITEM:
                self._free_place(call)
            self.cancel(call, error)

    def refuse_calls(self, error: RdmaError) -> None:
        """Fail the calls that wait for a place, and new ones."""
        self.refusal, self.places = error, 0
        self.line.wake_all()
        self._stream_line.wake_all()

    def fail_calls(self, error: RdmaError) -> None:
        self.error = error = self.error or error  # the first cause stands
        calls, self.calls = self.calls, {}
        for call in calls.values():
            if error.safe_to_retry and not call.is_over:
                call.may_have_run = False
            self.cancel(call, error)
        self.refuse_calls(error)

    def on_end(self) -> None:
        assert self.pipe.error is not None
        self.fail_calls(self._explained(self.pipe.error))
        self.after_end()


class MakesCalls:
    """The part of `Client` that is compiled."""

    def __init__(self, route: "Route") -> None:
        self._route = route
        self._caller = route.caller
        self._is_direct = route.is_direct
        self._counters = route.ledger.counters

    async def call(
        self,
        method: str,
        /,
        *args: Any,
        kwargs: Mapping[str, Any] | None = None,
        timeout: float | None = None,
        returns: Any = Any,
        metadata: Mapping[str, str] | None = None,
    ) -> Any:
        """Call a method and return its result. Cancelling, or the timeout, cancels the handler.

        The handler may have run by then, and runs on until the cancellation reaches it.

        Args:
            method: Its name.
            *args: Its positional arguments. Leave buffers and arrays alone until the call ends.
                One may be an iterator or an async iterable, whose items are sent as a stream.
            kwargs: Its keyword arguments.
            timeout: Seconds for all of it, waiting for a place or a connection included.
            returns: A type to check the result against, and to convert it to.
            metadata: Strings for the server's `current_call()`: 128 entries and 8 KiB at most.

        Raises:
            RemoteError: The handler raised, or the server refused the call.
            TimeoutError: The timeout passed.
            PeerClosedError: The server has stopped in good order, and the call did not run.
            ConnectionLostError, ClosedError: The connection has ended. The call may have run,
                unless the error is `safe_to_retry`.
            ConnectError: A reconnecting client met a wrong secret, or no RPC server.
            RdmaError: The result is not a `returns`, or there is no memory for it.
            UnsupportedError: The server's aiordma is too old for metadata or an iterator.
            TypeError, ValueError: An argument cannot be sent, or they are past `max_size`.
        """
        unpacker = UNTYPED if returns is Any else unpacker_for(returns)
        if timeout is not None:
            timeout = duration("timeout", timeout)
        caller = self._caller  # which a reconnecting client may replace meanwhile
        started = None if timeout is None and self._counters is None else monotonic()
        frame, is_sent = None, False
        if metadata is None and self._is_direct:
            call_id = caller.new_id()
            frame = caller.plain_request(call_id, method, args, kwargs)
            is_sent = frame is not None and caller.try_send(frame, timeout)
        if is_sent or (frame is not None and timeout is None):
            call = caller.new_call(call_id, is_sent)  # while the request is on its way
            # As only the wait is left, a timer does what would else need a costly timeout block.
            timer = None if timeout is None else caller.start_timer(call, method, timeout)
            try:
                if not is_sent:
                    await caller.send_in_turn(call, frame)
                while not call.is_over:
                    await call.changes.wait()
                value = caller.result_of(call, method, unpacker)
            except BaseException as error:
                caller.cancel(call)
                if not self._route.will_retry(caller, call, error):
                    self._count(method, outcome_at_client(error), started)
                    raise
            else:
                self._count(method, "ok", started)
                return value
            finally:
                if timer is not None:
                    timer.cancel()
            frame = None  # sending it may have emptied it
        request = self._route.request(method, args, kwargs, metadata, unpacker, frame)
        frame = None  # or a traceback would keep the caller's buffers exported
        return await request.run(timeout, started)

    def _count(self, method: str, outcome: str, started: float | None) -> None:
        if started is not None and self._counters is not None:
            self._counters.count(method, outcome, started)


def _nothing() -> None:
    pass


def _checked(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(kwargs, Mapping) or not all(isinstance(key, str) for key in kwargs):
        raise TypeError("kwargs must be a mapping whose keys are strings")
    return dict(kwargs)
