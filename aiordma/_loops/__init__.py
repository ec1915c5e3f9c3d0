"""The event loops, behind one narrow interface."""

import asyncio

import sniffio

from ._asyncio import AsyncioLoop
from .interface import Callback, Cancellable, Job, Loop, Run

__all__ = ["Callback", "Cancellable", "Job", "Loop", "Run", "running_loop", "wrap_loop"]


def running_loop() -> object:
    """The running loop's identity: the asyncio loop itself, or trio's token."""
    try:
        library = sniffio.current_async_library()
    except sniffio.AsyncLibraryNotFoundError:
        library = "asyncio"  # a callback has no task to sniff
    if library == "trio":
        import trio

        return trio.lowlevel.current_trio_token()
    return asyncio.get_running_loop()


def wrap_loop(identity: object) -> Loop:
    if isinstance(identity, asyncio.AbstractEventLoop):
        return AsyncioLoop(identity)
    from ._trio import TrioLoop

    return TrioLoop()
