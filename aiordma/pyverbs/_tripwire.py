"""Learning that pyverbs is about to close an object."""

import gc
from collections.abc import Callable
from weakref import WeakSet

from .._errors import ConnectionLostError, RdmaError
from .._runtime import Runtime
from ._loans import Loan


class Tripwire:
    """Before it closes, a pyverbs object calls `close` on all that was made from it, which it keeps
    in weak sets. This joins them, for as long as it is held.

    Without it, what we registered on a PD would make `Context.close` fail half-way, after which
    pyverbs frees the context under the PD.
    """

    def __init__(self, runtime: Runtime, fail: Callable[[RdmaError], object], *loans: Loan):
        self._runtime = runtime
        self._fail = fail
        for loan in loans:
            for field in gc.get_referents(loan.lender):
                if isinstance(field, WeakSet):
                    field.add(self)

    def close(self) -> None:
        loop = self._runtime.loop
        if not self._runtime.reactor.forked and (loop.is_current() or not loop.is_running()):
            self._fail(
                ConnectionLostError(
                    "pyverbs closed the adopted object, or one that it was made from. "
                    "End the adoption before closing it."
                )
            )
