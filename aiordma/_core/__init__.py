"""Devices, regions, CQs, QPs and rdma_cm: plain verbs on the wire."""
