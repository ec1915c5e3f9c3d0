"""Sets of named tensors, moved in place between two processes: weights, and pages of a KV cache."""

from ._broadcast import (
    BroadcastOffer,
    BroadcastReceiver,
    BroadcastResult,
    BroadcastSender,
    connect_broadcast,
    listen_broadcast,
)
from ._rails import Rails, RailsListener, RailStats, connect_rails, listen_rails
from ._register import register
from ._sets import RemoteTensorSet, TensorSet

__all__ = [
    "BroadcastOffer",
    "BroadcastReceiver",
    "BroadcastResult",
    "BroadcastSender",
    "RailStats",
    "Rails",
    "RailsListener",
    "RemoteTensorSet",
    "TensorSet",
    "connect_broadcast",
    "connect_rails",
    "listen_broadcast",
    "listen_rails",
    "register",
]

RemoteTensorSet.__module__ = __name__  # pickles name the public path
