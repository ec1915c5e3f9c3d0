"""The receiving half of a soft QP. It trusts nothing in a request."""

import sys
import threading
from collections import deque
from typing import TYPE_CHECKING

from ..._errors import Status
from ..interface import Access, AsyncEvent
from . import frames
from .frames import MAX_PAYLOAD, OPERANDS, Frame, ProtocolViolation
from .memory import Sges
from .profiles import MAX_QUEUE_DEPTH
from .tcp import TcpStream

if TYPE_CHECKING:
    from .qp import SoftQp

_READ, _WRITE, _ATOMIC = map(int, (Access.REMOTE_READ, Access.REMOTE_WRITE, Access.REMOTE_ATOMIC))
_atomically = threading.Lock()  # loops on several threads may register the same memory


class Responder:
    def __init__(self, qp: "SoftQp") -> None:
        self.link: TcpStream | None = None
        self.receives: deque[tuple[int, Sges]] = deque()
        self.rnr_delay = 1
        self._qp = qp
        self._responses: deque[Frame] = deque()  # a READ here stands for the data yet to be sent
        self._psn = 0
        self._first: Frame | None = None  # of a request that has more frames to come
        self._offset = 0
        self._awaits_resend = False
        self._has_said_its_last = False

    def use(self, link: TcpStream) -> None:
        self.link = link
        link.sources.insert(0, self._next_frame)

    def on_request(self, frame: Frame) -> None:
        if self._qp.is_broken:
            # A real NIC would say nothing. This tells the peer to act as if we had.
            self._refuse(Status.RETRY_EXC_ERR)
            return
        if frame.psn != self._psn or frame.offset != self._offset:
            if self._awaits_resend:
                return
            raise ProtocolViolation("a request out of order")
        if len(self._responses) > MAX_QUEUE_DEPTH:
            raise ProtocolViolation("more requests than a send queue holds")
        self._awaits_resend = False
        if not self._qp.supports(frame.kind, frame.has_imm):
            self._refuse(Status.REM_INV_REQ_ERR, AsyncEvent.QP_REQ_ERR)
        elif frame.kind == frames.READ:
            self._read(frame)
        elif frame.kind > frames.READ:
            self._atomic(frame)
        else:
            self._place(frame)

    def _place(self, frame: Frame) -> None:
        first = self._first or frame
        end = frame.offset + len(frame.payload)
        if end > first.total:
            raise ProtocolViolation("more data than it had announced")
        takes_a_receive = first.kind == frames.SEND or first.has_imm
        if takes_a_receive and not self._has_receive():
            self._report_no_receive()
            return
        if not (self._receive if first.kind == frames.SEND else self._write)(first, frame):
            return
        if end < first.total:
            self._first, self._offset = first._replace(payload=b""), end
            return
        self._first, self._offset = None, 0
        if self._responses and self._responses[-1].kind == frames.ACK:
            self._responses.pop()
        self._respond(Frame(frames.ACK, False, 0, self._psn))
        if takes_a_receive:
            imm = first.imm if first.has_imm else None
            wr_id, _ = self.receives.popleft()
            self._qp.complete_receive(wr_id, Status.SUCCESS, first.kind == frames.WRITE, end, imm)

    def _has_receive(self) -> bool:
        """A message takes a shared receive as it begins, and keeps it until it is complete."""
        if not self.receives and (srq := self._qp.srq) is not None and srq.receives:
            self.receives.append(srq.receives.popleft())
        return bool(self.receives)

    def _report_no_receive(self) -> None:
        if self._qp.profile.is_iwarp:
            self._refuse(Status.REM_OP_ERR, AsyncEvent.QP_FATAL)
            return
        self._awaits_resend = True
        self._responses.append(
            Frame(frames.NAK, False, Status.RNR_RETRY_EXC_ERR, self._psn, imm=self.rnr_delay)
        )

    def _receive(self, first: Frame, frame: Frame) -> bool:
        wr_id, sges = self.receives[0]
        if first.total > sum([length for _, length, _ in sges]):
            ours = Status.LOC_QP_OP_ERR  # as on Soft-RoCE; most hardware says LOC_LEN_ERR
        elif not self._qp.keys.scatter(sges, frame.offset, frame.payload):
            ours = Status.LOC_PROT_ERR
        else:
            return True
        self.receives.popleft()
        self._qp.complete_receive(wr_id, ours)
        self._refuse(Status.REM_OP_ERR)
        return False

    def _write(self, first: Frame, frame: Frame) -> bool:
        view = self._view(first, _WRITE)
        if view is not None:
            view[frame.offset : frame.offset + len(frame.payload)] = frame.payload
        return view is not None

    def _read(self, frame: Frame) -> None:
        if self._first or frame.payload:
            raise ProtocolViolation("a malformed read")
        if self._view(frame, _READ) is not None:
            self._respond(frame._replace(payload=b""))

    def _atomic(self, frame: Frame) -> None:
        if self._first or len(frame.payload) != OPERANDS.size or frame.total != 8:
            raise ProtocolViolation("a malformed atomic")
        if frame.addr % 8:
            self._refuse(Status.REM_INV_REQ_ERR, AsyncEvent.QP_REQ_ERR)
        elif (view := self._view(frame, _ATOMIC)) is not None:
            operand, swap = OPERANDS.unpack(frame.payload)
            with _atomically:
                old = bytes(view)
                value = int.from_bytes(old, sys.byteorder)
                if frame.kind == frames.FETCH_ADD:
                    view[:] = ((value + operand) % (1 << 64)).to_bytes(8, sys.byteorder)
                elif value == operand:
                    view[:] = swap.to_bytes(8, sys.byteorder)
            self._respond(Frame(frames.DATA, psn=self._psn, payload=old))

    def _view(self, frame: Frame, access: int) -> memoryview | None:
        view = self._qp.keys.remote_view(frame.rkey, frame.addr, frame.total, access)
        if view is None:
            self._refuse(Status.REM_ACCESS_ERR, AsyncEvent.QP_ACCESS_ERR)
        return view

    def _respond(self, response: Frame) -> None:
        self._responses.append(response)
        self._psn += 1

    def _refuse(self, status: int, event: AsyncEvent | None = None) -> None:
        if not self._has_said_its_last:
            self._has_said_its_last = True
            self._responses.append(Frame(frames.NAK, False, status, self._psn))
            self._qp.break_down(event)

    def _next_frame(self) -> Frame | None:
        if not self._responses:
            return None
        read = self._responses.popleft()
        if read.kind != frames.READ:
            return read
        view = self._qp.keys.remote_view(read.rkey, read.addr, read.total, _READ)
        if view is None:  # the region has gone since the read began
            self._responses.clear()
            self._has_said_its_last = True
            self._qp.break_down(AsyncEvent.QP_ACCESS_ERR)
            return Frame(frames.NAK, False, Status.REM_ACCESS_ERR, read.psn)
        end = read.offset + MAX_PAYLOAD
        if end < read.total:
            self._responses.appendleft(read._replace(offset=end))
        return Frame(frames.DATA, psn=read.psn, payload=view[read.offset : end])

    def flush(self) -> None:
        while self.receives:
            self._qp.complete_receive(self.receives.popleft()[0], Status.WR_FLUSH_ERR)
