"""The message protocol on a QP. `messages`, `rpc`, `streams` and `dask` are built on it.

The handshake and the frames are exported for `aiordma ping`, which speaks them on a bare QP.
"""

from .._cm import late_error
from .connect import dial
from .delivery import LongReader
from .direct import DirectWrites
from .handshake import MAGIC, Handshake, Refused, check_greeting, greeting
from .leases import MAX_LEASES, Borrower, Lender
from .lending import Lease, Lendable, Lends, parts_of, wait_for_kernels
from .listen import PipeListener, after_greeting, bind
from .options import ConnectionOptions, MessageSettings
from .pipe import MessagePipe
from .receiver import new_store
from .wire import (
    CLOSE,
    MIN_WINDOW,
    PING,
    PONG,
    RECALL,
    RESERVED_SLOTS,
    RETURNED,
    SLOT_BYTES,
    Feature,
    RecvLimits,
    Violation,
    too_large,
)

__all__ = [
    "CLOSE",
    "MAGIC",
    "MAX_LEASES",
    "MIN_WINDOW",
    "PING",
    "PONG",
    "RECALL",
    "RESERVED_SLOTS",
    "RETURNED",
    "SLOT_BYTES",
    "Borrower",
    "ConnectionOptions",
    "DirectWrites",
    "Feature",
    "Handshake",
    "Lease",
    "Lendable",
    "Lender",
    "Lends",
    "LongReader",
    "MessagePipe",
    "MessageSettings",
    "PipeListener",
    "RecvLimits",
    "Refused",
    "Violation",
    "after_greeting",
    "bind",
    "check_greeting",
    "dial",
    "greeting",
    "late_error",
    "new_store",
    "parts_of",
    "too_large",
    "wait_for_kernels",
]
