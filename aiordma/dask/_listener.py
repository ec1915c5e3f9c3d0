"""A Dask listener on a message listener."""

import contextvars
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from ipaddress import ip_address
from typing import Any

import dask.config
from distributed.comm.addressing import parse_host_port
from distributed.comm.core import BaseListener, CommClosedError

from .._errors import ClosedError, RdmaError
from .._pipe import MessagePipe, PipeListener, bind
from .._runtime import current_runtime
from ._addresses import PREFIX, address_of, own_host
from ._comm import RdmaComm
from ._config import configured, refuse_encryption, timeout

logger = logging.getLogger("aiordma")


class RdmaListener(BaseListener):
    prefix = PREFIX

    def __init__(
        self,
        location: str,
        handler: Callable[[RdmaComm], Awaitable[object] | None],
        deserialize: bool,
        *,
        allow_offload: bool = True,
        default_host: str | None = None,
        default_port: int = 0,
        **connection_args: Any,
    ) -> None:
        super().__init__()
        refuse_encryption(location, connection_args)
        self.ip, self.port = parse_host_port(location, default_port)
        self._handler = handler
        self._deserialize = deserialize
        self._allow_offload = allow_offload
        self._contact_host = default_host
        self._context = contextvars.copy_context()
        self._listener: PipeListener | None = None

    async def start(self) -> None:
        device, settings = configured()
        backlog = int(dask.config.get("distributed.comm.socket-backlog"))
        try:
            listener = await bind(self.ip, self.port, device, backlog, timeout("connect"), settings)
        except RdmaError as error:
            if isinstance(error.__cause__, OSError):  # Dask tries a range of ports by the errno
                raise OSError(error.__cause__.errno, str(error)) from error
            raise
        self._listener, self.ip, self.port = listener, listener.host, listener.port
        try:
            if not ip_address(self.ip).is_unspecified:
                self._contact_host = self.ip
            self._contact_host = self._contact_host or own_host(device, self.ip)
        except BaseException:
            self.stop()
            raise
        listener.acceptor.on_end = self._on_end
        listener.acceptor.serve(self._spawn_handler)

    def stop(self) -> None:
        if self._listener is not None:
            self._listener.abort()

    def get_host_port(self) -> tuple[str, int]:
        if self._listener is None:
            raise ValueError("the listener has not been started")
        return self.ip, self.port

    @property
    def listen_address(self) -> str:
        return address_of(*self.get_host_port())

    @property
    def contact_address(self) -> str:
        host, port = self.get_host_port()
        return address_of(self._contact_host or host, port)

    def _on_end(self, error: RdmaError) -> None:
        if not isinstance(error, ClosedError):
            logger.error("Dask's listener on %s has stopped: %s", self.listen_address, error)
            current_runtime().loop.call_soon(self.stop)

    def _spawn_handler(self, pipe: MessagePipe) -> None:
        pipe.runtime.loop.spawn(partial(self._serve, pipe), lambda: None, self._context)

    async def _serve(self, pipe: MessagePipe) -> None:
        comm = RdmaComm(pipe, address_of(*pipe.peer), self._deserialize)
        comm.allow_offload = self._allow_offload
        assert self._listener is not None
        if self._listener.closed:  # too late for Dask to abort it, and its client would wait on
            comm.abort()
            return
        try:
            await self.on_connection(comm)
        except CommClosedError:
            logger.info("%s closed its connection during Dask's handshake", comm.peer_address)
            return
        if (handling := self._handler(comm)) is not None:
            await handling
