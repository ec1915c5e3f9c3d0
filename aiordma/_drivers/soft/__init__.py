"""The soft device: a NIC in Python, with verbs' semantics, that runs on the loop and talks TCP.

It is as strict as the strictest hardware, and can be as odd as the oddest: see `quirks`.
"""

from collections.abc import Callable

from ..._loops import Loop
from ..interface import CmChannel, Context
from .cm import SoftCmChannel
from .nic import SoftContext


class SoftDriver:
    routes_loopback = True
    blocks = False

    def nic_names(self) -> list[str]:
        return ["soft"]

    def open(self, name: str, loop: Loop | None) -> Context:
        return SoftContext(loop)

    def create_cm_channel(self, loop: Loop) -> CmChannel:
        return SoftCmChannel(loop)

    def watch_removals(self, loop: Loop, on_removal: Callable[[str], object]) -> None:
        """Its removal is an asynchronous event, as a hardware NIC's is."""


driver = SoftDriver()
