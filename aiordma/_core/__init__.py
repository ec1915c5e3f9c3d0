"""Devices, CQs, QPs and registered memory."""

from .adapter import Adapter, removal_error
from .address import MTUS, QPAddress
from .cq import CQ, CqState, CQStats, state_of
from .datagram_qp import DatagramOptions, DatagramQP, DatagramStats, inside_of
from .device import Device, domain_of, open_device, open_on
from .diagnosis import explained
from .domain import Domain
from .gpu_copies import one_copy
from .gpu_memory import (
    GpuBuffer,
    GpuMemory,
    current_streams,
    gpu_under,
    layout_view,
    may_join,
    use_streams,
)
from .gpu_pins import MemoryPath, try_paths
from .inventory import DeviceInfo, describe_nic, list_devices, port_addresses
from .multicast import MulticastGroup
from .options import QPOptions, QPSettings, TransportOptions
from .pins import SMALLEST_PIECE, Pin, Pins
from .qp import QP, Pool, QPStats, control_of, link_of
from .qp_control import QpControl, aclose_links
from .qp_pool import QpPool
from .qp_setup import create_qp
from .region import Region
from .region_set import RegionSet, id_of, posting_directly, register_spans
from .srq import SRQ, SrqState
from .topology import (
    Distance,
    Place,
    distance,
    nodes_of,
    place_of_gpu,
    place_of_nic,
    places_of_gpus,
)

__all__ = [
    "CQ",
    "MTUS",
    "QP",
    "SMALLEST_PIECE",
    "SRQ",
    "Adapter",
    "CQStats",
    "CqState",
    "DatagramOptions",
    "DatagramQP",
    "DatagramStats",
    "Device",
    "DeviceInfo",
    "Distance",
    "Domain",
    "GpuBuffer",
    "GpuMemory",
    "MemoryPath",
    "MulticastGroup",
    "Pin",
    "Pins",
    "Place",
    "Pool",
    "QPAddress",
    "QPOptions",
    "QPSettings",
    "QPStats",
    "QpControl",
    "QpPool",
    "Region",
    "RegionSet",
    "SrqState",
    "TransportOptions",
    "aclose_links",
    "control_of",
    "create_qp",
    "current_streams",
    "describe_nic",
    "distance",
    "domain_of",
    "explained",
    "gpu_under",
    "id_of",
    "inside_of",
    "layout_view",
    "link_of",
    "list_devices",
    "may_join",
    "nodes_of",
    "one_copy",
    "open_device",
    "open_on",
    "place_of_gpu",
    "place_of_nic",
    "places_of_gpus",
    "port_addresses",
    "posting_directly",
    "register_spans",
    "removal_error",
    "state_of",
    "try_paths",
    "use_streams",
]
