"""aiordma for code that blocks: `with` for `async with`, `close` for `aclose`, and no `await`.

Any thread may use any of these objects at any time. Ctrl-C cancels a call.
"""

from . import messages, rpc, tensors
from ._thread import timeout
from ._verbs import (
    CQ,
    QP,
    SRQ,
    DatagramQP,
    Device,
    Listener,
    MulticastGroup,
    Pending,
    Region,
    connect,
    listen,
    open_device,
)

__all__ = [
    "CQ",
    "QP",
    "SRQ",
    "DatagramQP",
    "Device",
    "Listener",
    "MulticastGroup",
    "Pending",
    "Region",
    "connect",
    "listen",
    "messages",
    "open_device",
    "rpc",
    "tensors",
    "timeout",
]
