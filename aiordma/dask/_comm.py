"""A Dask comm on a message connection."""

import asyncio
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from distributed.comm.core import Comm, CommClosedError
from distributed.comm.utils import from_frames, to_frames

from .._engine import RemoteRegion
from .._errors import RdmaError
from .._pipe import MessagePipe
from ._addresses import address_of
from ._config import timeout
from ._frames import Garbled, send_frames
from ._inbox import Inbox

_NOWHERE = RemoteRegion(addr=0, length=0, rkey=0)  # the key of an empty write is not checked


class RdmaComm(Comm):
    def __init__(self, pipe: MessagePipe, peer_address: str, deserialize: bool) -> None:
        super().__init__(deserialize=deserialize)
        # Dask reads these two by name.
        self._local_addr = address_of(*pipe.local)
        self._peer_addr = peer_address
        self._pipe = pipe
        self._inbox = Inbox(pipe)
        self._writing = asyncio.Lock()  # one of Dask's messages can be several of ours
        # Dask drops comms unclosed, and aborts them from finalizers, on any thread.
        self._finalizer = weakref.finalize(self, _abort_soon, pipe, self._inbox)
        self._finalizer.atexit = False
        _probe_later(pipe, timeout("tcp") / 2)

    @property
    def local_address(self) -> str:
        return self._local_addr

    @property
    def peer_address(self) -> str:
        return self._peer_addr

    async def read(self, deserializers: Any = None) -> Any:
        self._check_open()
        with self._transfer():
            frames = await self._inbox.take()
        try:
            return await from_frames(
                frames,
                deserialize=self.deserialize,
                deserializers=deserializers,
                allow_offload=self.allow_offload,
            )
        except EOFError:
            self.abort()
            raise CommClosedError(f"in {self!r}: the data was cut short") from None

    async def write(self, msg: Any, serializers: Any = None, on_error: str = "message") -> int:
        self._check_open()
        frames = await to_frames(
            msg,
            allow_offload=self.allow_offload,
            serializers=serializers,
            on_error=on_error,
            context={
                "sender": self.local_info,
                "recipient": self.remote_info,
                **self.handshake_options,
            },
            # Only compressors need shards, and the reader would have to copy them together.
            frame_split_size=None if self.handshake_options.get("compression") else sys.maxsize,
        )
        async with self._writing:
            with self._transfer():
                return await send_frames(self._pipe, frames)

    async def close(self) -> None:
        self._finalizer.detach()
        self._inbox.discard()
        try:
            if self._writing.locked():  # as over TCP, what is being written goes first
                with suppress(TimeoutError):
                    async with asyncio.timeout(timeout("tcp")), self._writing:
                        pass
            await self._pipe.aclose()
        finally:
            self._pipe.abort()

    def abort(self) -> None:
        self._finalizer()

    def closed(self) -> bool:
        """Also once the peer has gone and all is read: the pool asks before it reuses a comm."""
        if self._inbox.is_exhausted:
            self.abort()
        return not self._finalizer.alive

    def _check_open(self) -> None:
        if not self._finalizer.alive:
            raise CommClosedError(f"in {self!r}: it is closed")

    @contextmanager
    def _transfer(self) -> Iterator[None]:
        """As over TCP, whatever cuts a read or a write short ends the comm."""
        try:
            yield
        except BaseException as error:
            self._finalizer.detach()
            self._inbox.discard()
            self._pipe.abort()
            if isinstance(error, RdmaError | Garbled):
                raise CommClosedError(f"in {self!r}: {error}") from error
            raise


def _abort_soon(pipe: MessagePipe, inbox: Inbox) -> None:
    if not pipe.runtime.reactor.forked:
        pipe.runtime.loop.call_soon_threadsafe(lambda: _abort_once_sent(pipe, inbox))


def _abort_once_sent(pipe: MessagePipe, inbox: Inbox) -> None:
    """Dask may abort right after a last reply, which a TCP socket would still deliver."""
    inbox.discard()
    if not pipe.connected or pipe.has_sent_all():
        pipe.abort()
    else:
        pipe.runtime.loop.spawn(pipe.aclose, pipe.abort)


def _probe_later(pipe: MessagePipe, seconds: float) -> None:
    """Like TCP's keepalive, it needs the peer's NIC to answer, and not its loop."""
    loop = pipe.runtime.loop
    held = weakref.ref(pipe)

    def probe() -> None:
        pipe = held()
        if pipe is not None and pipe.connected:
            loop.spawn(lambda: _write_nothing(pipe), lambda: _probe_later(pipe, seconds))

    if seconds and pipe.connected:
        loop.call_later(seconds, probe)


async def _write_nothing(pipe: MessagePipe) -> None:
    with suppress(RdmaError):  # it has ended the connection, which tells whoever waits
        await pipe.write(b"", _NOWHERE)
