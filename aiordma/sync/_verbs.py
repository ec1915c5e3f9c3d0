"""Devices, QPs and memory."""

from typing import Any

from .. import _cm, _core, _engine
from ._proxy import Closable, Iterating, Proxy, blocking, call


class Device(Closable, of=_core.Device):
    pass


class CQ(Closable, of=_core.CQ):
    pass


class SRQ(Closable, of=_core.SRQ):
    pass


class QP(Closable, of=_core.QP):
    pass


class DatagramQP(Iterating, of=_core.DatagramQP):
    pass


class MulticastGroup(Closable, of=_core.MulticastGroup):
    pass


class Listener(Iterating, of=_cm.Listener):
    pass


class Region(Closable, _engine.RegionSlice, of=_core.Region):
    # It is also a slice of all of its target, so it works inside lists, pairs and RPC values.

    def __init__(self, target: _core.Region) -> None:
        Closable.__init__(self, target)
        _engine.point_slice_at(self, target)


class Pending(Proxy, of=_engine.Pending):
    def wait(self) -> _engine.Completion:
        """What awaiting it does: block until the work has ended. Ctrl-C ends only the wait."""

        async def wait() -> Any:
            return await self._target

        completion: _engine.Completion = call(wait)
        return completion


open_device = blocking(_core.open_device, Device)
connect = blocking(_cm.connect, QP)
listen = blocking(_cm.listen, Listener)
