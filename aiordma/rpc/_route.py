"""What lies between a client and its connection."""

from collections.abc import Awaitable, Mapping
from typing import Any

from ._caller import Caller
from ._codec import Unpacker
from ._context import Interceptor
from ._frames import CALL
from ._request import Request


class Route:
    """Where a client's requests go.

    Attributes:
        is_direct: Nothing lies between, so a plain call needs no `Request`.
    """

    def __init__(self, caller: Caller, interceptors: tuple[Interceptor, ...]) -> None:
        self.caller = caller
        self.interceptors = interceptors
        self.is_direct = not interceptors

    def call(
        self,
        method: str,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any] | None,
        timeout: float | None,
        metadata: Mapping[str, str] | None,
        unpacker: Unpacker,
    ) -> Awaitable[Any]:
        """Any call that `MakesCalls` does not make itself."""
        return Request(self, CALL, method, args, kwargs, metadata, unpacker).run(timeout)
