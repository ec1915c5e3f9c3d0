"""A client's open calls: sending requests, and matching replies to them."""

import copy
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from .._arguments import duration
from .._engine import WaitQueue
from .._errors import ClosedError, RdmaError
from .._pipe import Violation
from .._pipe.pipe import MessagePipe
from ._codec import UNTYPED, Malformed, Packer, unpacker_for
from ._framer import Framer
from ._frames import (
    CALL,
    CANCEL,
    END,
    ERROR,
    HEADER,
    ITEM,
    KEYWORDS,
    MAX_CALLS,
    RESULT,
    STREAM_WINDOW,
    WELCOME,
    Attachments,
    Frame,
    name_field,
    parse_error,
)

_REMEMBERED_NAMES = 1024


class OpenCall:
    """A call or a stream, from its request until the server's last frame for it."""

    def __init__(self, call_id: int, changes: WaitQueue) -> None:
        self.id = call_id
        self.changes = changes
        self.result: tuple[bytes, Attachments] | None = None
        self.items: deque[tuple[bytes, Attachments]] | None = None  # only a stream has them
        self.window = STREAM_WINDOW
        self.error: Exception | None = None
        self.is_over = False  # for its caller; a cancelled call may still be open on the server
        self.is_being_sent = False


class Caller:
    """A client's end of the protocol.

    The server allows `max_calls` open calls. Each holds one of these *places* from its request
    until the server's last frame for it, and further calls wait in `line`.
    """

    def __init__(self, pipe: MessagePipe, after_end: Callable[[], object]) -> None:
        self._after_end = after_end
        self.pipe = pipe
        self.reactor = pipe.runtime.reactor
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

    async def send_in_turn(self, call: OpenCall, frame: Frame) -> None:
        call.is_being_sent = True
        try:
            if self.pipe.closed:
                raise ClosedError("the client is closed")
            if call.items is not None:
                await self._stream_line.until(self._has_room_for_stream)
                self._streams.add(call.id)
            await self._wait_for_place()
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
        if call.items is not None:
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
            call.is_over, call.error = True, error
            call.changes.wake_all()
            if call.id in self.calls and not call.is_being_sent:  # it would overtake the request
                self._enqueue_cancel(call)

    def _enqueue_cancel(self, call: OpenCall) -> None:
        if not self.reactor.forked:
            self.framer.enqueue(HEADER.pack(CANCEL, call.id), urgent=True)

    def unusable(self, method: str, error: Malformed) -> RdmaError:
        return RdmaError(f"the result of {method}() is malformed or of the wrong type: {error!r}")

    def on_frame(self, kind: int, call_id: int, body: bytes, attachments: Attachments) -> None:
        call = self.calls.get(call_id)
        if kind in (RESULT, END, ERROR):
            if call is None:
                return  # a cancellation crossed the reply, and has been answered too
            if kind != ERROR and (kind == END) == (call.items is None):
                raise Violation("answered a call as a stream, or a stream as a call")
            error = parse_error(body) if kind == ERROR else None
            self._free_place(call)
            if not call.is_over:
                call.is_over, call.error = True, error
                if kind == RESULT:
                    call.result = body, attachments
                call.changes.wake_all()
        elif kind == ITEM:
            if call is None or call.items is None or not call.window:
                raise Violation("sent an item that was not asked for")
            call.window -= 1
            if not call.is_over:
                call.items.append((body, attachments))
                call.changes.wake_one()
        elif kind == WELCOME and call_id and not self.framer.max_calls:
            self.framer.max_calls = min(call_id, MAX_CALLS)
            self.line.wake_all()
        else:
            raise Violation(f"sent an RPC frame of kind {kind}, which is malformed or unknown")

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

    def __init__(self, caller: Caller) -> None:
        self._caller = caller

    async def call(
        self,
        method: str,
        /,
        *args: Any,
        kwargs: Mapping[str, Any] | None = None,
        timeout: float | None = None,
        returns: Any = Any,
    ) -> Any:
        """Call a method and return its result. Cancelling, or the timeout, cancels the handler.

        The handler may have run by then, and runs on until the cancellation reaches it.

        Args:
            method: Its name.
            *args: Its positional arguments. Leave buffers and arrays alone until the call ends.
            kwargs: Its keyword arguments.
            timeout: Seconds for all of it, waiting for a place included.
            returns: A type to check the result against, and to convert it to.

        Raises:
            RemoteError: The handler raised, or the server refused the call.
            TimeoutError: The timeout passed.
            PeerClosedError: The server has stopped in good order, and the call did not run.
            ConnectionLostError, ClosedError: The connection has ended. The call may have run.
            RdmaError: The result is not a `returns`, or there is no memory for it.
            TypeError, ValueError: An argument cannot be sent, or they are past `max_size`.
        """
        if timeout is not None:
            timeout = duration("timeout", timeout)
            try:
                async with self._caller.reactor.loop.timeout(timeout):
                    return await self.call(method, *args, kwargs=kwargs, returns=returns)
            except TimeoutError:
                raise TimeoutError(f"{method}() gave no result in {timeout:g} seconds") from None
        unpacker = UNTYPED if returns is Any else unpacker_for(returns)
        call_id = self._caller.new_id()
        frame = self._caller.request(CALL, call_id, method, args, kwargs)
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
