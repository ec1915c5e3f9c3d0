"""RDMA for Python's event loops."""
