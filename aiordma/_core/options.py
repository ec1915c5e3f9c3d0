"""A QP's options, checked once."""

import bisect
import math
import operator
import socket
from dataclasses import dataclass, fields
from datetime import timedelta
from typing import Any, TypedDict

from .._drivers.interface import RNR_DELAYS, Capabilities, PathParams
from .cq import CQ

MAX_DEPTH = 1 << 16
FOR_EVER = 1e9  # seconds: 31 years, which every loop's timers can hold

Port = int | str | None


class QPOptions(TypedDict, total=False):
    """The keywords that `connect`, `listen` and `Device.create_qp` take for their QPs.

    Attributes:
        send_depth: Requests in flight (128). Beyond that, callers wait in order.
        recv_depth: Receives posted (32).
        recv_size: The largest message that `recv` takes (4096). None: you call `post_recv`.
        cq: A CQ to share, on the same device. By default the QP has its own.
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

    send_depth: int
    recv_depth: int
    recv_size: int | str | None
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


def whole_number(name: str, value: Any, lowest: int, highest: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}") from None
    if not lowest <= number <= highest:
        raise ValueError(f"{name} must be from {lowest} to {highest}, not {number}")
    return number


def byte_count(name: str, value: int | str, lowest: int = 0, highest: int = (1 << 63) - 1) -> int:
    """A number of bytes, or text such as `64k` or `1MiB`; both count in powers of 1024."""
    if isinstance(value, str):
        import humanfriendly  # slow to import, and seldom needed

        try:
            value = humanfriendly.parse_size(value, binary=True)
        except humanfriendly.InvalidSize:
            raise ValueError(f"{name} must be a size such as 64k or 1MiB, not {value!r}") from None
    return whole_number(name, value, lowest, highest)


def port_number(port: Port, lowest: int) -> int:
    """A number, its digits, or a service's name. None is 0, which asks for any free port."""
    if isinstance(port, str):
        try:
            port = int(port) if port.strip().isdecimal() else socket.getservbyname(port, "tcp")
        except (OSError, ValueError):
            raise ValueError(f"port must be a number or a service's name, not {port!r}") from None
    if port is None and lowest:
        raise TypeError("port must be the listener's port, not None")
    return whole_number("port", 0 if port is None else port, lowest, 65535)


def duration(name: str, value: Any, longest: float = FOR_EVER) -> float:
    """Any real number of seconds, or a `timedelta`. Unless `longest` is given, infinity too."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    is_number = hasattr(value, "__float__") and not isinstance(value, bool | str | bytes)
    if not is_number or (hasattr(value, "dtype") and value.dtype.kind not in "iuf"):
        raise TypeError(f"{name} must be a number of seconds, not {type(value).__name__}")
    seconds = float(value)
    if not seconds >= 0:
        raise ValueError(f"{name} must be 0 seconds or more, not {value}")
    if longest < FOR_EVER and seconds > longest:
        raise ValueError(f"{name} must be from 0 to {longest:g} seconds, not {value}")
    return min(seconds, FOR_EVER)


def time_limit(name: str, value: Any) -> float | None:
    """As `duration`, or None for no limit."""
    return None if value is None else duration(name, value)


@dataclass(kw_only=True, slots=True)
class Settings:
    send_depth: int = 128
    recv_depth: int = 32
    recv_size: int | None = 4096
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
    def of(cls, options: Any) -> "Settings":
        known = [field.name for field in fields(cls)]
        for name in options:
            if name not in known:
                raise TypeError(f"unknown option {name!r}; a QP's are {', '.join(known)}")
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

    def transport(self, capabilities: Capabilities, mtu: int) -> PathParams:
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
