"""One `pull` or `push` over rails: from two layouts to a `Transfer`, and waiting for it."""

from array import array
from collections.abc import Sequence
from dataclasses import replace

from ..._core import RegionSet
from ..._engine import Slicer, WaitQueue
from ..._errors import RdmaError
from .._description import Description
from .._layout import Home, Layout
from .._plan import places_in, plan
from .bond import Bond
from .pipe_rail import PipeRail
from .schedule import Part, Rail, Slice, Transfer
from .wire import LEASE

_UNKNOWN = Home(False, bytes(256))


class _Side:
    """One end's tensors, with a table of keys for each device.

    Attributes:
        layout: Its keys are indices into those tables, and equal where the real ones are.
        columns: Each device's place among them, by its id.
    """

    def __init__(self, layout: Layout, keys: Sequence[int]) -> None:
        count = len(layout.names)
        self.columns = {device: column for column, device in enumerate(layout.devices)}
        tables = memoryview(array("I", keys))
        self.tables = [tables[n * count : (n + 1) * count].tobytes() for n in self.columns.values()]
        place_of_key = dict(zip(keys[:count], range(count), strict=True))
        indices = list(map(place_of_key.__getitem__, keys[:count]))
        self.layout = replace(layout, lkeys=indices, rkeys=indices)

    def home(self, place: int) -> Home:
        return self.layout.homes[self.layout.home_of[place]] if self.layout.home_of else _UNKNOWN


class _Tensors(Part):
    def __init__(
        self,
        slicer: Slicer,
        regions: Sequence[RegionSet],
        sides: tuple[_Side, _Side],
        homes: tuple[Home, Home],
    ) -> None:
        super().__init__(slicer.nbytes, homes[0].is_gpu or homes[1].is_gpu)
        self._slicer, self._regions, self._homes = slicer, regions, homes
        self._mine, self._theirs = sides

    def distance(self, rail: Rail) -> int | None:
        here = self._mine.columns.get(rail.device_id)
        there = self._theirs.columns.get(rail.their_device_id)
        if here is None or there is None:
            return None
        return self._homes[0].distances[here] + self._homes[1].distances[there]

    def post(self, piece: Slice, most: int) -> int:
        rail, mine, theirs = piece.rail, self._mine, self._theirs
        assert isinstance(rail, PipeRail)
        here = mine.columns[rail.device_id]
        return self._slicer.post(
            rail.link,
            piece.transfer.is_push,
            self._regions[here],
            mine.tables[here],
            theirs.tables[theirs.columns[rail.their_device_id]],
            piece.start,
            most,
            piece.on_done,
        )


async def move(
    bond: Bond, regions: Sequence[RegionSet], mine: Layout, theirs: Description, *, is_pull: bool
) -> None:
    """See `TensorSet.pull`. `regions` has an entry for each of the layout's devices."""
    bond.check_usable()
    lease = _checked_lease(bond, theirs.lease)
    if not {region.device for region in regions} & {nic.last_device for nic in bond.nics}:
        raise ValueError("the set belongs to other Devices. Register it on rails.devices")
    if not set(theirs.layout.devices) & set(bond.session.their_devices.values()):
        raise ValueError(
            "the peer's set is not on the devices of these rails. "
            "The peer must register it on its rails.devices"
        )
    parts = await _parts(bond, regions, mine, theirs.layout, is_pull)
    scheduler, changes = bond.session.scheduler, bond.runtime.wait_queue()
    await bond.wait_for(lambda: not scheduler.stragglers)
    transfer = Transfer(parts, not is_pull, lease, changes.wake_all)
    scheduler.start(transfer)
    try:
        await changes.until(lambda: transfer.is_over)
    except (GeneratorExit, KeyboardInterrupt, SystemExit):
        await _give_up(bond, transfer, None)
        raise
    except BaseException:
        await _give_up(bond, transfer, changes)
        raise
    if transfer.error is not None:
        raise transfer.error


def _checked_lease(bond: Bond, lease: bytes | None) -> tuple[int, int] | None:
    if lease is None:
        return None
    lender, slot, serial = LEASE.unpack(lease)
    if lender != bond.their_lender_id:
        raise ValueError(
            "this memory was lent on another connection, or by this end. "
            "Only the peer that it was lent to can use it, on that connection"
        )
    return slot, serial


async def _parts(
    bond: Bond, regions: Sequence[RegionSet], mine: Layout, theirs: Layout, is_pull: bool
) -> list[Part]:
    sides = here, there = _Side(mine, mine.lkeys), _Side(theirs, theirs.rkeys)
    groups = [((_UNKNOWN, _UNKNOWN), here.layout, there.layout)]
    if mine.home_of or theirs.home_of:
        names: dict[tuple[Home, Home], list[str]] = {}
        for place, their_place in enumerate(places_in(theirs, mine)):
            homes = here.home(place), there.home(their_place)
            names.setdefault(homes, []).append(mine.names[place])
        groups = [
            (homes, here.layout.subset(some), there.layout.subset(some))
            for homes, some in names.items()
        ]
    parts: list[Part] = []
    for homes, local, remote in groups:
        strided = await plan(bond.runtime.reactor, regions[0], local, remote, None, is_pull=is_pull)
        parts.append(_Tensors(Slicer(strided), regions, sides, homes))
    return parts


async def _give_up(bond: Bond, transfer: Transfer, changes: WaitQueue | None) -> None:
    """Take the caller's memory back from the NICs. With no `changes`, it does not suspend."""
    if bond.runtime.reactor.forked:
        return
    bond.session.scheduler.stop(transfer, RdmaError("the transfer was cancelled"))
    timer = bond.runtime.loop.call_later(
        bond.cancel_grace, bond.poll
    )  # the loop may have been busy
    try:
        if changes is not None:
            await changes.until(lambda: transfer.is_over, seconds=bond.cancel_grace, shield=True)
    finally:
        timer.cancel()
        if transfer.posted:
            bond.abort_rails(
                lambda rail: any(piece.transfer is transfer for piece in rail.posted),
                "it was aborted, as the only way to take a cancelled transfer's memory back from "
                "the NIC. It is slow or gone; if it is slow, raise cancel_grace",
            )
