"""A loop's rdma_cm channel, and its ids."""

from collections.abc import Callable
from contextlib import suppress
from typing import Self

from .._core import explained
from .._drivers import CmChannel, CmEvent, CmEventType, CmId, Driver
from .._runtime import Handle, Lane, Runtime

EVENTS_PER_TURN = 16

Handler = Callable[[CmEvent], object]


class _Rejecting:
    """An id whose client is rejected before it is destroyed."""

    def __init__(self, cm_id: CmId, private_data: bytes) -> None:
        self._cm_id, self._private_data = cm_id, private_data

    def destroy(self) -> None:
        with suppress(OSError):  # the client may have gone
            # On siw, a rejection with no data looks like a closed port. The client pads with zeros.
            self._cm_id.reject(self._private_data or b"\0")
        self._cm_id.destroy()


class Id:
    """An rdma_cm id, whose events go to `handler` until it is destroyed."""

    def __init__(self, dispatcher: "CmDispatcher") -> None:
        self.dispatcher = dispatcher
        self.handler: Handler = lambda _: None
        self.handle = Handle[CmId | _Rejecting](
            dispatcher.runtime.workers, dispatcher.lane, "an rdma_cm id", dispatcher.channel
        )
        self.raw: CmId
        dispatcher.users.add(self)

    def holding(self, cm_id: CmId) -> Self:
        self.raw = self.handle.target = cm_id
        self.dispatcher.ids[cm_id] = self
        return self

    def reject(self, private_data: bytes) -> None:
        if not self.handle.is_doomed:
            self.handle.holding(_Rejecting(self.raw, private_data))
        self.destroy()

    def destroy(self, lane: Lane | None = None) -> None:
        self.handle.destroy(lane)
        if hasattr(self, "raw"):
            self.dispatcher.ids.pop(self.raw, None)
        self.dispatcher.release(self)


class CmDispatcher:
    """Gives each event of a loop's rdma_cm channel to its id's handler. Closes with its last id.

    Attributes:
        lane: Where the driver's calls run.
        waiting_lane: Where those run that may wait for the peer.
    """

    def __init__(self, runtime: Runtime, driver: Driver, channel: Handle[CmChannel]) -> None:
        self.runtime = runtime
        self.driver = driver
        self.channel = channel
        self.lane = lane_of(driver)
        self.waiting_lane = Lane.WAITING if driver.blocks else Lane.INLINE
        self.ids: dict[CmId, Id] = {}
        self.users: set[Id] = set()  # also those that are being created
        runtime.loop.add_reader(channel.target.fd, self.read_events)
        # Watch for removals even with no connection: through librdmacm, a listener holds its
        # device open.
        self._removals = driver.watch_removals(runtime.loop, lambda _: None)
        runtime.shared[driver] = self

    def release(self, user: Id) -> None:
        if user not in self.users:
            return
        self.users.remove(user)
        if not self.users:
            del self.runtime.shared[self.driver]
            self.runtime.loop.remove_reader(self.channel.target.fd)
            self.channel.destroy()
            if self._removals is not None:
                self._removals.cancel()

    def read_events(self) -> None:
        # One at a time: an event fetched ahead could be for an id that an earlier one destroys.
        for _ in range(EVENTS_PER_TURN):
            if not self.users or (event := self.channel.target.get_event()) is None:
                return
            if (target := self.ids.get(event.listener or event.id)) is None:
                if event.listener is not None:  # a client of a listener that is being destroyed
                    Id(self).holding(event.id).destroy()
                continue
            nic = event.id.nic if event.type == CmEventType.DEVICE_REMOVAL else None
            if adapter := self.runtime.shared.get((self.driver, nic)):
                adapter.fail_as_removed()
            if not target.handle.is_doomed:
                target.handler(event)


def lane_of(driver: Driver) -> Lane:
    return Lane.CONTROL if driver.blocks else Lane.INLINE


async def new_id(runtime: Runtime, driver: Driver) -> Id:
    with explained("opening rdma_cm"):
        async with runtime.sharing():
            dispatcher: CmDispatcher | None = runtime.shared.get(driver)
            if dispatcher is None:
                channel = Handle[CmChannel](runtime.workers, lane_of(driver), "an rdma_cm channel")
                await channel.create(lambda: driver.create_cm_channel(runtime.loop))
                dispatcher = CmDispatcher(runtime, driver, channel)
            new = Id(dispatcher)
        try:
            raw = await new.handle.create(dispatcher.channel.target.create_id)
        except BaseException:
            new.destroy()
            raise
    assert not isinstance(raw, _Rejecting)
    return new.holding(raw)
