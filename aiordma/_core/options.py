"""A QP's options, checked once."""

import bisect
import math
from dataclasses import dataclass, fields
from typing import Any, Self, TypedDict

from .._arguments import byte_count, duration, whole_number
from .._drivers import RNR_DELAYS, Capabilities, PathParams
from .cq import CQ, state_of
from .domain import Domain
from .srq import SRQ, srq_state_of

MAX_DEPTH = 1 << 16


class TransportOptions(TypedDict, total=False):
    """The options that every layer takes for its QPs. `QPOptions` explains them."""

    send_depth: int
    cq: CQ | None
    busy_poll: float
    cancel_grace: float
    ack_timeout: float
    retries: int
    rnr_delay: float
    rnr_retries: int
    outstanding_reads: int
    traffic_class: int
    service_level: int


class QPOptions(TransportOptions, total=False):
    """The keywords that `connect`, `listen` and `Device.create_qp` take for their QPs.

    Attributes:
        send_depth: Requests in flight (128). Beyond that, callers wait in order.
        recv_depth: Receives posted (32). With `srq`, the most messages that may be unread (its
            `depth`); one more fails the QP.
        recv_size: The largest message that `recv` takes (4096). None: you call `post_recv`.
        srq: An SRQ to take receives from, on the same device. It decides `recv_size`.
        cq: A CQ to share, on the same device. By default the QP has its own, or one of its SRQ's.
        busy_poll: The longest to go on polling after a completion before sleeping (0.001 seconds).
            It shrinks by itself under sparse traffic. 0 is off.
        cancel_grace: Seconds that a cancellation or a close waits for the NIC (1).
        ack_timeout: Seconds before a packet is sent again (0.5), rounded up to 4.096 µs * 2**n.
        retries: How often it is sent again, 0 to 7 (6). Soft-RoCE takes 7 as for ever.
        rnr_delay: Seconds that a peer waits when we have no receive posted (0.00064).
        rnr_retries: How often we try a peer that has none, 0 to 7 (7, which is for ever).
        outstanding_reads: Reads and atomics in flight each way (16), if the NICs allow.
        traffic_class: The IP traffic class on RoCE: DSCP times 4 (0).
        service_level: The InfiniBand service level, 0 to 15 (0).
    """

    recv_depth: int
    recv_size: int | str | None
    srq: SRQ | None


@dataclass(kw_only=True, slots=True)
class QPSettings:
    """`QPOptions`, checked and with their defaults."""

    send_depth: int = 128
    recv_depth: int = 32
    recv_size: int | None = 4096
    srq: SRQ | None = None
    cq: CQ | None = None
    busy_poll: float = 0.001
    cancel_grace: float = 1.0
    ack_timeout: float = 0.5
    retries: int = 6
    rnr_delay: float = 640e-6
    rnr_retries: int = 7
    outstanding_reads: int = 16
    traffic_class: int = 0
    service_level: int = 0

    @classmethod
    def of(cls, options: Any) -> Self:
        known = [field.name for field in fields(cls)]
        for name in options:
            if name not in known:
                raise TypeError(f"unknown option {name!r}; a QP's are {', '.join(known)}")
        if isinstance(srq := options.get("srq"), SRQ):
            options = {"recv_depth": srq.depth, "recv_size": srq.recv_size, **options}
        return cls(**options)

    def __post_init__(self) -> None:
        for name, lowest, highest in (
            ("send_depth", 1, MAX_DEPTH),
            ("recv_depth", 1, MAX_DEPTH),
            ("retries", 0, 7),
            ("rnr_retries", 0, 7),
            ("outstanding_reads", 1, 254),
            ("traffic_class", 0, 255),
            ("service_level", 0, 15),
        ):
            setattr(self, name, whole_number(name, getattr(self, name), lowest, highest))
        if self.recv_size is not None:
            self.recv_size = byte_count("recv_size", self.recv_size, 0, 1 << 30)
        self.busy_poll = duration("busy_poll", self.busy_poll)
        self.cancel_grace = duration("cancel_grace", self.cancel_grace)
        self.ack_timeout = duration("ack_timeout", self.ack_timeout, 8000)
        self.rnr_delay = duration("rnr_delay", self.rnr_delay, 0.49)
        if not isinstance(self.cq, CQ | None):
            raise TypeError(f"cq must be a CQ, not {type(self.cq).__name__}")
        if not isinstance(self.srq, SRQ | None):
            raise TypeError(f"srq must be an SRQ, not {type(self.srq).__name__}")
        if self.srq is not None and self.recv_size != self.srq.recv_size:
            raise ValueError(
                f"recv_size is {self.recv_size}, and the SRQ's is {self.srq.recv_size}. "
                "Leave it out here, and give it to create_srq"
            )

    @property
    def own_receives(self) -> int:
        """The depth of the QP's own receive queue."""
        return self.recv_depth if self.srq is None else 0

    def check_queues(self, domain: Domain) -> None:
        """Raise unless a QP on `domain` can use the SRQ and the CQ."""
        srq = None if self.srq is None else srq_state_of(self.srq)
        if srq is not None:
            srq.check_usable(domain)
        if self.cq is not None:
            state_of(self.cq).check_room(domain, self.send_depth + self.own_receives, srq)

    def path_params(self, capabilities: Capabilities, mtu: int) -> PathParams:
        return PathParams(
            mtu=mtu,
            ack_timeout=math.ceil(math.log2(max(self.ack_timeout / 4.096e-6, 2))),
            retries=self.retries,
            rnr_delay=1 + bisect.bisect_left(RNR_DELAYS, self.rnr_delay),
            rnr_retries=self.rnr_retries,
            reads_out=min(self.outstanding_reads, capabilities.reads_out),
            reads_in=min(self.outstanding_reads, capabilities.reads_in),
            traffic_class=self.traffic_class,
            service_level=self.service_level,
        )
