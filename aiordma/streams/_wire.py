"""A stream inside messages: each is the next bytes, and an empty one is the end of its direction.

docs/streams.md specifies it.
"""

import errno
from collections.abc import Mapping
from typing import Any

from .._errors import ConnectionLostError, PeerClosedError, RdmaError
from ..messages._options import Settings

END = b""
LARGEST_CHUNK = 1 << 20


class _Reset(ConnectionLostError, ConnectionResetError):
    pass


class _BrokenPipe(PeerClosedError, BrokenPipeError):
    pass


def stream_settings(options: Mapping[str, Any]) -> Settings:
    if "max_size" in options:
        raise TypeError("a stream takes no max_size: it has no messages")
    return Settings({**options, "max_size": LARGEST_CHUNK}, "streams")


def as_over_tcp(error: RdmaError) -> RdmaError:
    """The same error, but also of the type that code written for TCP catches."""
    if isinstance(error, PeerClosedError):
        return _BrokenPipe(errno.EPIPE, str(error))
    if isinstance(error, ConnectionLostError):
        return _Reset(errno.ECONNRESET, str(error))
    return error
