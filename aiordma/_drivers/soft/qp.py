"""A soft QP: its state, its limits, and the way of its completions to the CQ."""

import errno
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from ..._errors import Status
from ..hot_path import DriverQp, view_of
from ..interface import AsyncEvent, Capacity, PathParams, Route
from . import frames
from .cq import Entry, Origin, Slots, SoftCq
from .events import os_error
from .frames import Frame, ProtocolViolation
from .memory import KeyTable, Sges
from .quirks import Quirk
from .requester import Request, Requester
from .responder import Responder
from .srq import SoftSrq
from .tcp import TcpStream

if TYPE_CHECKING:
    from .nic import SoftContext

SIGNALED, INLINE = 2, 8
WC_SEND, WC_RECV, WC_RECV_WRITE = 0, 128, 129
# By verbs' opcode: the frame, the completion's opcode, and whether it has an immediate.
_OPCODES = [
    (frames.WRITE, 1, False),
    (frames.WRITE, 1, True),
    (frames.SEND, WC_SEND, False),
    (frames.SEND, WC_SEND, True),
    (frames.READ, 2, False),
    (frames.COMPARE_SWAP, 3, False),
    (frames.FETCH_ADD, 4, False),
]


class SoftQp(DriverQp):
    def __init__(
        self,
        nic: "SoftContext",
        keys: KeyTable,
        send_cq: SoftCq,
        recv_cq: SoftCq,
        capacity: Capacity,
        srq: SoftSrq | None = None,
        qp_num: int | None = None,
    ) -> None:
        queue_bytes = 64 * (capacity.send_depth + capacity.recv_depth)
        self._charged = nic.locked.charge(0, queue_bytes, "ibv_create_qp")
        self.handle = self.qp_num = qp_num or nic.new_number()
        self.capacity = capacity
        self.keys = keys
        self.srq = srq
        self.profile = nic.profile
        self.behaviour = nic.behaviour
        self.requester = Requester(self)
        self.responder = Responder(self)
        self.route: Route | None = None
        self.is_broken = False
        self.on_break: Callable[[], object] = lambda: None
        self.is_holding = False
        self.planned_failures: dict[int, int] = {}  # statuses, by the count of requests posted
        self.requests_posted = 0
        self._nic = nic
        self._send_cq, self._recv_cq = send_cq, recv_cq
        self._send_slots, self._recv_slots = Slots(capacity.send_depth), Slots(capacity.recv_depth)
        if srq is not None:
            srq.users += 1
            self._recv_slots = srq.slots
        self._withheld: deque[tuple[SoftCq, Entry]] = deque()
        self._is_quiet = False
        nic.qps[self.qp_num] = self
        send_cq.qps.add(self)
        recv_cq.qps.add(self)

    @property
    def links(self) -> set[TcpStream]:
        return {link for link in (self.requester.link, self.responder.link) if link is not None}

    def start(self, transport: PathParams) -> None:
        if self.requester.transport is not None or self.is_broken:
            raise os_error(errno.EINVAL, "ibv_modify_qp")
        self.requester.transport = transport
        self.responder.rnr_delay = transport.rnr_delay

    def connect(self, route: Route, transport: PathParams) -> None:
        if self.profile.is_iwarp or (route.gid_index is None and self._nic.needs_grh(route.port)):
            raise os_error(errno.EINVAL, "ibv_modify_qp")
        self.start(transport)
        self.route = route
        self._nic.manual.connect(self, route)

    def supports(self, kind: int, has_imm: bool) -> bool:
        """Whether the NIC has this kind of request, to post or to serve."""
        if kind > frames.READ:
            return self.profile.atomics
        return not has_imm or kind == frames.WRITE or self.profile.immediates == "all"

    def on_frame(self, frame: Frame) -> None:
        if frame.kind >= frames.ACK:
            self.requester.on_response(frame)
        elif frame.kind >= frames.SEND:
            self.responder.on_request(frame)
        else:
            raise ProtocolViolation("a handshake frame in mid-connection")

    def post_send(
        self,
        wr_id: int,
        opcode: int,
        flags: int,
        sges: Sges,
        imm: int,
        target: tuple[int, int, int, int],
    ) -> None:
        nbytes = sum([length for _, length, _ in sges])
        kind, completion_opcode, has_imm = _OPCODES[opcode]
        if not (self.requester.transport or self.is_datagram or self.is_broken):
            raise os_error(errno.EINVAL, "ibv_post_send")
        if (
            not self.supports(kind, has_imm)
            or len(sges) > self.capacity.send_sges
            or (kind == frames.READ and len(sges) > self.profile.read_sges)
            or (flags & INLINE and nbytes > self.capacity.inline)
        ):
            raise os_error(errno.EINVAL, "ibv_post_send")
        self._send_slots.take("ibv_post_send")
        self.requests_posted += 1
        doom = self.planned_failures.pop(self.requests_posted, 0)
        if nbytes > self._nic.max_message:
            doom = Status.LOC_LEN_ERR
        inline = None
        if flags & INLINE:
            inline = b"".join([view_of(addr, length) for addr, length, _ in sges])
        elif kind >= frames.READ:
            self._take_over(sges)
        request = Request(
            wr_id, kind, completion_opcode, bool(flags & SIGNALED), sges, nbytes, inline,
            imm if has_imm else None, target, doom,
        )  # fmt: skip
        if self.is_broken:
            self.complete_send(request, Status.WR_FLUSH_ERR, 1)
        else:
            self.transmit(request)

    def transmit(self, request: Request) -> None:
        self.requester.post(request)

    def post_recv(self, wr_id: int, sges: Sges) -> None:
        if self.srq is not None or len(sges) > self.capacity.recv_sges:
            raise os_error(errno.EINVAL, "ibv_post_recv")
        self._recv_slots.take("ibv_post_recv")
        self._take_over(sges)
        self.responder.receives.append((wr_id, sges))
        if self.is_broken:
            self.responder.flush()

    def _take_over(self, sges: Sges) -> None:
        if Quirk.INSTANT_REUSE in self.behaviour.quirks:
            self.keys.spoil(sges)

    def complete_send(self, request: Request, status: int, freed: int) -> None:
        opcode, nbytes = request.completion_opcode, request.nbytes
        if status and Quirk.JUNK_IN_FAILURES in self.behaviour.quirks:
            opcode, nbytes = WC_RECV, 0xDEADBEEF
        completion = request.wr_id, status, opcode, nbytes, None, self.qp_num, None
        self._publish(self._send_cq, (completion, self._send_slots, freed))

    def complete_receive(
        self,
        wr_id: int,
        status: int,
        is_write: bool = False,
        nbytes: int = 0,
        imm: int | None = None,
        origin: Origin | None = None,
    ) -> None:
        opcode = WC_RECV_WRITE if is_write else WC_RECV
        if status and Quirk.JUNK_IN_FAILURES in self.behaviour.quirks:
            opcode, nbytes, imm = WC_SEND, 0xDEADBEEF, 0xDEADBEEF
        completion = wr_id, status, opcode, nbytes, imm, self.qp_num, origin
        self._publish(self._recv_cq, (completion, self._recv_slots, 1))

    def _publish(self, cq: SoftCq, entry: Entry) -> None:
        if self.is_holding or self._withheld or (self.behaviour.chance and not self._is_quiet):
            self._withheld.append((cq, entry))
            self.behaviour.sooner_or_later(lambda: self.release(0 if self.is_holding else 1))
        else:
            cq.add(entry, quietly=self._is_quiet)

    @property
    def withheld(self) -> int:
        return len(self._withheld)

    def release(self, count: int) -> None:
        for _ in range(min(count, len(self._withheld))):
            cq, entry = self._withheld.popleft()
            cq.add(entry)

    def break_down(self, event: AsyncEvent | None = None) -> None:
        if self.is_broken:
            return
        self.is_broken = True
        if event is not None:
            self._nic.events.put((event, self.handle))
        self.responder.flush()
        self.requester.flush()
        if self.srq is not None:
            self._nic.events.put((AsyncEvent.QP_LAST_WQE_REACHED, self.handle))
        self.on_break()

    def to_error(self) -> None:
        # Some NICs make these flush entries while they are polled, and raise no event for them.
        self._is_quiet = True
        self.break_down()
        self._is_quiet = False

    def destroy(self) -> None:
        self.to_error()
        for link in self.links:
            link.close()
        self._nic.manual.forget(self)
        del self._nic.qps[self.qp_num]
        self._nic.locked.refund(self._charged)
        for cq in {self._send_cq, self._recv_cq}:
            cq.qps.discard(self)
            # As on mlx5, its unpolled completions go with it, and free their slots unseen.
            for completion, slots, freed in cq.entries:
                slots.free += freed * (completion[5] == self.qp_num)
            cq.entries = deque(entry for entry in cq.entries if entry[0][5] != self.qp_num)
            cq.has_advanced = True  # a NIC that leaves them has them polled, and skipped
            if cq.is_armed and Quirk.EVENT_AT_DESTROY in self.behaviour.quirks:
                cq.fire()
        if self.srq is not None:
            self.srq.users -= 1
            # These were only delayed. A NIC writes them before it reports the last WQE.
            for cq, entry in self._withheld:
                if entry[1] is self.srq.slots:
                    cq.add(entry)
        self._withheld.clear()
