"""A call's failure, as its caller sees it."""

import itertools
from collections.abc import Iterator
from typing import Any

from .._errors import ClosedError, RdmaError

# The library's own `type_name`s. No class's name has a dot in it.
UNKNOWN_METHOD = "aiordma.UnknownMethod"
INVALID_CALL = "aiordma.InvalidCall"
UNAVAILABLE = "aiordma.Unavailable"
CANCELLED = "aiordma.Cancelled"
DEADLINE_EXCEEDED = "aiordma.DeadlineExceeded"
INVALID_ITEM = "aiordma.InvalidItem"
NEVER_RAN = UNKNOWN_METHOD, INVALID_CALL, UNAVAILABLE

# Released clients and servers know a stop only by this message of an `UNAVAILABLE`.
IS_STOPPING = "the server is stopping"
IS_FULL = "the server is full"

MAX_CODE_BYTES = 255

_MOST_LEAVES = 100
_LEAF_LENGTH = 500  # so that one long text leaves room for the others


class Error(Exception):
    """Raise this in a handler for a failure that callers expect. The server does not log it.

    The caller gets a `RemoteError` with the same three attributes.

    Attributes:
        code: A string of up to 255 bytes for programs to compare, such as `"not_found"`.
        message: Text for people.
        details: Any value that can be sent.
    """

    def __init__(self, code: str, message: str = "", details: Any = None) -> None:
        if not (isinstance(code, str) and isinstance(message, str)):
            raise TypeError("an rpc.Error's code and message must be strings")
        if not 0 < len(code.encode()) <= MAX_CODE_BYTES:
            raise ValueError(f"an rpc.Error's code must be from 1 to {MAX_CODE_BYTES} bytes long")
        super().__init__(code, message)
        self.code = code
        self.message = message
        self.details = details

    def __str__(self) -> str:
        code = str.__str__(self.code)  # an enum member's value, and not its name
        return f"{code}: {self.message}" if self.message else code


class RemoteError(RdmaError):
    """The handler raised, or the server refused the call. The connection is well.

    Attributes:
        type_name: The name of the exception's class. For a call that never ran it is
            `aiordma.UnknownMethod`, `aiordma.InvalidCall` or `aiordma.Unavailable`; for one that
            the server cancelled, `aiordma.Cancelled`.
        message: The exception's text, up to 3,000 bytes of it.
        code: That of an `Error`. None for any other exception.
        details: Those of an `Error`, or None.
    """

    code: str | None = None
    details: Any = None

    def __init__(self, type_name: str, message: str) -> None:
        super().__init__(type_name, message)
        self.type_name = type_name
        self.message = message

    def __str__(self) -> str:
        name = self.code or self.type_name
        is_plain = name.replace(".", "_").isidentifier()
        return f"the server raised {name if is_plain else repr(name)}: {self.message!r}"


class Refusal(Error):
    """On the server: the call cannot be run. Its code is the `RemoteError`'s `type_name`."""


def outcome_at_client(error: BaseException) -> str:
    """How a call that raised is counted."""
    if isinstance(error, RemoteError):
        if error.type_name == CANCELLED:
            return "cancelled"
        if error.type_name in NEVER_RAN:
            return "refused"
        return "error" if error.code is None else f"error:{error.code}"
    if isinstance(error, TimeoutError):
        return "timeout"
    if isinstance(error, ClosedError) or not isinstance(error, Exception):
        return "cancelled"
    return (
        "lost" if isinstance(error, RdmaError) and isinstance(error, ConnectionError) else "error"
    )


def outcome_at_server(error: BaseException) -> str:
    """How a call whose handler raised is counted. A nested call's failure is just an error."""
    if not isinstance(error, Exception):
        return "cancelled"
    if isinstance(error, Refusal):
        return "refused"
    error = unwrapped(error)
    return f"error:{str.__str__(error.code)}" if isinstance(error, Error) else "error"


def unwrapped(error: Exception) -> Exception:
    """The first `Error` of a group that has nothing else, as from a task group; else `error`."""
    if isinstance(error, ExceptionGroup) and all(isinstance(one, Error) for one in _leaves(error)):
        first = next(_leaves(error))
        assert isinstance(first, Error)
        return first
    return error


def text_of(error: BaseException) -> str:
    """What the caller is told. A group's own text only counts its exceptions, so they follow it."""
    if not isinstance(error, BaseExceptionGroup):
        return _printed(error)
    leaves = itertools.islice(_leaves(error), _MOST_LEAVES)
    named = (f"{type(leaf).__name__}: {_printed(leaf)[:_LEAF_LENGTH]}" for leaf in leaves)
    return f"{_printed(error)}: {'; '.join(named)}"


def _leaves(group: BaseException) -> Iterator[BaseException]:
    unvisited = [group]
    while unvisited:
        error = unvisited.pop()
        if isinstance(error, BaseExceptionGroup):
            unvisited += reversed(error.exceptions)
        else:
            yield error


def _printed(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "(its text cannot be shown)"
