"""The soft device: a NIC in Python, with verbs' semantics, that runs on the loop and talks TCP.

It is as strict as the strictest hardware, and can be as odd as the oddest: see `quirks`.
It can also act as one particular NIC: see `profiles`.
"""

from collections.abc import Callable

from ..._loops import Loop
from ..interface import CmChannel, Context
from .cm import SoftCmChannel
from .nic import SoftContext
from .profiles import PROFILES, Profile


class SoftDriver:
    routes_loopback = True
    blocks = False

    def __init__(self, profile: Profile) -> None:
        self._profile = profile

    def nic_names(self) -> list[str]:
        return [self._profile.name]

    def open(self, name: str, loop: Loop | None) -> Context:
        return SoftContext(self._profile, loop)

    def create_cm_channel(self, loop: Loop) -> CmChannel:
        return SoftCmChannel(self._profile, loop)

    def watch_removals(self, loop: Loop, on_removal: Callable[[str], object]) -> None:
        """Its removal is an asynchronous event, as a hardware NIC's is."""


drivers = {name: SoftDriver(profile) for name, profile in PROFILES.items()}
