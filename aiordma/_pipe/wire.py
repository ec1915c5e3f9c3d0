"""The frames of the message protocol. docs/protocol.md specifies them."""

import enum
import struct
from typing import NamedTuple

# A frame is one RDMA send: its kind, the credits that it returns, and a body.
HEADER_BYTES = 2

# Each of these costs a credit.
WHOLE = 1
BEGIN = 2
PART = 3
OFFER = 4
WITHDRAW = 5
# These use the reserved slots; beside each, how many can be on their way at once.
CREDIT = 6  # 2, since each returns half the window or more
RELEASE = 7  # MAX_OFFERS
PING = 8  # 1
PONG = 9  # 1
CLOSE = 10  # 1
HELLO = 11  # 1
PROOF = 12  # 1
REFUSE = 13  # 1
WIDEN = 14  # 1
RECALL = 15  # 1
RETURNED = 16  # 1

MAX_OFFERS = 4
RESERVED_SLOTS = 16
SIZE = struct.Struct("!Q")
FRAME_SIZE = struct.Struct("!I")

# The least that a peer may announce, and what we do.
MIN_WINDOW = 4
MIN_SLOT_BYTES = 256
WINDOW = 48
SLOT_BYTES = 2048  # a frame above this size is wide, and is sent only if there is memory for it


class Feature(enum.IntFlag):
    """What an end announces in its HELLO. A feature is used only if both ends have it."""

    NONE = 0
    WIDE_FRAMES = 1 << 0
    TENSORS = 1 << 1
    LEASES = 1 << 2
    RPC_PIECES = 1 << 3
    RPC_SERVICES = 1 << 4


ALL_FEATURES = Feature(sum(Feature))


class RecvLimits(NamedTuple):
    """What one end is able to receive."""

    window: int
    slot_bytes: int
    max_size: int
    features: Feature = Feature.NONE


class Violation(Exception):
    """The peer broke the protocol. The text completes "the peer ...", and never quotes it."""


def too_large(size: int | str, max_size: int) -> ValueError:
    return ValueError(
        f"a message of {size} bytes is past the peer's max_size of {max_size}. "
        "Raise that, or send less at a time."
    )
