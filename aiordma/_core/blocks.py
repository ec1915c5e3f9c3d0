"""Growing a Device's pool of blocks for wide frames."""

import functools

from .._engine import BLOCK_BYTES, BlockPool
from .._errors import RdmaError
from .._runtime import Lane
from .pins import Pin, Pins, microseconds_to_pin, whole_pages

BLOCKS_PER_SLAB = 32


class BlockSupply:
    """Registers more blocks when `pool` runs short, while the process's budget lasts.

    The pool never shrinks, and ends with its Device.
    """

    def __init__(self, pins: Pins) -> None:
        self.pool = BlockPool(self._grow_soon)
        self.slabs: list[Pin] = []
        self._pins = pins
        self._is_destroyed = False

    def destroy(self) -> None:
        self._is_destroyed = True
        self.pool.close()
        while self.slabs:
            self.slabs.pop().handle.destroy()

    def _grow_soon(self, count: int) -> None:
        self._pins.workers.reactor.loop.call_soon(functools.partial(self._grow, count))

    def _grow(self, count: int) -> None:
        if self._is_destroyed:
            return
        nbytes = max(count, BLOCKS_PER_SLAB) * BLOCK_BYTES
        if self._pins.workers.lane_for_pins(microseconds_to_pin(1, nbytes)) is not Lane.INLINE:
            self._grow_soon(count)  # this turn of the loop has pinned enough
            return
        try:
            slab = memoryview(whole_pages(nbytes))
            pin = self._pins.for_blocks_now(slab)
        except RdmaError:  # the connections go on with narrow frames
            return
        if pin is not None:
            self.slabs.append(pin)
            self.pool.add(slab, pin.lkeys[0])
