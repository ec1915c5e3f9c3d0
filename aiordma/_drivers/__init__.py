"""The drivers, and the choice between them."""

import functools
import logging
import os

from .._errors import RdmaError
from .cuda import Fence, Gpu, HostBuffer, gpu_count, has_open_gpus, has_peermem, open_gpu
from .hot_path import DriverCq, DriverQp, DriverSrq, view_of
from .interface import (
    MAX_ACCEPT_DATA,
    MAX_REJECT_DATA,
    MAX_REQUEST_DATA,
    MULTICAST_QKEY,
    MULTICAST_QP_NUM,
    REJECTED_BY_PEER,
    REJECTED_NO_LISTENER,
    RNR_DELAYS,
    Access,
    Ah,
    AsyncEvent,
    Capabilities,
    Capacity,
    CmChannel,
    CmEvent,
    CmEventType,
    CmId,
    CompChannel,
    Context,
    DatagramRoute,
    Driver,
    Endpoint,
    Gid,
    GidType,
    IPAddress,
    Membership,
    Mr,
    PathParams,
    Pd,
    PortInfo,
    Route,
    best_first,
)
from .verbs import driver as verbs_driver
from .verbs import host_has_rdma, locked_memory_limit, may_exceed_locked_memory_limit

__all__ = [
    "MAX_ACCEPT_DATA",
    "MAX_REJECT_DATA",
    "MAX_REQUEST_DATA",
    "MULTICAST_QKEY",
    "MULTICAST_QP_NUM",
    "REJECTED_BY_PEER",
    "REJECTED_NO_LISTENER",
    "RNR_DELAYS",
    "Access",
    "Ah",
    "AsyncEvent",
    "Capabilities",
    "Capacity",
    "CmChannel",
    "CmEvent",
    "CmEventType",
    "CmId",
    "CompChannel",
    "Context",
    "DatagramRoute",
    "Driver",
    "DriverCq",
    "DriverQp",
    "DriverSrq",
    "Endpoint",
    "Fence",
    "Gid",
    "GidType",
    "Gpu",
    "HostBuffer",
    "IPAddress",
    "Membership",
    "Mr",
    "PathParams",
    "Pd",
    "PortInfo",
    "Route",
    "best_first",
    "gpu_count",
    "has_open_gpus",
    "has_peermem",
    "host_has_rdma",
    "is_soft",
    "locked_memory_limit",
    "may_exceed_locked_memory_limit",
    "open_gpu",
    "select_driver",
    "soft_driver",
    "verbs_driver",
    "view_of",
]

logger = logging.getLogger("aiordma")


def is_soft(name: str) -> bool:
    """Whether a device name is `soft` or `soft:PROFILE`."""
    return name.partition(":")[0] == "soft"


def soft_driver(name: str = "soft") -> Driver:
    from .soft import drivers
    from .soft.profiles import NIC_PROFILES

    if name not in drivers:
        raise RdmaError(
            f"the soft device has no profile {name.removeprefix('soft:')!r}. "
            f"Use soft, or one of {', '.join(NIC_PROFILES)}."
        )
    return drivers[name]


@functools.cache
def _warn_of_soft_device() -> None:
    logger.warning(
        "this host has no RDMA device, so aiordma uses its soft device, which runs over TCP. "
        "Set AIORDMA_DEVICE=soft to silence this, or AIORDMA_DEVICE=hardware to make it an error."
    )


def select_driver(name: str | None) -> tuple[Driver, str | None]:
    """The driver for a `device=` name, and the NIC if the name fixes one."""
    if name is not None and not isinstance(name, str):
        raise TypeError(f"a device is a Device or a name, not {type(name).__name__}")
    name = name or os.environ.get("AIORDMA_DEVICE")
    if not name and not host_has_rdma():
        _warn_of_soft_device()
        name = "soft"
    if name and is_soft(name):
        return soft_driver(name), name
    return verbs_driver, None if not name or name == "hardware" else name
