"""Hearing of a signal on either kind of loop."""

import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from .._errors import RdmaError
from .._loops import Loop


@contextmanager
def on_signals(
    loop: Loop, numbers: Sequence[int], callback: Callable[[], object]
) -> Iterator[None]:
    """Within the block, have the loop call `callback` in place of those signals' handlers."""
    if threading.current_thread() is not threading.main_thread():
        raise RdmaError("only the main thread gets signals; elsewhere, use wait_closed()")
    with ExitStack() as undo:
        for number in dict.fromkeys(map(signal.Signals, numbers)):
            before = signal.getsignal(number)
            if loop.asyncio_loop is None:  # trio wakes for every signal
                signal.signal(number, lambda *_: loop.call_soon_threadsafe(callback))
            else:
                loop.asyncio_loop.add_signal_handler(number, callback)
            if before is not None:  # None is a handler that was not set from Python
                undo.callback(signal.signal, number, before)
            if loop.asyncio_loop is not None:
                undo.callback(loop.asyncio_loop.remove_signal_handler, number)
        yield
