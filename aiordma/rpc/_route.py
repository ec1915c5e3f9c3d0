"""What lies between a client and its connection."""

from collections.abc import Callable, Mapping
from typing import Any

from .._errors import ClosedError
from ._caller import Caller, OpenCall
from ._codec import Unpacker
from ._context import Interceptor
from ._frames import CALL, Frame
from ._peer import CleanUps
from ._request import Request
from ._stats import Ledger


class Route:
    """Where a client's requests go: here to one connection, and in `Reconnecting` to many.

    Attributes:
        caller: The newest connection. `on_change` is called when it is replaced.
        is_direct: Nothing lies between, so a plain call needs no `Request`.
    """

    reconnects = False

    def __init__(
        self, caller: Caller, interceptors: tuple[Interceptor, ...], ledger: Ledger
    ) -> None:
        self.ledger = ledger
        self.caller = caller
        self.interceptors = interceptors
        self.is_direct = not interceptors
        self.clean_ups = CleanUps(caller.pipe)
        self.on_change: Callable[[], object] = lambda: None

    def start(self) -> None:
        self.ledger.add(self.caller.pipe)
        self.caller.after_end = self.clean_ups.run

    def open_calls(self) -> int:
        return len(self.caller.calls)

    def request(
        self,
        method: str,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any] | None,
        metadata: Mapping[str, str] | None,
        unpacker: Unpacker,
        frame: Frame | None,
    ) -> Request:
        """For a call that `MakesCalls` does not make itself. It may have packed it already."""
        return Request(self, CALL, method, args, kwargs, metadata, unpacker, frame)

    def will_retry(self, caller: Caller, call: OpenCall, error: BaseException) -> bool:
        """Whether a call that has failed should be made again, on the next connection."""
        return False

    async def wait_for_connection(self) -> None:
        """Wait until `caller` takes calls, if it ever will again."""

    def obstacle(self) -> Exception | None:
        """Why there is no connection, while one is being sought."""
        return None

    async def flush(self, after_error: bool) -> None:
        """Begin the client's close. The client itself owns the first pipe, and flushes that."""
        self.caller.refuse_calls(self.caller.error or ClosedError("the client is closed"))

    def destroy(self) -> None:
        self.caller.pipe.abort()
        self.caller.fail_calls(ClosedError("the client is closed"))
