"""Many spans of memory that are registered, used and closed as one region."""

import secrets
from weakref import WeakKeyDictionary

from .._drivers import Access
from .device import Device, domain_of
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
    device: Device, spans: list[Span], access: Access, *, readonly: bool
) -> RegionSet:
    """It takes the list over. Errors and cancellation are as for `Device.register`."""
    domain = domain_of(device)
    access = checked_access(access, readonly=readonly)
    domain.check_usable()
    pin = await domain.pins.for_regions(spans, access) if spans else None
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
    )
    regions.lkeys, regions.rkeys = ([], []) if pin is None else (pin.lkeys, pin.rkeys)
    return regions
