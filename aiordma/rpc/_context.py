"""A call as handlers and interceptors see it."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextvars import ContextVar
from functools import partial
from time import monotonic
from typing import Any

from .._errors import RdmaError

# In a handler, its `ServedCall`; in an `on_close` callback, the `Dispatcher`. Both have
# `connection`, `deadline` (what nested calls inherit) and `describe()`.
current: ContextVar[Any] = ContextVar("aiordma.rpc.call")


class Call:
    """One call or stream, from `current_call` or as given to an interceptor.

    Attributes:
        method: The method's name.
        metadata: The caller's strings. Interceptors may change it, for the server or the handler.
        optional_metadata: For a client's interceptors: more metadata, such as a trace's id. It is
            left out if the server is too old, or it is past the limit.
        is_stream: Whether its results are a stream.
        cancelled: On a server, whether it has been cancelled. A `def` handler can poll this.
    """

    def __init__(
        self, method: str, metadata: dict[str, str], deadline: float | None, is_stream: bool
    ) -> None:
        self.method = method
        self.metadata = metadata
        self.optional_metadata: dict[str, str] = {}
        self.is_stream = is_stream
        self.cancelled = False
        self._deadline = deadline

    def time_left(self) -> float | None:
        """Seconds until the caller stops waiting, at least 0. None if it has no limit."""
        return None if self._deadline is None else max(0.0, self._deadline - monotonic())

    def __repr__(self) -> str:
        return f"<RPC call of {self.method!r}>"


Proceed = Callable[[], Awaitable[Any]]
Interceptor = Callable[[Call, Proceed], Awaitable[Any]]


def current_call() -> Call:
    """The call that this handler, or a task that it started, is serving.

    Raises:
        RdmaError: It was not called from a handler.
    """
    served = current.get(None)
    call: Call | None = None if served is None else served.describe()
    if call is None:
        raise RdmaError("current_call() works only inside an RPC handler")
    return call


def checked_interceptors(interceptors: Iterable[Interceptor]) -> tuple[Interceptor, ...]:
    if isinstance(interceptors, Iterable):
        interceptors = tuple(interceptors)
        if all(map(callable, interceptors)):
            return interceptors
    raise TypeError("interceptors must be a list of functions like `async def f(call, proceed)`")


def intercept(interceptors: Sequence[Interceptor], call: Call, proceed: Proceed) -> Awaitable[Any]:
    """Run `proceed` inside the interceptors, of which the first is outermost."""
    for interceptor in reversed(interceptors):
        proceed = partial(interceptor, call, proceed)
    return proceed()
