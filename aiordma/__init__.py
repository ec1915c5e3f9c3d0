"""RDMA for Python's event loops: `await qp.send(data)`, on asyncio, uvloop, trio and anyio."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

try:
    from ._drivers import hot_path as _hot_path  # noqa: F401
except ImportError as error:
    raise ImportError(
        f"aiordma's extension is not built in {__path__[0]}. If that is a checkout, it hides the "
        "installed package: install it with `pip install -e .`, or run from another folder."
    ) from error

from ._cm import ConnectRequest, Listener, connect, listen
from ._core import (
    CQ,
    QP,
    SRQ,
    CQStats,
    DatagramOptions,
    DatagramQP,
    DatagramStats,
    Device,
    DeviceInfo,
    MulticastGroup,
    QPAddress,
    QPOptions,
    QPStats,
    Region,
    list_devices,
    open_device,
)
from ._drivers import Access, Capabilities, Endpoint, Gid, GidType, PortInfo
from ._engine import (
    Completion,
    Datagram,
    DatagramAddress,
    Message,
    Pages,
    Pending,
    RegionSlice,
    RemoteRegion,
)
from ._engine import unpickle_datagram_address as _unpickle_datagram_address  # noqa: F401
from ._engine import unpickle_remote_region as _unpickle_remote_region  # noqa: F401
from ._errors import (
    ClosedError,
    CompletionError,
    ConnectError,
    ConnectionLostError,
    LeaseEndedError,
    PeerClosedError,
    QueueFullError,
    RdmaError,
    Reason,
    Status,
    UnsupportedError,
)

__all__ = [
    "CQ",
    "QP",
    "SRQ",
    "Access",
    "CQStats",
    "Capabilities",
    "ClosedError",
    "Completion",
    "CompletionError",
    "ConnectError",
    "ConnectRequest",
    "ConnectionLostError",
    "Datagram",
    "DatagramAddress",
    "DatagramOptions",
    "DatagramQP",
    "DatagramStats",
    "Device",
    "DeviceInfo",
    "Endpoint",
    "Gid",
    "GidType",
    "LeaseEndedError",
    "Listener",
    "Message",
    "MulticastGroup",
    "Pages",
    "PeerClosedError",
    "Pending",
    "PortInfo",
    "QPAddress",
    "QPOptions",
    "QPStats",
    "QueueFullError",
    "RdmaError",
    "Reason",
    "Region",
    "RegionSlice",
    "RemoteRegion",
    "Status",
    "UnsupportedError",
    "connect",
    "list_devices",
    "listen",
    "open_device",
]

if TYPE_CHECKING:
    from . import messages as messages
    from . import pyverbs as pyverbs
    from . import rpc as rpc
    from . import streams as streams
    from . import sync as sync
    from . import tensors as tensors
    from . import testing as testing
else:
    # Pickles and tracebacks name the public path, which will not move.
    _ERRORS = [name for name in __all__ if name.endswith("Error")]
    for _name in ("Capabilities", "Endpoint", "QPAddress", "Reason", "Status", *_ERRORS):
        globals()[_name].__module__ = __name__

    def __getattr__(name: str) -> ModuleType:
        """The layers above load on first use, so that `import aiordma` is all a program needs."""
        if name in ("messages", "pyverbs", "rpc", "streams", "sync", "tensors", "testing"):
            return importlib.import_module(f".{name}", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
