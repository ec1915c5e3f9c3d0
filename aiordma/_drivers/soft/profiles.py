"""The NICs that the soft device can act as. docs/soft-device.md has the same table."""

from dataclasses import dataclass
from typing import Literal

from ..interface import Capabilities
from .quirks import Quirk

MAX_QUEUE_DEPTH = 1 << 15
_GIB = 1 << 30


@dataclass(frozen=True, slots=True)
class Profile:
    """One NIC's limits and traps. What all of a transport's NICs do follows from `transport`."""

    name: str
    transport: Literal["infiniband", "roce", "iwarp"]
    inline: int
    sges: int
    read_sges: int
    max_message: int
    immediates: Literal["all", "write"]
    atomics: bool
    has_srqs: bool = True
    has_datagrams: bool = True
    quirks: frozenset[Quirk] = frozenset()
    must_poll_between_arms: bool = False

    @property
    def is_iwarp(self) -> bool:
        return self.transport == "iwarp"

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(
            transport=self.transport,
            send_immediates=self.immediates == "all",
            write_immediates=True,
            atomics=self.atomics,
            datagrams=self.has_datagrams and not self.is_iwarp,
            shared_receive_queues=self.has_srqs,
            dmabuf=False,
            ports=1,
            queue_depth=MAX_QUEUE_DEPTH,
            cq_size=1 << 20,
            sges=self.sges,
            read_sges=self.read_sges,
            reads_out=16,
            reads_in=16,
        )


# Where a NIC's firmware decides a limit, its row has plain `soft`'s; where its models differ, the
# least that a current one has. Most take less inline data than aiordma asks for at first.
# fmt: off
_TABLE = [
    #       name                transport     inline sges read max_message   imm      atomics
    Profile("soft",             "roce",       96,    4,   4,   _GIB,         "all",   True),
    Profile("soft:mlx5-ib",     "infiniband", 96,    30,  30,  _GIB,         "all",   True),
    Profile("soft:mlx5-roce",   "roce",       96,    30,  30,  _GIB,         "all",   True),
    Profile("soft:bnxt",        "roce",       96,    6,   6,   _GIB,         "all",   True,
            quirks=frozenset([Quirk.DEFERRED_ARM])),
    Profile("soft:irdma-iwarp", "iwarp",      101,   13,  13,  2 * _GIB - 1, "write", False,
            has_srqs=False),
    Profile("soft:cxgb4",       "iwarp",      280,   4,   1,   4 * _GIB - 1, "write", False),
    Profile("soft:mana",        "roce",       0,     4,   4,   _GIB,         "all",   False,
            has_srqs=False, has_datagrams=False, must_poll_between_arms=True),
]
# fmt: on
PROFILES = {profile.name: profile for profile in _TABLE}
NIC_PROFILES = [name for name in PROFILES if name != "soft"]
