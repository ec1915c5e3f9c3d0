"""What can go wrong. The type says whose doing it was; the message says what to do."""

import enum
from typing import Any, Self


class Status(enum.IntEnum):
    """Why a work request failed: the values of `enum ibv_wc_status`."""

    SUCCESS = 0
    LOC_LEN_ERR = 1
    LOC_QP_OP_ERR = 2
    LOC_EEC_OP_ERR = 3
    LOC_PROT_ERR = 4
    WR_FLUSH_ERR = 5
    MW_BIND_ERR = 6
    BAD_RESP_ERR = 7
    LOC_ACCESS_ERR = 8
    REM_INV_REQ_ERR = 9
    REM_ACCESS_ERR = 10
    REM_OP_ERR = 11
    RETRY_EXC_ERR = 12
    RNR_RETRY_EXC_ERR = 13
    LOC_RDD_VIOL_ERR = 14
    REM_INV_RD_REQ_ERR = 15
    REM_ABORT_ERR = 16
    INV_EECN_ERR = 17
    INV_EEC_STATE_ERR = 18
    FATAL_ERR = 19
    RESP_TIMEOUT_ERR = 20
    GENERAL_ERR = 21
    TM_ERR = 22
    TM_RNDV_INCOMPLETE = 23

    @classmethod
    def _missing_(cls, value: object) -> "Status":
        return cls.GENERAL_ERR  # a newer provider's status must not break the drain


class Reason(enum.StrEnum):
    """Why an RPC client could not connect, or a call found its server gone: `RdmaError.reason`.

    Attributes:
        NO_LISTENER: The host answered, but nothing listens on the port.
        UNREACHABLE: There is no route to the host, or no answer in time.
        INCOMPATIBLE: What listens is no RPC server, or speaks another version.
        WRONG_SECRET: The secrets differ, or only one end has one.
        SERVER_FULL: It is at its `max_connections` or `backlog`, or out of resources.
        SERVER_STOPPING: It is stopping, or has stopped, in good order.
        EVICTED: It dropped this client on purpose, with `Connection.evict`.
        PEER_LOST: The connection ended without a word: a crash, an abort, the link or the device.
    """

    NO_LISTENER = enum.auto()
    UNREACHABLE = enum.auto()
    INCOMPATIBLE = enum.auto()
    WRONG_SECRET = enum.auto()
    SERVER_FULL = enum.auto()
    SERVER_STOPPING = enum.auto()
    EVICTED = enum.auto()
    PEER_LOST = enum.auto()


class RdmaError(Exception):
    """The base of every error here, except `ValueError` and `TypeError` for a wrong argument.

    Attributes:
        reason: From RPC, a `Reason` if one applies; else None.
        safe_to_retry: From an RPC call, true only if its handler did not run, and never will.
    """

    reason: Reason | None = None
    safe_to_retry: bool = False

    def __copy__(self) -> Self:
        """Each task raises a copy, and may set attributes on it.

        `copy` would otherwise use `copyreg`, where Dask installs tblib's hook for all exceptions.
        Its copies share one `__dict__`.
        """
        recipe: Any = self.__reduce__()
        twin: Self = recipe[0](*recipe[1])
        twin.__setstate__(recipe[2] if len(recipe) > 2 else None)
        if isinstance(self, OSError) and isinstance(twin, OSError):
            twin.errno = self.errno
        return twin


class ClosedError(RdmaError):
    """You closed the resource, or the one that it was made on."""


class PeerClosedError(RdmaError, ConnectionError):
    """The peer closed the connection, and all that it sent has been delivered."""


class ConnectionLostError(RdmaError, ConnectionError):
    """The connection ended without a close: the peer, the link or the device is gone."""

    reason = Reason.PEER_LOST


class ConnectError(RdmaError, ConnectionError):
    """The connection could not be made.

    Attributes:
        private_data: What a server that rejected the connection said, zero-padded.
        errno: `ECONNREFUSED`, `EHOSTUNREACH` or `ETIMEDOUT`, if that is the cause; else None.
    """

    def __init__(self, message: str, private_data: bytes = b"") -> None:
        super().__init__(message)
        self.private_data = private_data


class UnsupportedError(RdmaError):
    """The device cannot do that; see its `capabilities`. Nothing was posted, and the QP works."""


class LeaseEndedError(RdmaError):
    """The peer has taken back the memory that it lent. No more was posted, and the QP works."""


class QueueFullError(RdmaError):
    """`post_send` or `post_recv` found no free slot. Nothing was posted, and the QP works."""


class CompletionError(RdmaError):
    """The NIC failed a work request, which breaks its QP.

    Attributes:
        status: The first real failure on the QP; for work flushed behind it too.
    """

    def __init__(self, message: str, status: Status = Status.GENERAL_ERR) -> None:
        super().__init__(message)
        self.status = status


_CAUSES = {
    Status.LOC_LEN_ERR: "a message was larger than the receive posted for it. "
    "Raise recv_size, or use aiordma.messages, which carries any size",
    Status.LOC_QP_OP_ERR: "a message was larger than the receive posted for it (raise recv_size, "
    "or use aiordma.messages), the link is down, or the NIC does not support the request",
    Status.LOC_PROT_ERR: "the local memory is not registered for this use. "
    "Keep the region open, on the QP's device, until the work completes",
    Status.WR_FLUSH_ERR: "the QP entered the error state and the NIC gave no reason. The peer "
    "may have used a wrong rkey, range or size, which its own error says; or the link was down",
    Status.REM_INV_REQ_ERR: "the peer found the request invalid. Most often the message is larger "
    "than the receive posted for it: raise the peer's recv_size, or use aiordma.messages. "
    "After a one-sided operation, the peer's QP or region does not allow that kind",
    Status.REM_ACCESS_ERR: "the peer refused the rkey or the range. Check that its region is "
    "still open, is on this connection's device, and was registered with the access= needed",
    Status.REM_OP_ERR: "the peer's NIC could not carry out the request. Check its receive "
    "buffers: the message may be larger than its recv_size",
    Status.RETRY_EXC_ERR: "the peer's NIC did not answer. The peer, its QP or the link is gone, "
    "or the address was wrong. Connect again; on a slow fabric, raise ack_timeout",
    Status.RNR_RETRY_EXC_ERR: "the peer had no receive posted. "
    "Make it receive sooner, raise its recv_depth, or leave rnr_retries at 7 (for ever)",
}


# iWARP NICs report most refusals only as the end of the connection, or with a status that fits all.
IWARP_REFUSALS = (
    "On iWARP a refused request also ends the connection: a send that finds no receive posted "
    "(raise recv_depth, or use aiordma.messages) or is larger than recv_size, or a wrong rkey, "
    "range or access=."
)
_VAGUE_ON_IWARP = (Status.REM_OP_ERR, Status.WR_FLUSH_ERR, Status.GENERAL_ERR, Status.FATAL_ERR)


def completion_error(operation: str, code: int, vendor_error: int, is_iwarp: bool) -> RdmaError:
    """The error for a failed completion."""
    status = Status(code)
    cause = _CAUSES.get(status, "the NIC reported a fault. See the kernel log, and connect again")
    vendor = f", vendor error {vendor_error:#x}" if vendor_error else ""
    message = f"{operation} failed ({status.name}{vendor}): {cause}."
    if is_iwarp and status in _VAGUE_ON_IWARP:
        message += f" {IWARP_REFUSALS}"
    if status is Status.RETRY_EXC_ERR:
        return ConnectionLostError(message)
    return CompletionError(message, status)
