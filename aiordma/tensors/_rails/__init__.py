"""Several connections, one for each NIC, as one link that survives losing some.

`wire`, `stream`, `schedule` and `session` are the protocol, with no I/O. `bond` runs it on pipes.
"""

from .connect import connect_rails
from .listen import RailsListener, listen_rails
from .move import move
from .rails import Rails, RailStats, bond_of

__all__ = [
    "RailStats",
    "Rails",
    "RailsListener",
    "bond_of",
    "connect_rails",
    "listen_rails",
    "move",
]
