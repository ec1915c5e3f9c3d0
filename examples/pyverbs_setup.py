"""What the three pyverbs examples start from: two connected QPs, made with pyverbs alone."""

import os
from contextlib import contextmanager

from pyverbs.addr import AHAttr, GlobalRoute
from pyverbs.cq import CQ, CompChannel
from pyverbs.device import Context, get_device_list
from pyverbs.mr import MR
from pyverbs.pd import PD
from pyverbs.qp import QP, QPAttr, QPCap, QPInitAttr

PORT = 1
GID_INDEX = int(os.environ.get("GID_INDEX", 1))  # on Soft-RoCE, 1 is the IPv4 address
# As numbers, since the names have moved between versions of pyverbs.
IBV_QPT_RC = 2
ACCESS = 1 | 2 | 4  # local write, remote write, remote read


def connect(context, qp, peer):
    attr = QPAttr(port_num=PORT)
    route = GlobalRoute(dgid=context.query_gid(PORT, GID_INDEX), sgid_index=GID_INDEX)
    attr.ah_attr = AHAttr(dlid=context.query_port(PORT).lid, is_global=1, port_num=PORT, gr=route)
    attr.dest_qp_num = peer.qp_num
    attr.qp_access_flags = ACCESS
    attr.timeout, attr.retry_cnt, attr.rnr_retry, attr.min_rnr_timer = 17, 7, 7, 12
    attr.max_rd_atomic = attr.max_dest_rd_atomic = 1
    qp.to_rts(attr)


@contextmanager
def pyverbs_objects():
    """A CQ, two QPs on it, and an MR."""
    with Context(name=get_device_list()[0].name.decode()) as context:
        pd = PD(context)
        cq = CQ(context, 64, None, CompChannel(context))  # adoption needs the channel
        init = QPInitAttr(qp_type=IBV_QPT_RC, scq=cq, rcq=cq, cap=QPCap(16, 16))
        client, server = QP(pd, init), QP(pd, init)
        connect(context, client, server)
        connect(context, server, client)
        yield cq, client, server, MR(pd, 4096, ACCESS)
