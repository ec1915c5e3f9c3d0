"""Test RDMA code without a NIC."""
