"""Dask over RDMA. Installing aiordma registers `rdma://`, so nothing needs to import this."""

from ._backend import RdmaBackend

__all__ = ["RdmaBackend"]
