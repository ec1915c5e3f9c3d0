"""Many spans of memory that are registered, used and closed as one region."""

import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from weakref import WeakKeyDictionary

from .._drivers import Access
from .._engine import gpu_memory_of
from .._errors import UnsupportedError
from .device import Device, domain_of
from .gpu_pins import register_tensors, views_on_gpus
from .pins import Span
from .region import Region, checked_access

_ids: WeakKeyDictionary[Device, int] = WeakKeyDictionary()


class RegionSet(Region):
    """The memory of a `TensorSet`. It has no address of its own, and keys for each span.

    One object for them all keeps a set of 10,000 tensors from filling the collector's lists.
    """

    lkeys: list[int]
    rkeys: list[int]

    @property
    def is_removed(self) -> bool:
        """Whether its NIC is gone."""
        return self._domain.adapter.is_removed

    def __repr__(self) -> str:
        return f"<TensorSet of {len(self)} bytes>"


def id_of(device: Device) -> int:
    """A random 64-bit number, by which a peer matches a set's rkeys to the rails that take them."""
    return _ids.setdefault(device, secrets.randbits(64))


async def register_spans(
    device: Device, spans: list[Span], access: Access, *, readonly: bool, staging: bool
) -> RegionSet:
    """It takes the list over. Errors and cancellation are as for `Device.register`."""
    domain = domain_of(device)
    access = checked_access(access, readonly=readonly)
    domain.check_usable()
    on_gpu = pin = None
    if views_on_gpus(spans):
        on_gpu = await register_tensors(domain.pins, spans, access, staging)
        pin = on_gpu.pin
    elif spans:
        pin = await domain.pins.for_regions(spans, access)
    regions = RegionSet(
        device,
        domain,
        addr=0,
        nbytes=0 if pin is None else pin.nbytes,
        keys=(0, 0),
        access=access,
        source=None,
        owner=spans,
        pin=pin,
        on_gpu=on_gpu,
    )
    regions.lkeys, regions.rkeys = ([], []) if pin is None else (pin.lkeys, pin.rkeys)
    return regions


@asynccontextmanager
async def posting_directly(regions: Sequence[RegionSet], *, is_pull: bool) -> AsyncIterator[None]:
    """Order a block that posts slices of a set's CUDA memory, as rails do. Those cannot stage."""
    on_gpu = [(one, gpu) for one in regions if (gpu := gpu_memory_of(one)) is not None]
    for region, gpu in on_gpu:
        why = gpu.why_staged
        needs_access = is_pull and region.device.capabilities.reads_need_remote_write
        if needs_access and Access.REMOTE_WRITE not in region.access:
            why = why or "on iWARP a pull needs access=Access.REMOTE_WRITE"
        if why is not None:
            raise UnsupportedError(
                f"rails cannot reach this GPU memory, as {why}. One connection can stage it."
            )
    if on_gpu:  # each device has the same tensors
        await on_gpu[0][1].order().wait(domain_of(on_gpu[0][0].device).runtime.workers)
    try:
        yield
    finally:
        if on_gpu and is_pull:
            on_gpu[0][1].flush()
