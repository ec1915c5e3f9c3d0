from typing import Any, TypeAlias

from .interface import Capacity, Membership, PathParams, Route

_Sges: TypeAlias = list[tuple[int, int, int]]  # addr, length, lkey
_Origin: TypeAlias = tuple[int, int, bool]  # a datagram's QP number and LID, and if it has a GRH

def view_of(addr: int, nbytes: int) -> memoryview: ...

class DriverCq:
    handle: int
    size: int
    owner: Any
    unacked: int  # events fetched and not acknowledged, by the device's own count
    def ack_event(self) -> None: ...
    def destroy(self) -> None: ...
    # Only a driver in Python has these. An entry is wr_id, status, opcode, nbytes, imm, qp_num
    # and origin.
    def poll(
        self, count: int
    ) -> list[tuple[int, int, int, int, int | None, int, _Origin | None]]: ...
    def arm(self) -> None: ...

class DriverQp:
    handle: int
    qp_num: int
    capacity: Capacity
    is_datagram: bool
    def connect(self, route: Route, transport: PathParams) -> None: ...
    # Only a datagram QP has this. Both are IP addresses, and it may wait for the subnet manager.
    def join(self, source: str, group: str) -> Membership: ...
    def to_error(self) -> None: ...
    def destroy(self) -> None: ...
    # Only a driver in Python has these. The target is address, rkey, compare or add, swap;
    # or for a datagram, address handle, QP number, Q_Key, 0.
    def post_send(
        self,
        wr_id: int,
        opcode: int,
        flags: int,
        sges: _Sges,
        imm: int,
        target: tuple[int, int, int, int],
    ) -> None: ...
    def post_recv(self, wr_id: int, sges: _Sges) -> None: ...

class DriverSrq:
    handle: int
    def destroy(self) -> None: ...
    # Only a driver in Python has this.
    def post_recv(self, wr_id: int, sges: _Sges) -> None: ...
