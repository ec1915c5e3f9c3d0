"""The model NIC: a stand-in for libibverbs and librdmacm. README.md, one folder up, describes it.

`environment` puts a new process on the model. The other functions are for a process that is on it.
"""

from .controls import Call, calls, change_address, clear_calls, configure, counters, fail, held
from .launch import PERSONALITIES, environment, switch_to_it

__all__ = [
    "PERSONALITIES",
    "Call",
    "calls",
    "change_address",
    "clear_calls",
    "configure",
    "counters",
    "environment",
    "fail",
    "held",
    "switch_to_it",
]
