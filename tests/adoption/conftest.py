"""A pyverbs program for aiordma to borrow from. pyverbs is imported only when a test runs."""

import enum
import functools
import importlib
import importlib.util
import os

import pytest

MODULES = ("addr", "cq", "device", "mr", "pd", "qp", "srq", "wr")
ANY_ACCESS = 0b1111
GID_INDEX = 1


class Program:
    """Has pyverbs' classes and constants as attributes, and makes things with them."""

    def __init__(self):
        renamed = importlib.util.find_spec("pyverbs.libibverbs_enums")
        for name in ("libibverbs_enums" if renamed else "enums", *MODULES):
            module = vars(importlib.import_module(f"pyverbs.{name}"))
            for key, value in module.items():
                if isinstance(value, enum.EnumType):  # with Cython 3.1, the only place for them
                    vars(self).update(value.__members__)
                elif key[0].isupper():
                    setattr(self, key, value)
        self.context = self.Context(name=os.environ["AIORDMA_DEVICE"])
        self.pd = self.PD(self.context)
        self.channel = self.CompChannel(self.context)
        self.mr = self.MR(self.pd, 4096, ANY_ACCESS)

    @staticmethod
    @functools.cache
    def subclass(base, **attributes):
        """Kept for good: pyverbs crashes if an object and its class are collected together."""
        return type(base.__name__, (base,), attributes)

    def cq(self, size=512):
        return self.CQ(self.context, size, None, self.channel)

    def qp(self, send_cq=None, recv_cq=None, *, depth=64, **init):
        """One in the INIT state."""
        send_cq = send_cq or self.cq()
        init = {"qp_type": self.IBV_QPT_RC, "sq_sig_all": 0, **init}
        init.update(scq=send_cq, rcq=recv_cq or send_cq, cap=self.QPCap(depth, depth, 2, 2, 64))
        attr = self.QPAttr()
        attr.qp_access_flags = ANY_ACCESS
        if "send_ops_flags" in init:
            mask = self.IBV_QP_INIT_ATTR_PD | self.IBV_QP_INIT_ATTR_SEND_OPS_FLAGS
            return self.QPEx(
                self.context, self.QPInitAttrEx(pd=self.pd, comp_mask=mask, **init), attr
            )
        return self.QP(self.pd, self.QPInitAttr(**init), attr)

    def connect(self, a, b):
        route = self.GlobalRoute(dgid=self.context.query_gid(1, GID_INDEX), sgid_index=GID_INDEX)
        for qp, peer in ((a, b), (b, a)):
            attr = self.QPAttr()
            attr.ah_attr = self.AHAttr(is_global=1, gr=route)
            attr.dest_qp_num, attr.qp_access_flags = peer.qp_num, ANY_ACCESS
            attr.timeout, attr.retry_cnt, attr.rnr_retry, attr.min_rnr_timer = 17, 7, 7, 12
            attr.max_rd_atomic = attr.max_dest_rd_atomic = 16
            qp.to_rts(attr)
        return a, b

    def pair(self, *cqs):
        return self.connect(self.qp(*cqs), self.qp(*cqs))

    def post_recv(self, qp, wr_id):
        qp.post_recv(self.RecvWR(wr_id, 1, [self.SGE(self.mr.buf + 2048, 64, self.mr.lkey)]))

    def post_send(self, qp, wr_id, data=b"ping"):
        self.mr.write(data, len(data))
        part = self.SGE(self.mr.buf, len(data), self.mr.lkey)
        qp.post_send(self.SendWR(wr_id, num_sge=1, sg=[part]))

    def received(self, nbytes):
        return self.mr.read(nbytes, 2048)

    def spin(self, cq, count):
        """As the program did before it knew of aiordma."""
        entries = []
        while len(entries) < count:
            entries += cq.poll(1)[1]
        return entries

    def state(self, qp):
        return qp.query(self.IBV_QP_STATE)[0].qp_state


@pytest.fixture
def program():
    program = Program()
    yield program
    # This hangs if an event is unacknowledged, and raises if anything of ours is left on the PD.
    program.context.close()
