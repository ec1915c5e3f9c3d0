"""How a pipe ends: its QP is destroyed, and only then is anyone told."""

import copy
from collections.abc import Callable

from .._engine import Link
from .._errors import ClosedError, ConnectionLostError, PeerClosedError, RdmaError
from .._runtime import Runtime
from .protocol import Protocol
from .wire import Violation


class Ending:
    """A pipe's failure or close, in two steps: destroy the QP, and then set `error`.

    Destroying the QP tells the peer, and ends its access to our memory. So a task that sees `error`
    may free its buffers.

    Attributes:
        error: The first cause; None until the QP is gone.
        is_closing: This end has begun to close.
        changes: Woken when `error` is set, and when the sender becomes idle.
        on_end: Called once `error` is set.
    """

    def __init__(self, runtime: Runtime, link: Link, protocol: Protocol, where: str) -> None:
        self.error: RdmaError | None = None
        self.is_closing = False
        self.changes = runtime.wait_queue()
        self.on_end: Callable[[], object] = lambda: None
        self._reactor = runtime.reactor
        self._link = link
        self._protocol = protocol
        self._where = where
        self._has_begun = False

    def start(self) -> None:
        """Have the link pass its frames to the protocol, and report its end here."""
        self._link.deliver_to(self._protocol.receive, self._on_qp_end)

    def failure(self) -> RdmaError:
        assert self.error is not None
        return copy.copy(self.error)  # each task gets its own traceback

    async def wait(self) -> None:
        await self.changes.until(lambda: self.error)

    def fail(self, error: RdmaError, *, at_once: bool = False) -> None:
        """Start destroying the QP; the first error wins.

        With `at_once`, `self.error` is set on return, even if that blocks for one verb.
        """
        if self._reactor.forked:
            return
        if not self._has_begun:
            self._has_begun = True
            self._protocol.end()
            self._link.destroy_soon(error, lambda: self._publish(error))
        if at_once:
            self._link.destroy(error)

    def fail_as_lost(self, reason: str, *, at_once: bool = False) -> None:
        message = f"the connection to {self._where} was lost: {reason.rstrip('.')}."
        self.fail(ConnectionLostError(message), at_once=at_once)

    def on_protocol_end(self, violation: Violation | None) -> None:
        if violation is None:
            self.fail(PeerClosedError(f"the peer at {self._where} closed the connection"))
        else:
            self.fail_as_lost(
                f"the peer {violation}. It is faulty, or does not speak this protocol"
            )

    def _on_qp_end(self, error: RdmaError) -> None:
        if isinstance(error, PeerClosedError):
            reason = "the peer went without closing it. It crashed, was killed, or aborted"
            if self._link.is_iwarp:
                reason += ", or its NIC refused a request, such as one with a wrong rkey or range"
            self.fail_as_lost(reason)
        elif not isinstance(error, ClosedError):  # our own close, which `abort` will finish
            self.fail_as_lost(str(error))

    def _publish(self, error: RdmaError) -> None:
        self.error = error
        self.changes.wake_all()
        self.on_end()
