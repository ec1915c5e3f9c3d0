"""The inside of a `Device`: a protection domain on an adapter."""

import copy

from .._drivers import Pd
from .._engine import Link
from .._errors import RdmaError
from .._runtime import Handle
from .adapter import Adapter
from .blocks import BlockSupply
from .pins import Pins


class Domain:
    """A protection domain. Its QPs can use its regions, and no others.

    Attributes:
        links: Its QPs that have not been destroyed.
        error: Why it cannot be used any more; None while it can.
    """

    def __init__(self, adapter: Adapter, pd: Handle[Pd], pkey_index: int = 0) -> None:
        self.adapter = adapter
        self.runtime = adapter.runtime
        self.context = adapter.context
        self.capabilities = adapter.context.capabilities
        self.pd = pd
        self.pkey_index = pkey_index
        self.pins = Pins(adapter, pd, self.check_usable)
        self.blocks = BlockSupply(self.pins)
        self.links: dict[Link, None] = {}
        self.error: RdmaError | None = None
        self._is_destroyed = False

    def check_usable(self) -> None:
        self.runtime.reactor.check()
        if self.error is not None:
            raise copy.copy(self.error)

    def destroy(self, error: RdmaError) -> None:
        """Refuse further use with `error`, and deallocate the PD once its users are gone."""
        self.error = error
        if not self._is_destroyed:
            self._is_destroyed = True
            self.blocks.destroy()
            self.pins.destroy()
            self.pd.destroy()
            self.adapter.release(self)
