"""An asyncio datagram transport on a datagram QP."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, Any, TypeVar, Unpack

from .._core import DatagramOptions, DatagramQP, Device, inside_of, open_device
from .._engine import DatagramAddress, datagram_bytes
from .._errors import RdmaError
from ._transport import _SendingTask

if TYPE_CHECKING:

    class _FlowControl(asyncio.DatagramTransport):
        _loop: asyncio.AbstractEventLoop

        def __init__(self, extra: dict[str, Any], loop: asyncio.AbstractEventLoop) -> None: ...
        def _maybe_pause_protocol(self) -> None: ...
        def _maybe_resume_protocol(self) -> None: ...
else:

    class _FlowControl(asyncio.transports._FlowControlMixin, asyncio.DatagramTransport):  # noqa: SLF001
        """It keeps the write buffer's limits."""


ProtocolT = TypeVar("ProtocolT", bound=asyncio.BaseProtocol)

_OVERHEAD = 8  # counted for each buffered datagram, as asyncio does, so that empty ones count
_running: set["asyncio.Task[None]"] = set()  # the loop holds tasks weakly


class DatagramTransport(_FlowControl):
    """One task receives, and closes `resources` at the end. Another empties the write buffer."""

    def __init__(
        self,
        qp: DatagramQP,
        resources: AsyncExitStack,
        protocol: asyncio.BaseProtocol,
        peer: DatagramAddress | None,
    ) -> None:
        extra = {"sockname": qp.address, "peername": peer, "qp": qp}
        super().__init__(extra, asyncio.get_running_loop())
        self._qp, self._resources, self._peer = qp, resources, peer
        self._protocol: Any = protocol
        self._sender, handles, self._grace = inside_of(qp)
        handles.on_unreachable = self._report_soon
        self._unsent: deque[tuple[bytes, DatagramAddress]] = deque()
        self._unsent_bytes = 0
        self._may_read = asyncio.Event()
        self._may_read.set()
        self._should_close = asyncio.Event()
        self._writing: asyncio.Task[None] | None = None
        self._error: Exception | None = None

    def start(self, started: "asyncio.Future[None]") -> None:
        task = _SendingTask(self._run(started), self._loop, self._close_instead)
        _running.add(task)
        task.add_done_callback(_running.discard)

    def _close_instead(self) -> bool:
        """Decline a cancellation, and give what is unsent `cancel_grace` to go."""
        self.close()
        self._loop.call_later(self._grace, self.abort)
        return True

    async def _run(self, started: "asyncio.Future[None]") -> None:
        try:
            async with self._resources:
                self._call("connection_made", self)
                if not started.done():
                    started.set_result(None)
                reading = self._loop.create_task(self._read())
                try:
                    await self._should_close.wait()
                    if self._writing is not None:
                        await self._writing
                finally:
                    reading.cancel()
        finally:
            self.abort()
            self._protocol.connection_lost(self._error)

    async def _read(self) -> None:
        try:
            while not self.is_closing():
                datagram = await self._qp.recv()
                if not self._may_read.is_set():
                    await self._wait_until_resumed()
                if not self.is_closing() and self._peer in (None, datagram.source):
                    self._call("datagram_received", datagram.data, datagram.source)
        except RdmaError as error:
            if not self.is_closing():
                self._fail(error)

    async def _wait_until_resumed(self) -> None:
        while not self._may_read.is_set():
            await self._may_read.wait()

    async def _write(self) -> None:
        try:
            while self._unsent:
                data, address = self._unsent[0]
                if not self._sender.try_send(data, address):
                    await self._qp.send(data, address)
                if self._unsent:  # unless it was aborted meanwhile
                    self._unsent.popleft()
                    self._unsent_bytes -= len(data) + _OVERHEAD
                    self._maybe_resume_protocol()
        except RdmaError as error:
            self._fail(error)
        finally:
            self._writing = None

    def _call(self, method: str, *arguments: object) -> None:
        """As on UDP, an error in the protocol is reported, and the endpoint goes on."""
        try:
            getattr(self._protocol, method)(*arguments)
        except Exception as error:
            context = {"exception": error, "transport": self, "protocol": self._protocol}
            self._loop.call_exception_handler({"message": f"{method}() failed", **context})

    def _report_soon(self, error: RdmaError) -> None:
        def report() -> None:
            if not self.is_closing():
                self._call("error_received", error)

        self._loop.call_soon(report)

    def _fail(self, error: RdmaError) -> None:
        if not self._qp.closed or not self.is_closing():
            self._error = self._error or error
        self.abort()

    def sendto(self, data: Any, addr: Any = None) -> None:
        if self._peer is not None and addr not in (None, self._peer):
            raise ValueError(f"the address must be None or {self._peer}, the remote_addr")
        address = self._peer if addr is None else addr
        if not isinstance(address, DatagramAddress):
            raise TypeError(f"the address must be a DatagramAddress, not {type(address).__name__}")
        data = datagram_bytes(data, self._qp.max_size)
        if self.is_closing():
            return
        try:
            if not self._unsent and self._sender.try_send(data, address):
                return
        except RdmaError as error:
            self._fail(error)
            return
        self._unsent.append((data, address))
        self._unsent_bytes += len(data) + _OVERHEAD
        if self._writing is None:
            self._writing = _SendingTask(self._write(), self._loop, self._close_instead)
        self._maybe_pause_protocol()

    def get_write_buffer_size(self) -> int:
        return self._unsent_bytes

    def is_reading(self) -> bool:
        return self._may_read.is_set() and not self.is_closing()

    def pause_reading(self) -> None:
        self._may_read.clear()

    def resume_reading(self) -> None:
        self._may_read.set()

    def get_protocol(self) -> Any:
        return self._protocol

    def set_protocol(self, protocol: asyncio.BaseProtocol) -> None:
        self._protocol = protocol

    def is_closing(self) -> bool:
        return self._should_close.is_set()

    def close(self) -> None:
        self._should_close.set()

    def abort(self) -> None:
        self._should_close.set()
        self._unsent.clear()
        self._unsent_bytes = 0
        self._qp.abort()


async def create_datagram_endpoint(
    protocol_factory: Callable[[], ProtocolT],
    *,
    remote_addr: DatagramAddress | None = None,
    device: Device | str | None = None,
    **options: Unpack[DatagramOptions],
) -> tuple[asyncio.DatagramTransport, ProtocolT]:
    """As `loop.create_datagram_endpoint`, on a new datagram QP. Cancelling undoes it.

    Addresses are `DatagramAddress`es. The transport's `sockname` is its own, and its extra `qp` is
    the `DatagramQP`. `sendto` raises `ValueError` for more than that QP's `max_size`. An
    unreachable peer goes to `error_received`, and the QP's failure to `connection_lost`.

    Args:
        protocol_factory: Makes the `asyncio.DatagramProtocol`.
        remote_addr: Send only there, and drop what comes from elsewhere.
        device: A `Device`, or a name as for `open_device`.
        options: Those of `Device.create_datagram_qp`.

    Raises:
        UnsupportedError: The device has no datagram QPs.
        ConnectError: There is no route to `remote_addr`.
    """
    started = asyncio.get_running_loop().create_future()
    async with AsyncExitStack() as resources:
        if not isinstance(device, Device):
            device = await resources.enter_async_context(open_device(device))
        qp = await resources.enter_async_context(device.create_datagram_qp(**options))
        if remote_addr is not None:
            await qp.resolve(remote_addr)
        protocol = protocol_factory()
        transport = DatagramTransport(qp, resources.pop_all(), protocol, remote_addr)
    transport.start(started)
    try:
        await started
    except BaseException:
        transport.abort()
        raise
    return transport, protocol
