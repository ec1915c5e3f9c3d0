"""Creating a QP, with its CQ and its own buffers."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from .._drivers import Capacity, DriverCq, DriverQp, PortInfo
from .._engine import Link
from .._runtime import Handle, ownership_of
from .cq import CQ, create_cq, state_of
from .departure import Departure
from .diagnosis import explained
from .domain import Domain
from .options import QPSettings
from .qp import QP, Pool
from .qp_control import QpControl
from .srq import cq_with_room, srq_state_of

if TYPE_CHECKING:
    from .device import Device


class QpParts(NamedTuple):
    link: Link
    handle: Handle[DriverQp]
    pool: Pool
    port: PortInfo
    cq: CQ


async def create_qp(
    device: "Device",
    domain: Domain,
    settings: QPSettings,
    port: int,
    staging_size: int | None = None,
) -> QP:
    def create(cq: DriverCq) -> DriverQp:
        return _create_driver_qp(domain, cq, settings, port)

    link, handle, pool, port_info, cq = await create_parts(
        device, domain, settings, port, create, staging_size
    )
    control = QpControl(domain, link, handle, pool.pin, port_info)
    if settings.srq is not None:
        control.departure = Departure(srq_state_of(settings.srq), state_of(cq), link, handle)
    qp = QP(device, control, settings, pool, send_cq=cq, recv_cq=cq)
    if settings.cq is None and settings.srq is None:
        ownership_of(qp).own(ownership_of(cq))
    return qp


async def create_parts(
    device: "Device",
    domain: Domain,
    settings: QPSettings,
    port: int,
    create_driver_qp: Callable[[DriverCq], DriverQp],
    staging_size: int | None = None,
) -> QpParts:
    """What a QP of any kind is made of. `create_driver_qp` is called on a worker."""
    domain.check_usable()
    deepest = domain.capabilities.queue_depth
    if max(settings.send_depth, settings.own_receives) > deepest:
        raise ValueError(f"{device.name} allows queue depths up to {deepest}")
    settings.check_queues(domain)
    entries = settings.send_depth + settings.own_receives
    srq = None if settings.srq is None else srq_state_of(settings.srq)
    with ExitStack() as undo:
        cq = settings.cq
        if cq is None and settings.srq is not None:
            cq = await cq_with_room(settings.srq, entries)
        elif cq is None:
            cq = await create_cq(device, domain, entries)
            ownership_of(cq).give_to_library()
            undo.callback(cq.abort)
        state, link = state_of(cq), Link()
        if srq is not None:
            srq.check_usable(domain)
        state.check_room(domain, entries, srq)
        if srq is not None:
            state.reserve_srq(srq)
        state.reserve(link, entries)
        undo.callback(state.release, link)

        pool = Pool(domain, settings, staging_size)
        undo.callback(pool.pin.handle.destroy)
        parents: list[Handle[Any]] = [domain.pd, state.handle, pool.pin.handle]
        parents += [srq.handle] if srq else []
        handle = Handle[DriverQp](domain.runtime.workers, domain.adapter.lane, "a QP", *parents)
        undo.callback(handle.destroy)
        port_info: list[PortInfo] = []

        def make() -> DriverQp:
            with explained(f"querying {device.name}"):
                port_info.append(domain.context.query_port(port))
            pool.pin.register()
            return create_driver_qp(state.handle.target)

        with explained("creating a QP", domain.context):
            await handle.create(make)
        domain.check_usable()
        if srq is not None:
            srq.check_usable(domain)
        state.check_usable()
        undo.pop_all()
    return QpParts(link, handle, pool, port_info[-1], cq)


def with_most_inline(create: Callable[[int], DriverQp]) -> DriverQp:
    """No query tells how much inline data a NIC takes, so ask for less until it agrees."""
    for inline in (128, 64, 32):
        with suppress(OSError):
            return create(inline)
    return create(0)


def _create_driver_qp(domain: Domain, cq: DriverCq, settings: QPSettings, port: int) -> DriverQp:
    sges = min(domain.capabilities.sges, 4)
    user_posts_receives = settings.recv_size is None
    srq = None if settings.srq is None else srq_state_of(settings.srq).handle.target

    def create(sges: int, inline: int) -> DriverQp:
        recv_sges = sges if user_posts_receives else int(srq is None)
        capacity = Capacity(settings.send_depth, settings.own_receives, sges, recv_sges, inline)
        pd = domain.pd.target
        return pd.create_qp(cq, cq, capacity, port, domain.pkey_index, user_posts_receives, srq)

    with suppress(OSError):
        return with_most_inline(lambda inline: create(sges, inline))
    return create(1, 0)
