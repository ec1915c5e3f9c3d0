"""From a client's frames to handlers, each call in a task of its own, and back."""

import contextvars
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from time import monotonic
from typing import Any

from .._engine import WaitQueue
from .._errors import ClosedError, ConnectionLostError, PeerClosedError, RdmaError
from .._loops import Cancellable, Job
from .._pipe import Feature, Violation
from .._pipe.pipe import MessagePipe
from .._runtime import Runtime
from ._codec import Malformed, Packer
from ._context import Call, Interceptor, current, intercept
from ._counters import OTHER_METHOD, Counters
from ._deadlines import Deadlines
from ._errors import (
    CANCELLED,
    DEADLINE_EXCEEDED,
    INVALID_CALL,
    INVALID_ITEM,
    IS_STOPPING,
    UNAVAILABLE,
    UNKNOWN_METHOD,
    Error,
    Refusal,
    outcome_at_server,
    text_of,
    unwrapped,
)
from ._framer import Framer
from ._frames import (
    CALL,
    CANCEL,
    CODED_ERROR,
    COUNT,
    END,
    EVICTED,
    HEADER,
    ITEM,
    KEYWORDS,
    MORE,
    OPTIONS,
    RESULT,
    STREAM,
    STREAM_WINDOW,
    WELCOME,
    Attachments,
    Frame,
    Options,
    error_frame,
    fields_of,
    goodbye_frame,
    split_options,
)
from ._input import Input
from ._methods import Method
from ._threads import Threads

logger = logging.getLogger("aiordma")

UNWIND_SECONDS = 5.0  # for a cancelled handler's clean-up
_set_current = current.set


class Handlers:
    """What the calls of all a listener's clients share.

    It is a semaphore for `max_handlers`, and keeps the *spare*: a task made ahead of its request,
    since starting a task takes longer than a round trip on a NIC.
    """

    def __init__(
        self,
        runtime: Runtime,
        methods: dict[bytes, Method],
        interceptors: tuple[Interceptor, ...],
        most: int,
        most_threads: int,
    ) -> None:
        self.reactor = runtime.reactor
        self.loop = runtime.loop
        self.methods = methods
        self.interceptors = interceptors
        self.threads = Threads(runtime, most_threads)
        self.deadlines = Deadlines(runtime.loop)
        self.counters: Counters | None = None
        self.context = contextvars.copy_context()
        self.free = most
        self.line = runtime.wait_queue()
        self.is_stopping = False
        self.spare: ServedCall | None = None

    def try_acquire(self) -> bool:
        if self.free <= 0 or self.line:
            return False
        self.free -= 1
        return True

    async def acquire_in_turn(self) -> None:
        await self.line.wait()
        while self.free <= 0:
            await self.line.wait()
        self.free -= 1

    def release(self) -> None:
        self.free += 1
        if self.line:
            self.line.wake_one()

    def make_spare(self) -> None:
        if self.spare is None and not self.is_stopping:
            self.spare = ServedCall(self)
            self.spare.start()

    def cancel_spare(self) -> None:
        spare, self.spare = self.spare, None
        if spare is not None and spare.task is not None and not self.loop.closed:
            spare.task.cancel()

    def name_in(self, body: bytes) -> str:
        """The method that a request names, for counting. Unknown names share one."""
        method = self.methods.get(body[: 1 + body[0]]) if body else None
        return OTHER_METHOD if method is None else method.name

    def close(self) -> None:
        self.threads.close()
        self.deadlines.cancel_timer()


class Dispatcher:
    """One client's calls.

    Attributes:
        connection: What `current_connection` gives its handlers.
        on_idle: Called when no handler is left, if the pipe has ended or the listener is stopping.
    """

    def __init__(self, pipe: MessagePipe, handlers: Handlers, max_calls: int) -> None:
        self.connection: Any = None
        self.deadline = None  # as `current` in `on_close` callbacks, which inherit none
        self.on_idle: Callable[[], object] = lambda: None
        self.pipe = pipe
        self._handlers = handlers
        self.has_services = Feature.RPC_SERVICES in pipe.features
        self.packer = Packer(pipe.max_size, pipe.features)
        self.framer = Framer(pipe, self, max_calls)
        self.unanswered: dict[int, ServedCall] = {}
        self.replies_out = 0  # how many of those have a reply queued, so may be done at the client
        self.tasks = 0
        self.has_ended = self.is_evicted = self._is_closing = False

    def start(self) -> None:
        self.framer.enqueue(HEADER.pack(WELCOME, self.framer.max_calls))
        self.framer.start()

    def describe(self) -> None:
        """An `on_close` callback has no current call."""

    def say_goodbye(self, why: int, text: str = "") -> None:
        if self.has_services and not self._is_closing:
            self.pipe.enqueue(goodbye_frame(why, text), urgent=True)

    def evict(self, text: str) -> None:
        if not (self._is_closing or self.has_ended):
            self.say_goodbye(EVICTED, text)
            self._is_closing = self.is_evicted = True
            self._handlers.loop.spawn(self._flush_goodbye, self.pipe.abort, self._handlers.context)
            self.cancel_all()

    async def _flush_goodbye(self) -> None:
        await self.pipe.wait_until_idle()
        await self.pipe.ownership.flush(after_error=True)  # no CLOSE, which would promise too much

    async def aclose(self) -> None:
        """Close in good order, which promises that unanswered calls never ran; or else abort."""
        if self.is_evicted:
            await self._flush_goodbye()
            return
        self._is_closing = True
        if not await self.pipe.wait_until_idle() or self.unanswered:
            self.pipe.abort()
        await self.pipe.aclose()

    def on_frame(self, kind: int, call_id: int, body: bytes, attachments: Attachments) -> None:
        calls = self.unanswered
        if self._is_closing:
            return  # the orderly close tells the client that these calls never ran
        options = None
        if kind & OPTIONS and kind & ~(KEYWORDS | OPTIONS) in (CALL, STREAM) and self.has_services:
            options, body = split_options(body)
            kind ^= OPTIONS
        if kind & ~KEYWORDS in (CALL, STREAM):
            if call_id in calls or len(calls) - self.replies_out >= self.framer.max_calls:
                raise Violation("reused a call's id, or opened more calls than it may")
            if self._handlers.is_stopping:
                self.framer.enqueue(error_frame(call_id, UNAVAILABLE, IS_STOPPING))
                if (counters := self._handlers.counters) is not None:
                    counters.count(self._handlers.name_in(body), "refused", monotonic())
                return
            call, self._handlers.spare = self._handlers.spare, None
            if call is None:
                call = ServedCall(self._handlers)
            calls[call_id] = call
            self.tasks += 1
            if options is not None:
                call.apply(self, call_id, options)
            call.take(self, kind, call_id, body, attachments)
        elif kind == CANCEL:
            if call_id in calls:
                calls[call_id].cancel(let_reply_finish=True)
            else:  # the client cannot know whether a call that it withdrew has arrived
                self.enqueue_cancelled(call_id)
        elif kind == MORE and len(body) == COUNT.size:
            if call_id in calls:
                calls[call_id].allow(*COUNT.unpack(body))
        elif kind in (ITEM, END) and self.has_services:
            if call_id in calls:
                source = calls[call_id].input()
                if kind == ITEM:
                    source.on_item(body, attachments)
                else:
                    source.on_end()
        else:
            raise Violation(f"sent an RPC frame of kind {kind}, which is malformed or unknown")

    def on_unreadable(self, kind: int, call_id: int, error: RdmaError) -> None:
        logger.warning("%r could not receive a call: %s", self.connection, error)
        reason = "the server has no memory for the call; its log says more"
        if kind != ITEM:
            self.framer.enqueue(error_frame(call_id, UNAVAILABLE, reason))
        elif call_id in self.unanswered:
            self.unanswered[call_id].input().fail(Error(INVALID_ITEM, reason))

    def enqueue_cancelled(self, call_id: int) -> None:
        self.framer.enqueue(error_frame(call_id, CANCELLED, "the call was cancelled"))

    def cancel_all(self) -> None:
        for call in list(self.unanswered.values()):
            call.cancel(let_reply_finish=False)

    def on_end(self) -> None:
        if isinstance(self.pipe.error, ConnectionLostError):
            logger.info("%s", self.pipe.error)
        self.has_ended = True
        self.pipe.abort()
        if self._handlers.loop.closed:
            self.tasks = 0  # they will never run again
        else:
            self.cancel_all()
        if not self.tasks:
            self.on_idle()


class ServedCall:
    """One call on the server. It ends with exactly one last frame, which frees its place."""

    def __init__(self, handlers: Handlers) -> None:
        self._handlers = handlers
        self.task: Job | None = None
        self._next_interruption: Cancellable | None = None
        self._changes: WaitQueue | None = None  # the request has come, or the window has opened
        self._window = STREAM_WINDOW
        self._has_request = self._has_slot = self._is_sending = self._is_cancelled = False
        self._reply_is_out = self._has_expired = self._is_cut_short = False
        self.deadline: float | None = None  # what nested calls inherit, while this one is open
        self._options: Options | None = None
        self._input: Input | None = None
        self._method: Method | None = None
        self._description: Call | None = None
        self._outcome = "ok"

    @property
    def connection(self) -> Any:
        return self._dispatcher.connection

    def describe(self) -> Call | None:
        """What `current_call` gives, made on first use."""
        if self._description is None and self._method is not None:
            method, options = self._method, self._options
            metadata = {} if options is None else options.metadata
            deadline = None if options is None else self._first_deadline
            self._description = Call(method.name, metadata, deadline, method.is_stream)
            self._description.cancelled = self._is_cancelled
        return self._description

    def threads(self) -> Threads:
        self.describe()  # now, or the thread would race with `cancel` to make it
        return self._handlers.threads

    def interrupt_thread(self) -> None:
        """Tell a handler in a thread, which cannot be cancelled, that nobody waits for it."""
        if self._description is not None:
            self._description.cancelled = True
        if self._input is not None:
            self._input.fail(ClosedError("the call was cancelled"))

    def input(self) -> Input:
        if self._input is None:
            raise Violation("sent an item for a call that has no input")
        return self._input

    def apply(self, dispatcher: Dispatcher, call_id: int, options: Options) -> None:
        self._options, now = options, monotonic()
        if options.time_left is not None:
            self.deadline = now + options.time_left
        self._first_deadline = self.deadline
        if options.timeout is not None:
            self._handlers.deadlines.add(self, now + options.timeout)
        if options.input_at is not None:
            self._input = Input(
                dispatcher.pipe.runtime, dispatcher.framer, call_id, options.input_at
            )

    def start(self) -> None:
        handlers = self._handlers
        self.task = handlers.loop.spawn(self._run, self._on_task_end, handlers.context)
        if self._is_cancelled:  # by its own handler, in an eager task
            self.task.cancel()

    def take(
        self, dispatcher: Dispatcher, kind: int, call_id: int, body: bytes, attachments: Attachments
    ) -> None:
        self._dispatcher, self._kind, self._id = dispatcher, kind, call_id
        self._body, self._attachments = body, attachments
        self._has_request, self._is_stream = True, kind & ~KEYWORDS == STREAM
        self._arrival = None if self._handlers.counters is None else monotonic()
        if self.task is None:
            self.start()
        elif self._changes is not None:
            self._changes.wake_all()

    def cancel(self, *, let_reply_finish: bool) -> None:
        """Cancel the handler. Withdrawing a reply in mid-send can abort the connection."""
        self._is_cancelled, self.deadline = True, None
        if self._description is not None:
            self._description.cancelled = True
        if let_reply_finish and self._is_sending:
            self._dispatcher.framer.give_up(self._id)
        elif self._next_interruption is None:
            self._interrupt()

    def expire(self) -> None:
        self._has_expired = True
        self.cancel(let_reply_finish=True)

    def _interrupt(self) -> None:
        """Cancel its task, and again later: a handler can miss one, but needs time to clean up."""
        self._next_interruption = self._handlers.loop.call_later(UNWIND_SECONDS, self._interrupt)
        if self.task is not None:
            self.task.cancel()

    def allow(self, items: int) -> None:
        self._window += items
        if self._changes is not None:
            self._changes.wake_all()

    async def _run(self) -> None:
        handlers = self._handlers
        _set_current(self)
        if not self._has_request:
            self._changes = WaitQueue(handlers.reactor)
            await self._changes.wait()
        dispatcher = self._dispatcher
        if not handlers.try_acquire():
            await handlers.acquire_in_turn()
        self._has_slot = True
        method = None
        try:
            method = self._method = self._find_method()
            if handlers.interceptors:
                result = await self._intercept(method)
            elif self._is_stream:
                await self._stream(self._invoke(method))
            else:
                result = await self._invoke(method)
            if not self._is_stream:
                frame: Frame = dispatcher.packer.frame(RESULT, self._id, b"", result)
            elif self._is_cut_short:
                return
            else:
                frame = HEADER.pack(END, self._id)
        except Exception as error:
            frame = self._report(method, error)
        finally:
            self._free_slot()
        if not dispatcher.framer.try_send(frame):
            self._is_sending = True
            try:
                try:
                    await dispatcher.framer.send_in_turn(frame, self._on_reply_out)
                except (ValueError, RdmaError) as error:  # it is too large, or its region closed
                    await dispatcher.framer.send_in_turn(
                        self._report(method, error), self._on_reply_out
                    )
            except RdmaError:
                return  # the connection has ended
            if not self._reply_is_out:
                return  # it was given up, and `_on_task_end` answers
        self._forget()
        if not (dispatcher.unanswered or dispatcher.has_ended):
            handlers.make_spare()
        if self.task is not None:  # an eager task can end before `spawn` has returned
            self.task.end()

    def _on_reply_out(self) -> None:
        """Count the reply as sent: the client may reuse its place before this task resumes."""
        if not self._reply_is_out:
            self._reply_is_out = True
            self._dispatcher.replies_out += 1

    def _forget(self) -> None:
        del self._dispatcher.unanswered[self._id]
        self._dispatcher.replies_out -= self._reply_is_out
        if self._arrival is not None:
            handlers, method = self._handlers, self._method
            assert handlers.counters is not None
            name = handlers.name_in(self._body) if method is None else method.name
            handlers.counters.count(name, self._outcome, self._arrival)
        if self._options is not None:
            self.deadline = None
            self._handlers.deadlines.expiries.pop(self, None)
            if self._input is not None:
                self._input.fail(ClosedError("the call is over"))

    def _free_slot(self) -> None:
        if self._has_slot:
            self._has_slot = False
            self._handlers.release()

    def _on_task_end(self) -> None:
        if self._next_interruption is not None:
            self._next_interruption.cancel()
        # Break the reference cycles, which would hold the arguments until a collection.
        self.task = self._next_interruption = None
        if not self._has_request:
            if self._handlers.spare is self:
                self._handlers.spare = None
            return
        dispatcher = self._dispatcher
        if dispatcher.unanswered.get(self._id) is self:
            is_lost = dispatcher.has_ended and not isinstance(
                dispatcher.pipe.error, PeerClosedError
            )
            self._outcome = "timeout" if self._has_expired else "lost" if is_lost else "cancelled"
            self._forget()
            if self._has_expired:
                dispatcher.framer.enqueue(error_frame(self._id, DEADLINE_EXCEEDED, "it timed out"))
            else:
                dispatcher.enqueue_cancelled(self._id)
            if not self._is_cancelled and dispatcher.pipe.connected:
                logger.warning(
                    "a handler of %r met a cancellation that no end asked for",
                    dispatcher.connection,
                )
        dispatcher.tasks -= 1
        if not dispatcher.tasks and (dispatcher.has_ended or self._handlers.is_stopping):
            dispatcher.on_idle()

    def _find_method(self) -> Method:
        body, size = self._body, len(self._body)
        name_ends = min(1 + body[0], size) if size else 0
        method = self._handlers.methods.get(body[:name_ends])
        if method is None:
            name = self._body[1:name_ends].decode(errors="replace")
            raise Refusal(UNKNOWN_METHOD, f"there is no method {name!r}")
        if method.is_stream is not self._is_stream:
            cure = "client.stream" if method.is_stream else "client.call"
            raise Refusal(INVALID_CALL, f"{method.name}() must be called with {cure}()")
        self._body = body[name_ends:size]
        return method

    def _invoke(self, method: Method) -> Any:
        body, attachments, has_keywords = self._body, self._attachments, self._kind & KEYWORDS != 0
        self._body, self._attachments = b"", ()
        is_plain = len(body) and not has_keywords and self._input is None
        unpacker = method.by_first_byte.get(body[0]) if is_plain else None
        if unpacker is not None:
            try:
                args = unpacker.unpack(body, attachments)
            except Malformed:
                pass  # the slow path below names the wrong argument
            else:
                return method.handler(*args)
        args, kwargs = method.arguments(body, attachments, has_keywords, self._input)
        return method.handler(*args, **kwargs)

    def _intercept(self, method: Method) -> Awaitable[Any]:
        """The arguments are decoded inside the interceptors, once however often they proceed."""
        arguments = None

        async def proceed() -> Any:
            nonlocal arguments
            if arguments is None:
                has_keywords = self._kind & KEYWORDS != 0
                arguments = method.arguments(
                    self._body, self._attachments, has_keywords, self._input
                )
                self._body, self._attachments = b"", ()
            running = method.handler(*arguments[0], **arguments[1])
            return await (self._stream(running) if method.is_stream else running)

        call = self.describe()
        assert call is not None
        return intercept(self._handlers.interceptors, call, proceed)

    async def _stream(self, generator: AsyncGenerator[object, None]) -> None:
        handlers, dispatcher = self._handlers, self._dispatcher
        self._changes = WaitQueue(handlers.reactor)
        async with aclosing(generator):
            async for item in generator:
                frame = dispatcher.packer.frame(ITEM, self._id, b"", item)
                self._window -= 1
                self._free_slot()  # while it waits for its reader
                self._is_sending = True
                try:
                    await dispatcher.framer.send(frame)
                finally:
                    self._is_sending = False
                    if isinstance(frame, list):
                        frame.clear()  # or the generator could not resize or close its buffer
                if self._is_cancelled:  # while the item was on its way
                    self._is_cut_short = True
                    return
                while not self._window:
                    await self._changes.wait()
                if not handlers.try_acquire():
                    await handlers.acquire_in_turn()
                self._has_slot = True

    def _report(self, method: Method | None, error: Exception) -> Frame:
        self._outcome = outcome_at_server(error)
        if isinstance(error, Refusal):
            return error_frame(self._id, error.code, error.message)
        if isinstance(error := unwrapped(error), Error):
            if not self._dispatcher.has_services:
                return error_frame(self._id, type(error).__name__, text_of(error))
            try:
                return self._dispatcher.packer.frame(CODED_ERROR, self._id, b"", fields_of(error))
            except (TypeError, ValueError) as unsendable:
                error, self._outcome = unsendable, "error"
        pipe = self._dispatcher.pipe
        if not (isinstance(error, RdmaError) and pipe.send_closed):  # the loss is logged elsewhere
            name = method and method.name
            logger.error("%s() failed for %s", name, pipe.where, exc_info=error)
        return error_frame(self._id, type(error).__name__, text_of(error))
