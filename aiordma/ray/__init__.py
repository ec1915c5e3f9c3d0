"""A tensor transport for Ray: after `register()`, use `tensor_transport="aiordma"`."""

from ._exchange import Stats
from ._transport import register, stats

__all__ = ["Stats", "register", "stats"]
