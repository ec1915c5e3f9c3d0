"""A call's failure, as its caller sees it."""

import itertools
from collections.abc import Iterator

from .._errors import RdmaError

# The library's own `type_name`s. No class's name has a dot in it.
UNKNOWN_METHOD = "aiordma.UnknownMethod"
INVALID_CALL = "aiordma.InvalidCall"
UNAVAILABLE = "aiordma.Unavailable"
CANCELLED = "aiordma.Cancelled"

_MOST_LEAVES = 100
_LEAF_LENGTH = 500  # so that one long text leaves room for the others


class RemoteError(RdmaError):
    """The handler raised, or the server refused the call. The connection is well.

    Attributes:
        type_name: The name of the exception's class. For a call that never ran it is
            `aiordma.UnknownMethod`, `aiordma.InvalidCall` or `aiordma.Unavailable`; for one that
            the server cancelled, `aiordma.Cancelled`.
        message: The exception's text, up to 3,000 bytes of it.
    """

    def __init__(self, type_name: str, message: str) -> None:
        super().__init__(type_name, message)
        self.type_name = type_name
        self.message = message

    def __str__(self) -> str:
        name = self.type_name
        is_plain = name.replace(".", "_").isidentifier()
        return f"the server raised {name if is_plain else repr(name)}: {self.message!r}"


class Refusal(Exception):
    """On the server: the call cannot be run. Its arguments are a `RemoteError`'s."""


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
