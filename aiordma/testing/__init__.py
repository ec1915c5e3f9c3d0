"""Test RDMA code without a NIC: connected pairs, faults and quirks, and a pytest plugin."""

from .._drivers.soft.quirks import Quirk
from ._faults import Faults
from ._pairs import connected_pair
from ._serving import RpcServe

__all__ = ["Faults", "Quirk", "RpcServe", "connected_pair"]
