"""From a client's frames to handlers, each call in a task of its own, and back."""

import contextvars
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from .._core.runtime import Runtime
from .._engine import WaitQueue
from .._errors import RdmaError
from .._loops import Cancellable, Job
from ..messages._connection import Connection
from ..messages._wire import Violation
from ._channel import Channel
from ._codec import Malformed, Packer
from ._errors import CANCELLED, INVALID_CALL, UNAVAILABLE, UNKNOWN_METHOD, Refusal, text_of
from ._frames import (
    CALL,
    CANCEL,
    COUNT,
    END,
    HEADER,
    ITEM,
    KEYWORDS,
    MORE,
    RESULT,
    STREAM,
    STREAM_WINDOW,
    Attachments,
    Frame,
    error_frame,
)
from ._methods import Method

logger = logging.getLogger("aiordma")

UNWIND_SECONDS = 5.0  # for a cancelled handler's clean-up

# A list of one connection, so that a spare task can set this before it knows which.
current: contextvars.ContextVar[list[Any]] = contextvars.ContextVar("aiordma.rpc.connection")


class Handlers:
    """What the calls of all a listener's clients share.

    Making a task and waiting for its first turn take longer than a round trip on a NIC. So between
    calls one is made ahead, the spare, which the next request wakes in the turn that it arrives.
    """

    def __init__(self, runtime: Runtime, methods: dict[bytes, Method], most: int) -> None:
        self.reactor = runtime.reactor
        self.loop = runtime.loop
        self.methods = methods
        self.context = contextvars.copy_context()
        self.free = most
        self.line = runtime.wait_queue()
        self.is_stopping = False
        self.spare: Call | None = None

    def try_enter(self) -> bool:
        if self.free <= 0 or self.line:
            return False
        self.free -= 1
        return True

    async def enter_in_turn(self) -> None:
        await self.line.wait()
        while self.free <= 0:
            await self.line.wait()
        self.free -= 1

    def leave(self) -> None:
        self.free += 1
        self.line.wake_one()

    def make_spare(self) -> None:
        if self.spare is None and not self.is_stopping:
            self.spare = Call(self)
            self.spare.start()

    def drop_spare(self) -> None:
        spare, self.spare = self.spare, None
        if spare is not None and spare._task is not None and not self.loop.closed:
            spare._task.cancel()


class Dispatcher:
    """One client's calls."""

    def __init__(self, connection: Connection, handlers: Handlers, max_calls: int) -> None:
        self._connection = connection
        self._protocol = connection._protocol
        self._handlers = handlers
        self._packer = Packer(self._protocol.theirs.max_size)
        self._channel = Channel(connection, self, max_calls)
        self._unanswered: dict[int, Call] = {}
        self._replies_out = 0  # of those, how many the client may have taken as answered
        self._tasks = 0
        self._has_ended = self._is_dismissed = False

    def _on_frame(self, kind: int, call_id: int, body: bytes, attachments: Attachments) -> None:
        calls = self._unanswered
        if self._is_dismissed:
            return  # the orderly close tells the client that these calls never ran
        if kind & ~KEYWORDS in (CALL, STREAM):
            if call_id in calls or len(calls) - self._replies_out >= self._channel.max_calls:
                raise Violation("reused a call's id, or opened more calls than it may")
            if self._handlers.is_stopping:
                self._channel.post(error_frame(call_id, UNAVAILABLE, "the server is stopping"))
                return
            call, self._handlers.spare = self._handlers.spare, None
            if call is None:
                call = Call(self._handlers)
            calls[call_id] = call
            self._tasks += 1
            call.take(self, kind, call_id, body, attachments)
        elif kind == CANCEL:
            if call_id in calls:
                calls[call_id].cancel(gently=True)
            else:  # the client cannot know whether a call that it withdrew has arrived
                self._post_cancelled(call_id)
        elif kind == MORE and len(body) == COUNT.size:
            if call_id in calls:
                calls[call_id].allow(*COUNT.unpack(body))
        else:
            raise Violation(f"sent an RPC frame of kind {kind}, which is malformed or unknown")

    def _on_unreadable(self, kind: int, call_id: int, error: RdmaError) -> None:
        logger.warning("%r could not receive a call: %s", self, error)
        reason = "the server has no memory for the call; its log says more"
        self._channel.post(error_frame(call_id, UNAVAILABLE, reason))

    def _post_cancelled(self, call_id: int) -> None:
        self._channel.post(error_frame(call_id, CANCELLED, "the call was cancelled"))

    def _cancel_all(self) -> None:
        for call in list(self._unanswered.values()):
            call.cancel(gently=False)

    def _on_end(self) -> None:
        self._has_ended = True
        self._connection.abort()
        if self._handlers.loop.closed:
            self._tasks = 0  # they will never run again
        else:
            self._cancel_all()
        if not self._tasks:
            self._on_idle()

    def _on_idle(self) -> None:
        """No handler is left, of a connection that has ended or a listener that is stopping."""
        raise NotImplementedError


class Call:
    """It gets exactly one last frame, which gives the client its place back."""

    def __init__(self, handlers: Handlers) -> None:
        self._handlers = handlers
        self._task: Job | None = None
        self._next_interruption: Cancellable | None = None
        self._changes: WaitQueue | None = None  # the request has come, or the window has opened
        self._window = STREAM_WINDOW
        self._has_request = self._has_slot = self._is_sending = self._is_cancelled = False
        self._reply_is_out = False

    def start(self) -> None:
        handlers = self._handlers
        self._task = handlers.loop.spawn(self._run, self._on_task_end, handlers.context)
        if self._is_cancelled:  # by its own handler, in an eager task
            self._task.cancel()

    def take(
        self, session: Dispatcher, kind: int, call_id: int, body: bytes, attachments: Attachments
    ) -> None:
        self._session, self._kind, self._id = session, kind, call_id
        self._body, self._attachments = body, attachments
        self._has_request = True
        if self._task is None:
            self.start()
        elif self._changes is not None:
            self._changes.wake_all()

    def cancel(self, *, gently: bool) -> None:
        """Cancel the handler. `gently` lets a reply being sent finish: withdrawing it can abort the
        connection."""
        self._is_cancelled = True
        if self._next_interruption is None and not (gently and self._is_sending):
            self._interrupt()

    def _interrupt(self) -> None:
        """A handler can miss a cancellation, but another at once would cut its clean-up short."""
        self._next_interruption = self._handlers.loop.call_later(UNWIND_SECONDS, self._interrupt)
        if self._task is not None:
            self._task.cancel()

    def allow(self, items: int) -> None:
        self._window += items
        if self._changes is not None:
            self._changes.wake_all()

    async def _run(self) -> None:
        handlers = self._handlers
        holder: list[Any] = [None]
        current.set(holder)
        if not self._has_request:
            self._changes = WaitQueue(handlers.reactor)
            await self._changes.wait()
        session = holder[0] = self._session
        if not handlers.try_enter():
            await handlers.enter_in_turn()
        self._has_slot = True
        method = None
        try:
            method = self._find_method()
            if method.is_stream:
                if not await self._stream(self._invoke(method)):
                    return
                frame: Frame = HEADER.pack(END, self._id)
            else:
                result = await self._invoke(method)
                frame = session._packer.frame(RESULT, self._id, b"", result)
        except Exception as error:
            frame = self._report(method, error)
        finally:
            self._free_slot()
        if not session._protocol.try_send(frame):
            self._is_sending = True
            sender = session._connection._sender
            try:
                try:
                    await sender.send(frame, self._on_reply_out)
                except (ValueError, RdmaError) as error:  # it is too large, or its region closed
                    await sender.send(self._report(method, error), self._on_reply_out)
            except RdmaError:
                return  # the connection has ended
        self._forget()
        if not (session._unanswered or session._has_ended):
            handlers.make_spare()
        if self._task is not None:  # an eager task can end before `spawn` has returned
            self._task.end()

    def _on_reply_out(self) -> None:
        """The client may reuse the call's place before this task resumes."""
        if not self._reply_is_out:
            self._reply_is_out = True
            self._session._replies_out += 1

    def _forget(self) -> None:
        del self._session._unanswered[self._id]
        self._session._replies_out -= self._reply_is_out

    def _free_slot(self) -> None:
        if self._has_slot:
            self._has_slot = False
            self._handlers.leave()

    def _on_task_end(self) -> None:
        if self._next_interruption is not None:
            self._next_interruption.cancel()
        # Cycles, which would hold the arguments until a collection.
        self._task = self._next_interruption = None
        if not self._has_request:
            if self._handlers.spare is self:
                self._handlers.spare = None
            return
        session = self._session
        if session._unanswered.get(self._id) is self:
            self._forget()
            session._post_cancelled(self._id)
            if not self._is_cancelled and session._connection.connected:
                logger.warning("a handler of %r met a cancellation that no end asked for", session)
        session._tasks -= 1
        if not session._tasks and (session._has_ended or self._handlers.is_stopping):
            session._on_idle()

    def _find_method(self) -> Method:
        body, size = self._body, len(self._body)
        name_ends = min(1 + body[0], size) if size else 0
        method = self._handlers.methods.get(body[:name_ends])
        if method is None:
            name = self._body[1:name_ends].decode(errors="replace")
            raise Refusal(UNKNOWN_METHOD, f"there is no method {name!r}")
        if method.is_stream != (self._kind & ~KEYWORDS == STREAM):
            cure = "client.stream" if method.is_stream else "client.call"
            raise Refusal(INVALID_CALL, f"{method.name}() must be called with {cure}()")
        self._body = body[name_ends:size]
        return method

    def _invoke(self, method: Method) -> Any:
        body, attachments, has_keywords = self._body, self._attachments, self._kind & KEYWORDS != 0
        self._body, self._attachments = b"", ()
        is_plain = len(body) and not (attachments or has_keywords)
        unpacker = method.by_first_byte.get(body[0]) if is_plain else None
        if unpacker is not None:
            try:
                args = unpacker.unpack(body, ())
            except Malformed:
                pass  # the long way names the argument
            else:
                return method.handler(*args)
        args, kwargs = method.arguments(body, attachments, has_keywords)
        return method.handler(*args, **kwargs)

    async def _stream(self, generator: AsyncGenerator[object, None]) -> bool:
        """False if the client cancelled it while an item was on its way."""
        handlers, session = self._handlers, self._session
        self._changes = WaitQueue(handlers.reactor)
        async with aclosing(generator):
            async for item in generator:
                frame = session._packer.frame(ITEM, self._id, b"", item)
                self._window -= 1
                self._free_slot()  # while it waits for its reader
                self._is_sending = True
                try:
                    await session._connection.send(frame)
                finally:
                    self._is_sending = False
                if self._is_cancelled:
                    return False
                while not self._window:
                    await self._changes.wait()
                if not handlers.try_enter():
                    await handlers.enter_in_turn()
                self._has_slot = True
        return True

    def _report(self, method: Method | None, error: Exception) -> bytes:
        if isinstance(error, Refusal):
            return error_frame(self._id, *error.args)
        connection = self._session._connection
        if not (isinstance(error, RdmaError) and connection._protocol.is_mute):  # no news
            name = method and method.name
            logger.error("%s() failed for %s", name, connection._where, exc_info=error)
        return error_frame(self._id, type(error).__name__, text_of(error))
