"""Creating a QP, with its CQ and its own buffers."""

from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

from .._drivers import Capacity, DriverCq, DriverQp, PortInfo
from .._engine import Link
from .._runtime import Handle, ownership_of
from .cq import create_cq, state_of
from .diagnosis import explained
from .domain import Domain
from .options import QPSettings
from .qp import QP, Pool
from .qp_control import QpControl

if TYPE_CHECKING:
    from .device import Device


async def create_qp(device: "Device", domain: Domain, settings: QPSettings, port: int) -> QP:
    domain.check_usable()
    deepest = domain.capabilities.queue_depth
    if max(settings.send_depth, settings.recv_depth) > deepest:
        raise ValueError(f"{device.name} allows queue depths up to {deepest}")
    entries = settings.send_depth + settings.recv_depth
    with ExitStack() as undo:
        cq = settings.cq
        if cq is None:
            cq = await create_cq(device, domain, entries)
            ownership_of(cq).give_to_library()
            undo.callback(cq.abort)
        state, link = state_of(cq), Link()
        state.check_room(domain, entries)
        state.reserve(link, entries)
        undo.callback(state.release, link)

        pool = Pool(domain, settings)
        undo.callback(pool.pin.handle.destroy)
        parents = domain.pd, state.handle, pool.pin.handle
        handle = Handle[DriverQp](domain.runtime.workers, domain.adapter.lane, "a QP", *parents)
        undo.callback(handle.destroy)
        port_info: list[PortInfo] = []

        def make() -> DriverQp:
            with explained(f"querying {device.name}"):
                port_info.append(domain.context.query_port(port))
            pool.pin.register()
            return _create_driver_qp(domain, state.handle.target, settings, port)

        with explained("creating a QP", domain.context):
            await handle.create(make)
        domain.check_usable()
        state.check_usable()
        undo.pop_all()
    control = QpControl(domain, link, handle, pool.pin, port_info[-1])
    qp = QP(device, control, settings, pool, send_cq=cq, recv_cq=cq)
    if settings.cq is None:
        ownership_of(qp).own(ownership_of(cq))
    return qp


def _create_driver_qp(domain: Domain, cq: DriverCq, settings: QPSettings, port: int) -> DriverQp:
    """No query tells how much inline data a NIC takes, so ask for less until it agrees."""
    sges = min(domain.capabilities.sges, 4)
    user_posts_receives = settings.recv_size is None

    def create(sges: int, inline: int) -> DriverQp:
        recv_sges = sges if user_posts_receives else 1
        capacity = Capacity(settings.send_depth, settings.recv_depth, sges, recv_sges, inline)
        pd = domain.pd.target
        return pd.create_qp(cq, cq, capacity, port, domain.pkey_index, user_posts_receives)

    for inline in (128, 64, 32, 0):
        with suppress(OSError):
            return create(sges, inline)
    return create(1, 0)
