"""A call's failure, as its caller sees it."""

from .._errors import RdmaError

# The library's own `type_name`s. No class's name has a dot in it.
UNKNOWN_METHOD = "aiordma.UnknownMethod"
INVALID_CALL = "aiordma.InvalidCall"
UNAVAILABLE = "aiordma.Unavailable"
CANCELLED = "aiordma.Cancelled"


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
