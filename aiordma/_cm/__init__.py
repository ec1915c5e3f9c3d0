"""rdma_cm: connecting, listening, and the addresses that people type."""

from .connecting import connect, late_error
from .listener import ConnectRequest, Listener, listen
from .listening import BACKLOG_IS_FULL, Answer, CmListener, bind, refusal

__all__ = [
    "BACKLOG_IS_FULL",
    "Answer",
    "CmListener",
    "ConnectRequest",
    "Listener",
    "bind",
    "connect",
    "late_error",
    "listen",
    "refusal",
]
