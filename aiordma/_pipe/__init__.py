"""The message protocol on a QP. `messages`, `rpc`, `streams` and `dask` are built on it."""

from .connect import dial
from .delivery import LongReader
from .listen import PipeListener, bind
from .options import ConnectionOptions, MessageSettings
from .pipe import MessagePipe
from .receiver import new_store
from .wire import Violation, too_large

__all__ = [
    "ConnectionOptions",
    "LongReader",
    "MessagePipe",
    "MessageSettings",
    "PipeListener",
    "Violation",
    "bind",
    "dial",
    "new_store",
    "too_large",
]
