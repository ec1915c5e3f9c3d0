"""What every layer stands on: each loop's state, worker threads, ownership and accepting."""

from .acceptor import Acceptor
from .handle import Handle, finish_destroying, retrying
from .ownership import Hooks, Ownership
from .resource import Opening, Resource, factory, ownership_of
from .runtime import Runtime, current_runtime
from .workers import Job, Lane, Workers

__all__ = [
    "Acceptor",
    "Handle",
    "Hooks",
    "Job",
    "Lane",
    "Opening",
    "Ownership",
    "Resource",
    "Runtime",
    "Workers",
    "current_runtime",
    "factory",
    "finish_destroying",
    "ownership_of",
    "retrying",
]
