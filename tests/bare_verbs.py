"""Soft QPs with no engine above them, for tests that play a C program."""

import mmap
import select
from contextlib import asynccontextmanager

from helpers import until
from inside import nic_of

from aiordma._core import QPSettings
from aiordma._drivers.interface import Capacity, Route
from aiordma._engine import address_of

WRITE, SEND, FETCH_ADD = 0, 2, 6
RECV = 128


class BareEnd:
    def __init__(self, nic):
        self.nic = nic
        self.channel = nic.create_channel()
        self.cq = nic.create_cq(8, self.channel)
        self.pd = nic.alloc_pd()
        self.memory = memoryview(mmap.mmap(-1, 4096))
        self.mr = self.pd.register(address_of(self.memory), 4096, 15)
        self.sges = [(self.mr.addr, 8, self.mr.lkey)]
        self.qp = self.pd.create_qp(self.cq, self.cq, Capacity(2, 16, 1, 1, 0), 1)

    def connect(self, other):
        route = Route(
            port=1,
            gid_index=0,
            psn=0,
            remote_qp_num=other.qp.qp_num,
            remote_psn=0,
            remote_lid=self.nic.manual_lid(1),
            remote_gid=self.nic.query_gids(1)[0].raw,
        )
        self.qp.connect(route, QPSettings().path_params(self.nic.capabilities, 4096))

    def post(self, opcode, peer=None, signaled=True):
        target = (peer.mr.addr, peer.mr.rkey, 0, 0) if peer else (0, 0, 0, 0)
        self.qp.post_send(1, opcode, 2 * signaled, self.sges, 0, target)

    async def arrival_from(self, sender):
        """Returns in the loop turn after the entry is written."""
        entries = len(self.cq.entries)
        self.qp.post_recv(2, self.sges)
        await until(lambda: sender.cq.poll(8) or sender.qp._send_slots.free)
        sender.post(SEND)
        await until(lambda: len(self.cq.entries) > entries)

    def take_events(self):
        count = 0
        while self.channel.get_event() is not None:
            self.cq.ack_event()
            count += 1
        return count

    def is_stranded(self):
        """An entry waits, and nothing will wake a program that sleeps on the fd."""
        return bool(self.cq.entries) and not select.select([self.channel.fd], [], [], 0)[0]

    def destroy_qp(self):
        if self.cq.qps:
            self.qp.destroy()

    def cq_destroy_would_hang(self):
        try:
            self.cq.destroy()
        except OSError:
            return "unacked" in self.nic.would_have_hung.pop()
        return False


@asynccontextmanager
async def bare_pair(device):
    a, b = BareEnd(nic_of(device)), BareEnd(nic_of(device))
    try:
        a.connect(b)
        b.connect(a)
        await until(lambda: a.qp.requester.link.sources and b.qp.requester.link.sources)
        yield a, b
    finally:
        for end in (a, b):
            end.destroy_qp()
            end.mr.destroy()
            end.channel.destroy()
