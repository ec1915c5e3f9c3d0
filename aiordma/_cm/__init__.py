"""rdma_cm: connecting, listening, and the addresses that people type."""

from .connecting import connect, late_error
from .hosts import resolve
from .listener import ConnectRequest, Listener, listen
from .listening import BACKLOG_IS_FULL, Answer, CmListener, bind, refusal
from .routes import addresses_by_nic, nics_toward

__all__ = [
    "BACKLOG_IS_FULL",
    "Answer",
    "CmListener",
    "ConnectRequest",
    "Listener",
    "addresses_by_nic",
    "bind",
    "connect",
    "late_error",
    "listen",
    "nics_toward",
    "refusal",
    "resolve",
]
