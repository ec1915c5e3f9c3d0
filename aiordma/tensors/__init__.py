"""Sets of named tensors, moved in place between two processes: weights, and pages of a KV cache."""

from ._register import register
from ._sets import RemoteTensorSet, TensorSet

__all__ = ["RemoteTensorSet", "TensorSet", "register"]

RemoteTensorSet.__module__ = __name__  # pickles name the public path
