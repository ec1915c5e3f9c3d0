"""The message protocol on a QP. `messages`, `rpc`, `streams` and `dask` are built on it.

The handshake and the frames are exported for `aiordma ping`, which speaks them on a bare QP.
"""

from .._cm import late_error
from .connect import dial
from .delivery import LongReader
from .direct import DirectWrites
from .handshake import MAGIC, Handshake, Refused, check_greeting, greeting
from .lending import Lease, Lendable, Lends
from .listen import PipeListener, bind
from .options import ConnectionOptions, MessageSettings
from .pipe import MessagePipe
from .receiver import new_store
from .wire import (
    CLOSE,
    MIN_WINDOW,
    PING,
    PONG,
    RESERVED_SLOTS,
    SLOT_BYTES,
    Feature,
    RecvLimits,
    Violation,
    too_large,
)

__all__ = [
    "CLOSE",
    "MAGIC",
    "MIN_WINDOW",
    "PING",
    "PONG",
    "RESERVED_SLOTS",
    "SLOT_BYTES",
    "ConnectionOptions",
    "DirectWrites",
    "Feature",
    "Handshake",
    "Lease",
    "Lendable",
    "Lends",
    "LongReader",
    "MessagePipe",
    "MessageSettings",
    "PipeListener",
    "RecvLimits",
    "Refused",
    "Violation",
    "bind",
    "check_greeting",
    "dial",
    "greeting",
    "late_error",
    "new_store",
    "too_large",
]
