"""TLS between a protocol and our transport, by asyncio's own `SSLProtocol`, on any loop."""

import asyncio
import asyncio.sslproto
from dataclasses import dataclass
from ssl import SSLContext
from typing import Any, Self

from .._arguments import duration


@dataclass(frozen=True, slots=True)
class Tls:
    """The `ssl` keywords, checked. The constructors give None for no TLS."""

    context: SSLContext | None  # None for a client's default
    server_hostname: str | None  # None on a server
    handshake_timeout: float | None
    shutdown_timeout: float | None

    @classmethod
    def for_client(
        cls,
        ssl: SSLContext | bool | None,
        host: str | None,
        server_hostname: str | None,
        handshake_timeout: float | None,
        shutdown_timeout: float | None,
    ) -> Self | None:
        timeouts = _timeouts(ssl, handshake_timeout, shutdown_timeout)
        if not ssl:
            if server_hostname is not None:
                raise ValueError("server_hostname is only meaningful with ssl")
            return None
        if not isinstance(ssl, SSLContext | bool):
            raise TypeError(f"ssl must be an SSLContext, True or None, not {type(ssl).__name__}")
        name = host if server_hostname is None else server_hostname
        if name is None:
            raise ValueError("ssl without a host needs server_hostname")
        return cls(ssl if isinstance(ssl, SSLContext) else None, name, *timeouts)

    @classmethod
    def for_server(
        cls,
        ssl: SSLContext | None,
        handshake_timeout: float | None,
        shutdown_timeout: float | None,
    ) -> Self | None:
        timeouts = _timeouts(ssl, handshake_timeout, shutdown_timeout)
        if not ssl:
            return None
        if not isinstance(ssl, SSLContext):
            raise TypeError(
                f"a server's ssl must be an SSLContext that has its certificate, not {ssl!r}"
            )
        return cls(ssl, None, *timeouts)

    def wrap(
        self, protocol: asyncio.BaseProtocol, handshake: asyncio.Future[None] | None = None
    ) -> tuple[asyncio.BaseProtocol, asyncio.Transport]:
        """The protocol for our transport, and the transport that `protocol` will be given."""
        context: Any = self.context  # the stubs do not know that None means the default
        waiter: Any = handshake
        layer = asyncio.sslproto.SSLProtocol(
            asyncio.get_running_loop(),
            protocol,
            context,
            waiter,
            server_side=self.server_hostname is None,
            server_hostname=self.server_hostname,
            ssl_handshake_timeout=self.handshake_timeout,  # type: ignore[arg-type]
            ssl_shutdown_timeout=self.shutdown_timeout,
        )
        return layer, layer._app_transport  # noqa: SLF001 (as `loop.start_tls` gets it)


def _timeouts(
    ssl: object, handshake: float | None, shutdown: float | None
) -> tuple[float | None, float | None]:
    return (
        _timeout("ssl_handshake_timeout", handshake, ssl),
        _timeout("ssl_shutdown_timeout", shutdown, ssl),
    )


def _timeout(name: str, seconds: float | None, ssl: object) -> float | None:
    if seconds is None:
        return None
    if not ssl:
        raise ValueError(f"{name} is only meaningful with ssl")
    if not (seconds := duration(name, seconds)):
        raise ValueError(f"{name} must be a positive number of seconds")
    return seconds
