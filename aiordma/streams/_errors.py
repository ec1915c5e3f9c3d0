"""Our errors, as also the built-in ones that code written for TCP catches."""

import errno
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .._errors import ConnectError, ConnectionLostError, PeerClosedError, RdmaError


class _Reset(ConnectionLostError, ConnectionResetError):
    pass


class _BrokenPipe(PeerClosedError, BrokenPipeError):
    pass


class _SetupError(RdmaError, OSError):
    """A failure to connect or to listen. Its `args` are only the message, as for `RdmaError`."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args, {**vars(self), "errno": self.errno, "strerror": self.strerror}


class _Forbidden(_SetupError, PermissionError):
    pass


class _UnknownHost(_SetupError, socket.gaierror):
    pass


class _Unreachable(_SetupError, ConnectError):
    pass


class _UnknownPeer(_SetupError, ConnectError, socket.gaierror):
    pass


class _Refused(_SetupError, ConnectError, ConnectionRefusedError):
    pass


class _TimedOut(_SetupError, ConnectError, TimeoutError):
    pass


_CONNECT_ERRORS = {errno.ECONNREFUSED: _Refused, errno.ETIMEDOUT: _TimedOut}


def as_over_tcp(error: RdmaError) -> RdmaError:
    """The error of a connection that has ended."""
    if isinstance(error, PeerClosedError):
        return _BrokenPipe(errno.EPIPE, str(error))
    if isinstance(error, ConnectionLostError):
        return _Reset(errno.ECONNRESET, str(error))
    return error


@contextmanager
def setup_errors() -> Iterator[None]:
    """Around connecting or listening."""
    try:
        yield
    except RdmaError as error:
        if type(error) not in (RdmaError, ConnectError):
            raise
        raise _as_os_error(error) from error.__cause__


def _as_os_error(error: RdmaError) -> _SetupError:
    message, cause = str(error), error.__cause__
    number = getattr(error, "errno", None) or getattr(cause, "errno", None) or 0
    is_look_up = isinstance(cause, socket.gaierror)
    result: _SetupError
    if isinstance(error, ConnectError):
        kind: Any = _UnknownPeer if is_look_up else _CONNECT_ERRORS.get(number, _Unreachable)
        result = kind(message, error.private_data)
    elif is_look_up:
        result = _UnknownHost(message)
    else:
        result = (_Forbidden if isinstance(cause, PermissionError) else _SetupError)(message)
    if number:
        result.errno, result.strerror = number, message
    return result
