"""One client, as the server sees it: its calls, each in a task of its own."""

import contextvars
import logging
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

from .._engine import WaitQueue
from .._errors import ConnectionLostError, RdmaError
from .._loops import Cancellable
from ..messages._connection import Connection as Messages
from ..messages._wire import Violation
from ._channel import Channel
from ._codec import Packer
from ._errors import CANCELLED, INVALID_CALL, UNAVAILABLE, UNKNOWN_METHOD, Refusal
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
    WELCOME,
    Attachments,
    Frame,
    error_frame,
)
from ._methods import Method
from ._peer import Peer

if TYPE_CHECKING:
    from ._listener import Listener

logger = logging.getLogger("aiordma")

UNWIND_SECONDS = 5.0  # for a cancelled handler's clean-up

_REQUESTS = frozenset({CALL, STREAM, CALL | KEYWORDS, STREAM | KEYWORDS})
_current: contextvars.ContextVar["Connection"] = contextvars.ContextVar("aiordma.rpc.connection")


def current_connection() -> "Connection":
    """The connection whose call this handler, or a task that it started, is serving.

    Raises:
        RdmaError: This is no handler.
    """
    try:
        return _current.get()
    except LookupError:
        raise RdmaError("current_connection() works only inside an RPC handler") from None


class Connection(Peer):
    """A client, from `current_connection`. It is one object for all its calls, and can be a key.

    Attributes:
        device: Where to register memory for `read` and `write`.
        peer: The client's `(host, port)`.
        local: Our `(host, port)`.
    """

    def __init__(self, connection: Messages, listener: "Listener") -> None:
        super().__init__(connection)
        self._listener = listener
        self._packer = Packer()
        self._channel = Channel(connection, self, listener._max_calls)
        self._loop = connection._runtime.loop
        self._context = listener._context.copy()
        self._context.run(_current.set, self)
        self._unanswered: dict[int, _Call] = {}
        self._tasks = 0
        self._has_ended = False

    @property
    def closed(self) -> bool:
        """Whether the connection has ended."""
        return self._has_ended

    def abort(self) -> None:
        """Drop the client, and cancel its handlers, the calling one too."""
        self._connection.abort()

    def __repr__(self) -> str:
        return f"<RPC connection from {self._connection._where}>"

    def _start(self) -> None:
        self._channel.post(HEADER.pack(WELCOME, self._channel.max_calls))
        self._channel.start()

    def _on_frame(self, kind: int, call_id: int, body: bytes, attachments: Attachments) -> None:
        calls = self._unanswered
        if kind in _REQUESTS:
            # One more than allowed: a long reply can reach the client before its task resumes.
            if call_id in calls or len(calls) > self._channel.max_calls:
                raise Violation("reused a call's id, or opened more calls than it may")
            if self._listener._is_stopping:
                self._channel.post(error_frame(call_id, UNAVAILABLE, "the server is stopping"))
                return
            call = calls[call_id] = _Call(self, kind, call_id, body, attachments)
            self._tasks += 1
            self._context.run(call.start)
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

    async def _dismiss(self) -> None:
        """An orderly close tells the client that the calls with no answer never ran."""
        await self._connection._until_sent()
        if self._unanswered or not self._connection._has_sent_all():
            self.abort()
        await self._connection.aclose()

    def _on_end(self) -> None:
        self._has_ended = True
        if isinstance(self._connection._error, ConnectionLostError):
            logger.info("%s", self._connection._error)
        self._connection.abort()
        if self._loop.closed:
            self._tasks = 0  # they will never run again
        else:
            self._cancel_all()
        if not self._tasks:
            self._on_idle()

    def _on_idle(self) -> None:
        if self._has_ended:
            self._context.copy().run(self._clean_up)
            self._listener._connections.pop(self, None)
        if self._listener._is_stopping:
            self._listener._changes.wake_all()


class _Call:
    """It gets exactly one last frame, which gives the client its place back."""

    _task: Cancellable | None = None
    _is_cancelled = False
    _next_interruption: Cancellable | None = None
    _is_sending = False
    _is_parked = False  # a stream that waits for its reader, and does not count as a handler
    _window = STREAM_WINDOW
    _window_opened: WaitQueue | None = None

    def __init__(
        self, session: Connection, kind: int, call_id: int, body: bytes, attachments: Attachments
    ) -> None:
        self._session = session
        self._id = call_id
        self._request: tuple[int, bytes, Attachments] | None = kind, body, attachments

    def start(self) -> None:
        self._task = self._session._loop.spawn(self._run, self._on_task_end)
        if self._is_cancelled:  # by its own handler, in an eager task
            self._task.cancel()

    def cancel(self, *, gently: bool) -> None:
        """Withdrawing a large reply from a busy client could cost it the connection; so, gently."""
        self._is_cancelled = True
        if self._next_interruption is None and not (gently and self._is_sending):
            self._interrupt()

    def _interrupt(self) -> None:
        """A handler can miss a cancellation, but another at once would cut its clean-up short."""
        self._next_interruption = self._session._loop.call_later(UNWIND_SECONDS, self._interrupt)
        if self._task is not None:
            self._task.cancel()

    def allow(self, items: int) -> None:
        self._window += items
        if self._window_opened is not None:
            self._window_opened.wake_all()

    async def _run(self) -> None:
        session = self._session
        listener, connection = session._listener, session._connection
        method = None
        if listener._free_handlers <= 0 or listener._handler_line:
            await listener._wait_for_handler()
        listener._free_handlers -= 1
        try:
            method, args, kwargs = self._parse()
            if method.is_stream:
                if not await self._stream(method.handler(*args, **kwargs)):
                    return
                frame: Frame = HEADER.pack(END, self._id)
            else:
                result = await method.handler(*args, **kwargs)
                frame = session._packer.frame(RESULT, self._id, b"", result)
        except Exception as error:
            frame = self._report(method, error)
        finally:
            if not self._is_parked:
                listener._free_handler()
        if not connection._protocol.try_send(frame):
            self._is_sending = True
            try:
                try:
                    await connection.send(frame)
                except (ValueError, RdmaError) as error:  # it is too large, or its region closed
                    await connection.send(self._report(method, error))
            except RdmaError:
                return  # the connection has ended
        del session._unanswered[self._id]

    def _on_task_end(self) -> None:
        session = self._session
        if session._unanswered.get(self._id) is self:
            del session._unanswered[self._id]
            session._post_cancelled(self._id)
            if not self._is_cancelled and session.connected:
                logger.warning("a handler of %r met a cancellation that no end asked for", session)
        if self._next_interruption is not None:
            self._next_interruption.cancel()
        # Cycles, which would hold the arguments until a collection.
        self._task = self._next_interruption = None
        session._tasks -= 1
        if not session._tasks:
            session._on_idle()

    def _parse(self) -> tuple[Method, Any, dict[str, Any]]:
        assert self._request is not None
        (kind, body, attachments), self._request = self._request, None
        name_ends = 1 + body[0] if body else 0
        method = self._session._listener._methods.get(body[:name_ends])
        if method is None:
            name = body[1:name_ends].decode(errors="replace")
            raise Refusal(UNKNOWN_METHOD, f"there is no method {name!r}")
        if method.is_stream != (kind & ~KEYWORDS == STREAM):
            cure = "client.stream" if method.is_stream else "client.call"
            raise Refusal(INVALID_CALL, f"{method.name}() must be called with {cure}()")
        args, kwargs = method.arguments(body[name_ends:], attachments, kind & KEYWORDS != 0)
        return method, args, kwargs

    async def _stream(self, generator: Any) -> bool:
        """False if the client cancelled it while an item was on its way."""
        listener, connection = self._session._listener, self._session._connection
        self._window_opened = connection._runtime.wait_queue()
        async with aclosing(generator):
            async for item in generator:
                frame = self._session._packer.frame(ITEM, self._id, b"", item)
                self._window -= 1
                self._is_sending = self._is_parked = True
                listener._free_handler()
                try:
                    await connection.send(frame)
                finally:
                    self._is_sending = False
                if self._is_cancelled:
                    return False
                while not self._window:
                    await self._window_opened.wait()
                if listener._free_handlers <= 0 or listener._handler_line:
                    await listener._wait_for_handler()
                listener._free_handlers -= 1
                self._is_parked = False
        return True

    def _report(self, method: Method | None, error: Exception) -> bytes:
        if isinstance(error, Refusal):
            return error_frame(self._id, *error.args)
        connection = self._session._connection
        if not (isinstance(error, RdmaError) and connection._protocol.is_mute):  # no news
            name = method and method.name
            logger.error("%s() failed for %s", name, connection._where, exc_info=error)
        try:
            text = str(error)
        except Exception:
            text = "(its text cannot be shown)"
        return error_frame(self._id, type(error).__name__, text)
