"""Sets of named tensors, moved in place between two processes: weights, and pages of a KV cache."""

from ._rails import Rails, RailsListener, RailStats, connect_rails, listen_rails
from ._register import register
from ._sets import RemoteTensorSet, TensorSet

__all__ = [
    "RailStats",
    "Rails",
    "RailsListener",
    "RemoteTensorSet",
    "TensorSet",
    "connect_rails",
    "listen_rails",
    "register",
]

RemoteTensorSet.__module__ = __name__  # pickles name the public path
