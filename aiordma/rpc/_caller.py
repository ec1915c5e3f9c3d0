"""A client's open calls: sending requests, and matching replies to them."""

import copy
from collections import deque
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from .._engine import WaitQueue
from .._errors import ClosedError, RdmaError
from .._pipe import Feature, Violation
from .._pipe.pipe import MessagePipe
from ._codec import UNTYPED, Malformed, Packer, Unpacker, unpacker_for
from ._context import current
from ._errors import DEADLINE_EXCEEDED
from ._framer import Framer
from ._frames import (
    CALL,
    CANCEL,
    CODED_ERROR,
    COUNT,
    END,
    ERROR,
    HEADER,
    ITEM,
    KEYWORDS,
    MAX_CALLS,
    MORE,
    RESULT,
    STREAM_WINDOW,
    WELCOME,
    Attachments,
    CodedError,
    Frame,
    coded_error,
    name_field,
    parse_error,
)

if TYPE_CHECKING:
    from ._route import Route

_REMEMBERED_NAMES = 1024
_CODED_ERROR = Unpacker(CodedError)
_get_current = current.get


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

    def finish(self, error: Exception | None) -> None:
        self.is_over, self.error = True, error
        self.changes.wake_all()
        if self.arrivals is not None:
            self.arrivals.wake_all()


class Caller:
    """A client's end of the protocol.

    The server allows `max_calls` open calls. Each holds one of these *places* from its request
    until the server's last frame for it, and further calls wait in `line`.
    """

    def __init__(self, pipe: MessagePipe, after_end: Callable[[], object]) -> None:
        self._after_end = after_end
        self.pipe = pipe
        self.reactor = pipe.runtime.reactor
        self.has_services = Feature.RPC_SERVICES in pipe.features
        self._packer = Packer(pipe.max_size, pipe.features)
        self._names: dict[str, bytes] = {}
        self.calls: dict[int, OpenCall] = {}
        self._last_id = 0
        self.line = WaitQueue(self.reactor)  # callers beyond the server's `max_calls`
        self._streams: set[int] = set()
        self._stream_line = WaitQueue(self.reactor)
        self._always_yields = self.reactor.loop.asyncio_loop is None
        self.error: RdmaError | None = None
        self.framer = Framer(pipe, self, max_calls=0)  # until the server's welcome

    def try_send(self, frame: Frame) -> bool:
        """Send a request now, if there is a place for it and it need not wait."""
        has_place = len(self.calls) < self.framer.max_calls and not self.line
        return has_place and not self._always_yields and self.pipe.try_send(frame)

    def new_id(self) -> int:
        self.reactor.check()
        self._last_id += 1
        return self._last_id

    def new_call(self, call_id: int) -> OpenCall:
        return OpenCall(call_id, self.pipe.wait_queue())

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
        """A call's frame; or None if it inherits a deadline, or an argument may be an iterator."""
        served = _get_current(None)
        if served is not None and served.deadline is not None:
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
            self.calls[call.id] = call
            await self.pipe.send(frame)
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
        return len(self._streams) < most or self.error is not None

    def _free_stream_place(self, call: OpenCall) -> None:
        if call.id in self._streams:
            self._streams.remove(call.id)
            self._stream_line.wake_one()

    def _free_place(self, call: OpenCall) -> None:
        del self.calls[call.id]
        self.line.wake_one()
        if call.items is not None or call.has_input:
            self._free_stream_place(call)

    async def _wait_for_place(self) -> None:
        if self.line:
            await self.line.wait()
        elif (checkpoint := self.line.pace()) is not None:
            await checkpoint
        while len(self.calls) >= self.framer.max_calls:
            if self.error is not None:
                raise copy.copy(self.error)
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
            if call is not None:
                error = self._error_of(kind, body, attachments)
                self._free_place(call)
                if not call.is_over:
                    call.finish(error)
        elif kind == MORE and self.has_services and len(body) == COUNT.size:
            if call is not None:
                call.input_window = min(call.input_window + COUNT.unpack(body)[0], MAX_CALLS)
                call.changes.wake_all()
        elif kind == WELCOME and call_id and not self.framer.max_calls:
            self.framer.max_calls = min(call_id, MAX_CALLS)
            self.line.wake_all()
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
        return error

    def on_unreadable(self, kind: int, call_id: int, error: RdmaError) -> None:
        call = self.calls.get(call_id)
        if call is not None:
            if kind != ITEM:
                self._free_place(call)
            self.cancel(call, error)

    def fail_calls(self, error: RdmaError) -> None:
        self.error = error = self.error or error  # the first cause stands
        self.framer.max_calls = 0  # so that new calls find the error
        calls, self.calls = self.calls, {}
        for call in calls.values():
            self.cancel(call, error)
        self.line.wake_all()
        self._stream_line.wake_all()

    def on_end(self) -> None:
        assert self.pipe.error is not None
        self.fail_calls(self.pipe.error)
        self._after_end()


class MakesCalls:
    """The part of `Client` that is compiled."""

    def __init__(self, route: "Route") -> None:
        self._route = route
        self._caller = route.caller
        self._is_direct = route.is_direct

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
            timeout: Seconds for all of it, waiting for a place included.
            returns: A type to check the result against, and to convert it to.
            metadata: Strings for the server's `current_call()`: 128 entries and 8 KiB at most.

        Raises:
            RemoteError: The handler raised, or the server refused the call.
            TimeoutError: The timeout passed.
            PeerClosedError: The server has stopped in good order, and the call did not run.
            ConnectionLostError, ClosedError: The connection has ended. The call may have run.
            RdmaError: The result is not a `returns`, or there is no memory for it.
            UnsupportedError: The server's aiordma is too old for metadata or an iterator.
            TypeError, ValueError: An argument cannot be sent, or they are past `max_size`.
        """
        unpacker = UNTYPED if returns is Any else unpacker_for(returns)
        frame = None
        if timeout is None and metadata is None and self._is_direct:
            call_id = self._caller.new_id()
            frame = self._caller.plain_request(call_id, method, args, kwargs)
        if frame is None:
            return await self._route.call(method, args, kwargs, timeout, metadata, unpacker)
        is_sent = self._caller.try_send(frame)
        call = self._caller.new_call(call_id)  # while the request is on its way
        try:
            if is_sent:
                self._caller.calls[call_id] = call
            else:
                await self._caller.send_in_turn(call, frame)
            while not call.is_over:
                await call.changes.wait()
        except BaseException:
            self._caller.cancel(call)
            raise
        if call.result is None:
            assert call.error is not None
            raise copy.copy(call.error)
        try:
            return unpacker.unpack(call.result[0], call.result[1])
        except Malformed as error:
            raise self._caller.unusable(method, error) from None


def _checked(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(kwargs, Mapping) or not all(isinstance(key, str) for key in kwargs):
        raise TypeError("kwargs must be a mapping whose keys are strings")
    return dict(kwargs)
