"""Test RDMA code without a NIC: connected pairs, faults and quirks, and a pytest plugin."""

from .._drivers.soft.quirks import Quirk
from ._faults import Faults
from ._pairs import connected_pair

__all__ = ["Faults", "Quirk", "connected_pair"]
