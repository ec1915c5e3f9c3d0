"""What a careful programmer writes with pyverbs and asyncio.

Requests are built once, small data goes inline, polls and acks are batched, and no task or lock
stands between a completion and its future. It has no limits and no cancellation to pay for.
"""

import asyncio
import os
from collections import deque
from typing import Any

from pyverbs.addr import GID, AHAttr, GlobalRoute
from pyverbs.cq import CQ, CompChannel
from pyverbs.device import Context
from pyverbs.mr import MR
from pyverbs.pd import PD
from pyverbs.qp import QP, QPAttr, QPCap, QPInitAttr
from pyverbs.wr import SGE, RecvWR, SendWR

from . import IN_FLIGHT, SMALL, Run, Setup, check, in_flight

# From verbs.h: pyverbs has renamed its enum modules between releases.
QPT_RC, WR_RDMA_WRITE, WR_SEND, SIGNALED_INLINE, LOCAL_AND_REMOTE_WRITE = 2, 0, 2, 2 | 8, 1 | 2
SIZE = len(SMALL)
DEPTH = 2 * IN_FLIGHT
RECV = 1  # a wr_id; sends have 0


def _open_fds() -> set[int]:
    return {int(fd) for fd in os.listdir("/proc/self/fd") if os.path.lexists(f"/proc/self/fd/{fd}")}


class Connection:
    def __init__(self, setup: Setup) -> None:
        self.loop = asyncio.get_running_loop()
        self.context = Context(name=setup.device)
        before = _open_fds()
        self.channel = CompChannel(self.context)
        [fd] = _open_fds() - before  # pyverbs tells it only from v57 on
        self.cq = CQ(self.context, 2 * DEPTH, None, self.channel, 0)
        self.pd = PD(self.context)
        self.outbox, self.inbox = (MR(self.pd, SIZE, LOCAL_AND_REMOTE_WRITE) for _ in range(2))
        capacity = QPCap(max_send_wr=DEPTH, max_recv_wr=DEPTH, max_inline_data=SIZE)
        self.qp = QP(self.pd, QPInitAttr(QPT_RC, scq=self.cq, rcq=self.cq, cap=capacity))

        # A ping-pong has one message under way, so one buffer serves every receive.
        self.recv_wr = RecvWR(RECV, 1, [SGE(self.inbox.buf, SIZE, self.inbox.lkey)])
        self.send_wr, self.write_wr = (
            SendWR(
                opcode=opcode,
                num_sge=1,
                sg=[SGE(self.outbox.buf, SIZE, self.outbox.lkey)],
                send_flags=SIGNALED_INLINE,
            )
            for opcode in (WR_SEND, WR_RDMA_WRITE)
        )
        self.sending: deque[asyncio.Future[None]] = deque()  # they complete in order
        self.received: deque[bytes] = deque()
        self.receiver: asyncio.Future[None] | None = None
        self.unacked = 0
        self._connect(setup)
        self.cq.req_notify()
        self.loop.add_reader(fd, self._on_event)

    def _connect(self, setup: Setup) -> None:
        gid = self.context.query_gid(1, setup.gid_index).gid
        gid, qp_num, rkey, addr = setup.swap([gid, self.qp.qp_num, self.inbox.rkey, self.inbox.buf])
        self.write_wr.set_wr_rdma(rkey, addr)
        attr = QPAttr()
        route = GlobalRoute(dgid=GID(gid), sgid_index=setup.gid_index)
        attr.ah_attr = AHAttr(port_num=1, is_global=1, gr=route)
        attr.dest_qp_num = qp_num
        attr.path_mtu = self.context.query_port(1).active_mtu
        attr.qp_access_flags = LOCAL_AND_REMOTE_WRITE
        attr.timeout, attr.retry_cnt, attr.rnr_retry, attr.min_rnr_timer = 17, 7, 7, 12
        self.qp.to_rts(attr)
        for _ in range(DEPTH):
            self.qp.post_recv(self.recv_wr)
        setup.swap()

    def _on_event(self) -> None:
        self.channel.get_cq_event(self.cq)
        self.unacked += 1
        if self.unacked == 64:
            self.cq.ack_events(self.unacked)
            self.unacked = 0
        self.cq.req_notify()
        while True:
            count, completions = self.cq.poll(32)
            for completion in completions:
                self._dispatch(completion)
            if count < 32:
                return

    def _dispatch(self, completion: Any) -> None:
        if completion.status:
            raise SystemExit(f"a completion has status {completion.status}")
        if completion.wr_id != RECV:
            self.sending.popleft().set_result(None)
            return
        self.received.append(self.inbox.read(completion.byte_len, 0))
        self.qp.post_recv(self.recv_wr)
        if self.receiver is not None:
            self.receiver.set_result(None)
            self.receiver = None

    def post(self, request: Any) -> "asyncio.Future[None]":
        self.qp.post_send(request)
        self.sending.append(future := self.loop.create_future())
        return future

    def send(self, data: bytes) -> "asyncio.Future[None]":
        self.outbox.write(data, SIZE)
        return self.post(self.send_wr)

    async def recv(self) -> bytes:
        if not self.received:
            self.receiver = self.loop.create_future()
            await self.receiver
        return self.received.popleft()


async def server(setup: Setup) -> None:
    connection = Connection(setup)
    while True:
        await connection.send(await connection.recv())


async def client(setup: Setup) -> dict[str, Run]:
    connection = Connection(setup)

    async def round_trip(count: int) -> None:
        for _ in range(count):
            await connection.send(SMALL)
            echo = await connection.recv()
        check(echo)

    async def writes(count: int) -> None:
        for _ in range(count):
            await connection.post(connection.write_wr)

    return {"round-trip": round_trip, "small-write": in_flight(writes)}
