"""One sender's tensors to many receivers, each of which relays them to the next.

Each receiver has a control connection to the sender, who tells it which receivers began just before
it. It reads from the nearest of those that works, a piece at a time, over a data connection. So the
receivers form a chain that uses every link once, and that mends itself without the sender's help.
"""

from .receiver import BroadcastOffer, BroadcastReceiver, connect_broadcast
from .sender import BroadcastResult, BroadcastSender, listen_broadcast

__all__ = [
    "BroadcastOffer",
    "BroadcastReceiver",
    "BroadcastResult",
    "BroadcastSender",
    "connect_broadcast",
    "listen_broadcast",
]
