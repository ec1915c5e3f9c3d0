"""The sending half of a soft QP: requests go out in order, and complete in order."""

from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..._errors import Status
from ..._loops import Cancellable
from ..interface import RNR_DELAYS, Access, PathParams
from . import frames
from .frames import MAX_PAYLOAD, OPERANDS, Frame, ProtocolViolation
from .memory import LOCAL_WRITE, Sges
from .tcp import TcpStream

if TYPE_CHECKING:
    from .qp import SoftQp

_REFUSALS = (Status.REM_INV_REQ_ERR, Status.REM_ACCESS_ERR, Status.REM_OP_ERR)


@dataclass(slots=True)
class Request:
    wr_id: int
    kind: int
    completion_opcode: int
    is_signaled: bool
    sges: Sges
    nbytes: int
    inline: bytes | None
    imm: int | None
    target: tuple[int, int, int, int]
    doom: int  # the status that it will fail with, without being sent
    psn: int = 0
    sent: int = 0
    answered: int = 0


class Requester:
    def __init__(self, qp: "SoftQp") -> None:
        self.link: TcpStream | None = None
        self.transport: PathParams | None = None
        self._qp = qp
        # On iWARP, a read's data comes back as a remote write.
        self._sink_access = int(Access.REMOTE_WRITE) if qp.profile.is_iwarp else LOCAL_WRITE
        self._unsent: deque[Request] = deque()
        self._unanswered: deque[Request] = deque()
        self._next_psn = 0
        self._unsignaled = 0
        self._rnr_naks = 0
        self._is_unheard = False
        self._timer: Cancellable | None = None

    def use(self, link: TcpStream) -> None:
        self.link = link
        link.sources.append(self._next_frame)
        link.on_silence = self.go_unheard

    def post(self, request: Request) -> None:
        request.psn = self._next_psn
        self._next_psn += 1
        self._unsent.append(request)
        if self._is_unheard:
            self.go_unheard()
        elif request.is_signaled and self.link is not None:
            self.link.flush()
        else:
            self._qp.behaviour.loop.call_soon(self._resume)

    def _resume(self) -> None:
        if self.link is not None:
            self.link.flush()

    def _next_frame(self) -> Frame | None:
        if not self._unsent or self._timer is not None or self._is_unheard:
            return None
        request = self._unsent[0]
        payload = None if request.doom else self._payload(request)
        if payload is None:
            request.doom = request.doom or Status.LOC_PROT_ERR
            if not self._unanswered:  # its failure waits for the completions before it
                self._fail_oldest(request.doom)
            return None
        offset = request.sent
        request.sent += len(payload)
        if request.kind >= frames.READ or request.sent == request.nbytes:
            self._unanswered.append(self._unsent.popleft())
        addr, rkey, _, _ = request.target
        imm = request.imm
        return Frame(
            request.kind, imm is not None, 0, request.psn, request.nbytes, offset, imm or 0, rkey,
            addr, payload,
        )  # fmt: skip

    def _payload(self, request: Request) -> bytes | memoryview | None:
        if request.inline is not None:
            return request.inline
        if request.kind == frames.READ:
            return b""
        if request.kind > frames.READ:
            return OPERANDS.pack(*request.target[2:])
        size = min(request.nbytes - request.sent, MAX_PAYLOAD)
        return self._qp.keys.gather(request.sges, request.sent, size)

    def on_response(self, frame: Frame) -> None:
        if self._qp.is_broken:
            return
        # Any response also acknowledges the sends and writes before it.
        through = frame.psn if frame.kind == frames.ACK else frame.psn - 1
        while self._unanswered and self._unanswered[0].psn <= through:
            if self._unanswered[0].kind >= frames.READ:
                raise ProtocolViolation("an acknowledgement where data was due")
            self._succeed()
        if frame.kind == frames.ACK:
            return
        queue = self._unanswered or self._unsent
        if not queue or queue[0].psn != frame.psn:
            raise ProtocolViolation("a response to no request")
        if frame.kind == frames.NAK:
            self._on_nak(frame)
        else:
            self._on_data(queue[0], frame)

    def _on_data(self, request: Request, frame: Frame) -> None:
        end = request.answered + len(frame.payload)
        if request.kind < frames.READ or not self._unanswered or end > request.nbytes:
            raise ProtocolViolation("data that was not asked for")
        keys = self._qp.keys
        if not keys.scatter(request.sges, request.answered, frame.payload, self._sink_access):
            self._fail_oldest(Status.LOC_PROT_ERR)
            return
        request.answered = end
        if end == request.nbytes:
            self._succeed()

    def _on_nak(self, frame: Frame) -> None:
        assert self.transport is not None
        if frame.status in _REFUSALS:
            self._fail_oldest(frame.status)
        elif frame.status == Status.RETRY_EXC_ERR:
            self.go_unheard()
        elif frame.status != Status.RNR_RETRY_EXC_ERR or self._timer or not 0 < frame.imm < 32:
            raise ProtocolViolation("a refusal that makes no sense")
        elif self._qp.profile.is_iwarp:  # the peer is a soft device of another kind
            self._fail_oldest(Status.REM_OP_ERR)
        elif self.transport.rnr_retries <= self._rnr_naks and self.transport.rnr_retries < 7:
            self._fail_oldest(Status.RNR_RETRY_EXC_ERR)
        else:
            self._rnr_naks += 1
            self._timer = self._qp.behaviour.loop.call_later(
                RNR_DELAYS[frame.imm - 1], self._go_back
            )

    def _go_back(self) -> None:
        self._timer = None
        if self._unsent:
            self._unsent[0].sent = 0
        while self._unanswered:
            self._unsent.appendleft(self._unanswered.pop())
            self._unsent[0].sent = 0
        self._resume()

    def go_unheard(self) -> None:
        """Nobody will answer again: fail when a NIC would have run out of retries."""
        if not self._is_unheard:
            self._is_unheard = True
            self._stop_timer()
        if self.transport is None or self.transport.retries == 7:  # for ever, as on Soft-RoCE
            return
        if self._timer is None and (self._unanswered or self._unsent):
            seconds = 4.096e-6 * 2**self.transport.ack_timeout * (self.transport.retries + 1)
            self._timer = self._qp.behaviour.loop.call_later(
                seconds, lambda: self._fail_oldest(Status.RETRY_EXC_ERR)
            )

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _succeed(self) -> None:
        request = self._unanswered.popleft()
        self._rnr_naks = 0
        if request.is_signaled:
            self._complete(request, Status.SUCCESS)
        else:
            self._unsignaled += 1

    def _complete(self, request: Request, status: int) -> None:
        freed, self._unsignaled = self._unsignaled + 1, 0
        self._qp.complete_send(request, status, freed)

    def _fail_oldest(self, status: int) -> None:
        if self._unanswered or self._unsent:
            self._complete((self._unanswered or self._unsent).popleft(), status)
            self._qp.break_down()

    def flush(self) -> None:
        self._stop_timer()
        while self._unanswered or self._unsent:
            self._complete((self._unanswered or self._unsent).popleft(), Status.WR_FLUSH_ERR)
