"""An asyncio transport on a message connection."""

import asyncio
import asyncio.constants
import asyncio.transports
import contextvars
from collections import deque
from collections.abc import Callable, Coroutine, Iterable
from threading import get_ident
from typing import TYPE_CHECKING, Any

from .._engine import byte_view
from .._errors import PeerClosedError, RdmaError
from .._pipe import MessagePipe
from ._errors import as_over_tcp
from ._inflow import Inflow
from ._wire import END, LARGEST_CHUNK

if TYPE_CHECKING:

    class _FlowControl(asyncio.Transport):
        _loop: asyncio.AbstractEventLoop

        def __init__(self, extra: dict[str, Any], loop: asyncio.AbstractEventLoop) -> None: ...
        def _maybe_pause_protocol(self) -> None: ...
        def _maybe_resume_protocol(self) -> None: ...
else:
    # It keeps the write buffer's limits, and `loop.sendfile` works on no other kind of transport.
    _FlowControl = asyncio.transports._FlowControlMixin  # noqa: SLF001


class _SendingTask(asyncio.Task[None]):
    """`asyncio.run` ends by cancelling every task and waiting for them. Only a task that declines
    can do what a kernel does for a closed socket: go on sending."""

    def __init__(
        self,
        run: Coroutine[Any, Any, None],
        loop: asyncio.AbstractEventLoop,
        declines: Callable[[], bool],
    ) -> None:
        super().__init__(run, loop=loop)
        self._declines = declines

    def cancel(self, msg: Any = None) -> bool:
        return not (self.done() or self._declines()) and super().cancel(msg)


class Transport(_FlowControl):
    # How asyncio's loop learns that `sendfile` and `start_tls` may be used.
    # `loop.sendfile` refuses a transport that lacks this.
    _sendfile_compatible = asyncio.constants._SendfileMode.FALLBACK  # noqa: SLF001
    _start_tls_compatible = True

    def __init__(
        self,
        pipe: MessagePipe,
        protocol: asyncio.BaseProtocol,
        on_lost: Callable[["Transport"], object] = lambda _: None,
    ) -> None:
        addresses = {"peername": tuple(pipe.peer), "sockname": tuple(pipe.local)}
        super().__init__(addresses, asyncio.get_running_loop())
        self._pipe = pipe
        self._protocol: Any = protocol
        self._on_lost = on_lost
        self._thread = get_ident()
        self._context = contextvars.copy_context()
        self._inflow = Inflow(pipe, self._deliver)
        self._unsent: deque[bytes | memoryview] = deque()
        self._unsent_bytes = 0  # the chunk that is on its way too
        self._write_error: RdmaError | None = None
        self._task: _SendingTask | None = None  # the loop holds tasks weakly
        self._is_paused = self._is_closing = self._is_lost = False
        self._has_read_eof = self._has_written_eof = self._owes_eof = False

    def start(self) -> None:
        try:
            self._protocol.connection_made(self)
        except Exception as error:
            self._on_protocol_error("connection_made", error)
        else:
            self._inflow.start()

    def start_in_own_context(self) -> None:
        self._context.run(self.start)

    def __repr__(self) -> str:
        return f"<Transport to {self._pipe.where}>"

    def get_protocol(self) -> asyncio.BaseProtocol:
        return self._protocol  # type: ignore[no-any-return]

    def set_protocol(self, protocol: asyncio.BaseProtocol) -> None:
        self._protocol = protocol

    def _is_off_loop(self) -> bool:
        """Finalizers, such as `StreamWriter`'s, close a transport on whichever thread collects.

        With TLS, closing also writes. Such calls are passed to the loop.
        """
        return (
            get_ident() != self._thread
            and self._loop.is_running()
            and asyncio._get_running_loop() is not self._loop  # noqa: SLF001 (in its `__all__`)
        )

    # Reading.

    def is_reading(self) -> bool:
        return not (self._is_paused or self._is_closing)

    def pause_reading(self) -> None:
        self._is_paused = True

    def resume_reading(self) -> None:
        if self._is_paused:
            self._is_paused = False
            self._loop.call_soon(self._deliver, context=self._context)

    def _deliver(self) -> None:
        inflow = self._inflow
        try:
            while inflow.chunks and self.is_reading():
                self._deliver_chunk()
            if inflow.has_ended and self.is_reading() and not self._has_read_eof:
                self._has_read_eof = True
                if inflow.error is not None:
                    self._force_close(as_over_tcp(inflow.error))
                elif not self._protocol.eof_received():
                    self.close()
        except Exception as error:
            self._on_protocol_error("receiving", error)
        self._report_write_error()

    def _deliver_chunk(self) -> None:
        protocol = self._protocol
        if not isinstance(protocol, asyncio.BufferedProtocol):
            protocol.data_received(bytes(self._inflow.take(LARGEST_CHUNK)))
            return
        with byte_view(protocol.get_buffer(len(self._inflow.chunks[0]))) as buffer:
            if not buffer:
                raise RuntimeError("get_buffer() returned an empty buffer")
            chunk = self._inflow.take(len(buffer))
            buffer[: len(chunk)] = chunk
        protocol.buffer_updated(len(chunk))

    # Writing.

    def write(self, data: bytes | bytearray | memoryview) -> None:
        # A copy, as the caller may change its buffer at once.
        self._write(data if type(data) is bytes else byte_view(data, True).tobytes())

    def writelines(self, list_of_data: Iterable[bytes | bytearray | memoryview]) -> None:
        parts = [part if type(part) is bytes else byte_view(part, True) for part in list_of_data]
        self._write(b"".join(parts))

    def _write(self, data: bytes) -> None:
        if self._has_written_eof:
            raise RuntimeError("Cannot call write() after write_eof()")
        if not data or self._is_closing:
            return
        if self._is_off_loop():
            self._loop.call_soon_threadsafe(self.write, data)
        elif self._write_error:  # not yet reported, and an unpaused writer may never yield
            self._unsent_bytes += len(data)
            self._maybe_pause_protocol()
        elif self._task or not self._pipe.try_send(data):
            self._unsent.append(data)
            self._unsent_bytes += len(data)
            self._start_sending()
            self._maybe_pause_protocol()

    def can_write_eof(self) -> bool:
        return True

    def write_eof(self) -> None:
        if not (self._has_written_eof or self._is_closing):
            self._has_written_eof = self._owes_eof = True
            self._start_sending()

    def get_write_buffer_size(self) -> int:
        return self._unsent_bytes

    def _start_sending(self) -> None:
        if self._task is None:
            self._task = _SendingTask(self._send(), self._loop, self._linger)
            self._task.add_done_callback(self._on_task_end)

    def _on_task_end(self, task: asyncio.Task[None]) -> None:
        if task.cancelled():  # perhaps before its first step, when it can catch nothing
            self.abort()

    def _linger(self) -> bool:
        """The loop is shutting down. If this has been closed, it gets a grace in which to flush."""
        if self._is_closing:
            self._inflow.aborts_at_shutdown = False
            self._loop.call_later(self._pipe.cancel_grace, self.abort)
        return self._is_closing

    async def _send(self) -> None:
        """Runs while there is something to send, and does the orderly close."""
        try:
            while self._unsent:
                chunk = self._next_chunk()
                await self._pipe.send(chunk)
                if self._is_lost:
                    return
                self._unsent_bytes -= len(chunk)
                self._maybe_resume_protocol()
            if self._owes_eof:
                self._owes_eof = False
                await self._pipe.send(END)
            if self._is_closing:
                await self._pipe.aclose()
                self._force_close(None)
        except RdmaError as error:
            self._on_send_failure(error)
        except BaseException:
            self.abort()
            raise
        finally:
            self._task = None

    def _next_chunk(self) -> bytes | memoryview:
        """Small writes are joined, and large ones cut."""
        unsent = self._unsent
        if len(unsent[0]) > LARGEST_CHUNK:
            view = memoryview(unsent[0])
            unsent[0] = view[LARGEST_CHUNK:]
            return view[:LARGEST_CHUNK]
        parts, room = [], LARGEST_CHUNK
        while unsent and len(unsent[0]) <= room:
            room -= len(unsent[0])
            parts.append(unsent.popleft())
        return parts[0] if len(parts) == 1 else b"".join(parts)

    def _on_send_failure(self, error: RdmaError) -> None:
        if self._unsent_bytes or not isinstance(error, PeerClosedError):
            self._write_error = as_over_tcp(error)
            self._report_write_error()
        elif self._is_closing:  # only the end of the stream was left, and the peer has closed
            self._force_close(None)

    def _report_write_error(self) -> None:
        """A protocol that is reading first gets what the peer sent before it went."""
        if self._write_error and (self._has_read_eof or not self.is_reading()):
            self._force_close(self._write_error)

    # Closing.

    def is_closing(self) -> bool:
        return self._is_closing

    def close(self) -> None:
        if self._is_off_loop():
            self._loop.call_soon_threadsafe(self.close)
        elif not self._is_closing:
            self._is_closing = True
            self._pipe.ownership.give_to_library()  # no leak, however long the flush takes
            self._inflow.discard()
            self._report_write_error()
            if not self._is_lost:
                self._start_sending()

    def abort(self) -> None:
        self._force_close(None)

    def _on_protocol_error(self, doing: str, error: Exception) -> None:
        self._loop.call_exception_handler(
            {
                "message": f"Fatal error: the protocol failed in {doing}",
                "exception": error,
                "transport": self,
                "protocol": self._protocol,
            }
        )
        self._force_close(error)

    def _force_close(self, error: Exception | None) -> None:
        """asyncio's TLS layer calls this by name."""
        if self._is_lost:
            return
        if self._is_off_loop():
            self._loop.call_soon_threadsafe(self._force_close, error)
            return
        self._is_lost = self._is_closing = True
        self._unsent.clear()
        self._unsent_bytes = 0
        self._inflow.discard()
        self._pipe.abort()
        if not self._loop.is_closed():
            self._loop.call_soon(self._call_connection_lost, error, context=self._context)

    def _call_connection_lost(self, error: Exception | None) -> None:
        try:
            self._protocol.connection_lost(error)
        finally:
            self._protocol = None
            self._on_lost(self)
