"""Work slots, posting, the drain and waiters: written once, for every driver and loop."""

from .engine import (
    Completion,
    CompletionChannel,
    CompletionQueue,
    Memory,
    Message,
    Pages,
    Pending,
    QueuePair,
    Reactor,
    RegionSlice,
    RemoteRegion,
    WaitQueue,
    address_of,
    byte_view,
)

__all__ = [
    "Completion",
    "CompletionChannel",
    "CompletionQueue",
    "Memory",
    "Message",
    "Pages",
    "Pending",
    "QueuePair",
    "Reactor",
    "RegionSlice",
    "RemoteRegion",
    "WaitQueue",
    "address_of",
    "byte_view",
]
