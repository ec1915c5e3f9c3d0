"""A connection's options, checked once."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from .._arguments import byte_count, time_limit
from .._core import QPOptions, TransportOptions
from .wire import ALL_FEATURES, RESERVED_SLOTS, SLOT_BYTES, WINDOW, Feature, RecvLimits

KEEPALIVE_SECONDS = 60.0
MAX_SIZE = 16 << 30
# benchmarks/threshold.py finds copying faster than pinning up to here, and about as fast at 1 MiB.
# It also fits in one window of wide frames.
COPY_LIMIT = 512 << 10
REGION_COPY_LIMIT = 128 << 10  # a readable region needs no pinning
NARROW_COPY_LIMIT = 48 << 10  # for a peer that never takes wide frames


class CopyLimits(NamedTuple):
    buffer: int
    region: int


class ConnectionOptions(TransportOptions, total=False):
    """The keywords that `connect` and `listen` take for their connections.

    Attributes:
        keepalive: Seconds within which a silent peer is found lost (60). Its loop may be blocked
            for two thirds of that. None turns it off.
        max_size: The largest message that this end takes (16 GiB). The peer is told.
        secret: A key that both ends must prove to have, before any message.
        copy_limit: The largest buffer that is sent by copying. The peer reads larger ones in place.

    The rest are as in `aiordma.QPOptions`.
    """

    keepalive: float | None
    max_size: int | str
    secret: bytes | str | None
    copy_limit: int | str


class MessageSettings:
    """`service` names the protocol that the messages carry; both ends must give the same.

    A peer whose `max_size` is below `least_size` cannot speak that protocol, and is refused.
    """

    def __init__(
        self, options: Mapping[str, Any], service: str = "messages", least_size: int = 0
    ) -> None:
        known = ConnectionOptions.__annotations__
        for name in options:
            if name not in known:
                raise TypeError(f"unknown option {name!r}; a connection's are {', '.join(known)}")
        rest: Any = dict(options)
        self.service = service
        self.least_size = least_size
        self.keepalive = time_limit("keepalive", rest.pop("keepalive", KEEPALIVE_SECONDS))
        if self.keepalive == 0:
            raise ValueError("keepalive must be more than 0 seconds; None turns it off")
        max_size = byte_count("max_size", rest.pop("max_size", MAX_SIZE), least_size)
        self.limits = RecvLimits(WINDOW, SLOT_BYTES, max_size, ALL_FEATURES)
        self.secret = _checked_secret(rest.pop("secret", None))
        self._copy_limit = None
        if "copy_limit" in rest:
            self._copy_limit = byte_count("copy_limit", rest.pop("copy_limit"))
        self.qp: QPOptions = rest | {"recv_depth": WINDOW + RESERVED_SLOTS, "recv_size": SLOT_BYTES}

    def copy_limits_for(self, theirs: RecvLimits) -> CopyLimits:
        if self._copy_limit is not None:
            return CopyLimits(self._copy_limit, self._copy_limit)
        if Feature.WIDE_FRAMES in theirs.features:
            return CopyLimits(COPY_LIMIT, REGION_COPY_LIMIT)
        return CopyLimits(NARROW_COPY_LIMIT, NARROW_COPY_LIMIT)


def _checked_secret(secret: object) -> bytes | None:
    if secret is None:
        return None
    if not isinstance(secret, bytes | str):
        raise TypeError(f"secret must be bytes or a string, not {type(secret).__name__}")
    if not secret:
        raise ValueError("secret is empty; give a key, or None for no authentication")
    return secret.encode() if isinstance(secret, str) else secret
