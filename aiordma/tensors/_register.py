"""Finding the memory of a set of tensors, and registering it."""

from array import array
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from .._core import Device, RegionSet, domain_of, id_of, layout_view, may_join, register_spans
from .._drivers import Access
from .._engine import Reactor, address_of, dtype_of, next_turn
from .._errors import RdmaError, UnsupportedError
from .._runtime import Lane, factory, ownership_of
from ._description import DTYPE, MAX_DEVICES, MAX_TENSORS
from ._homes import find_homes
from ._layout import Axis, Form, Layout, quoted
from ._sets import Registration, TensorSet

EXPORTS_PER_TURN = 64  # torch takes some 10 microseconds for each
MERGES_PER_TURN = 1024
LOCAL_ONLY = Access(0)


@factory  # type: ignore[type-var]  # a TensorSet closes as a Resource does, but has views
async def register(
    device: Device | Iterable[Device],
    tensors: Mapping[Any, Any] | Iterable[Any],
    *,
    access: Access = LOCAL_ONLY,
    staging: bool = True,
) -> TensorSet:
    """Register tensors where they are. Memory that several of them share is pinned once.

    Cancelling waits for the registration to finish, and undoes it.

    Args:
        device: That of the connections which will move them; or several, such as `rails.devices`.
        tensors: By name, as in a state dict; or a list, whose names are `"0"`, `"1"` and so on.
            Each is a DLPack tensor, a NumPy array or a buffer, with any strides.
        access: `REMOTE_READ` lets a peer `pull` from the set, and `REMOTE_WRITE` lets it `push`.
        staging: Whether CUDA tensors that the NIC cannot reach may be copied through host memory.

    Raises:
        TypeError, ValueError: One is no tensor, or is read-only with write access asked for.
        UnsupportedError: One is on a GPU that is not NVIDIA's, or needs `staging`.
        RdmaError: They cannot be pinned, most often for the locked-memory limit.
        ClosedError: The device is closed.
    """
    devices = _checked_devices(device)
    runtime = domain_of(devices[0]).runtime
    reactor = runtime.reactor
    names, values = _names_and_values(tensors)
    found = _Found()
    for place, value in enumerate(values):
        if place % EXPORTS_PER_TURN == 0:
            await next_turn(reactor)
        try:
            found.add(names[place], value)
        except (TypeError, ValueError, UnsupportedError) as error:
            kind = next(
                k for k in (TypeError, ValueError, UnsupportedError) if isinstance(error, k)
            )
            raise kind(f"cannot register {quoted(names[place])}: {error}") from None
    if found.read_only is not None and access & (Access.REMOTE_WRITE | Access.LOCAL_WRITE):
        raise ValueError(f"{quoted(found.read_only)} is read-only, so it cannot have {access!r}")
    spans, span_of = await found.spans(reactor)
    with ExitStack() as undo:
        readonly = found.read_only is not None
        regions = await _register_on(devices, spans, access, readonly, staging, undo)
        devices = [region.device for region in regions]
        rkeys, lkeys = array("I"), array("I")
        for region in regions:  # an empty tensor has no memory, and its span is the -1st
            rkeys.fromlist(list(map([*region.rkeys, 0].__getitem__, span_of)))
            lkeys.fromlist(list(map([*region.lkeys, 0].__getitem__, span_of)))
        ids = list(map(id_of, devices))
        layout = Layout(names, found.forms, found.form_of, found.addrs, rkeys, lkeys, ids)
        if len(devices) > 1:
            homes, home_of = await runtime.workers.run(
                Lane.CONTROL, lambda: find_homes(devices, spans, span_of)
            )
            layout = replace(layout, homes=homes, home_of=home_of)
        undo.pop_all()
    return TensorSet(Registration(regions, found.read_only), layout)


def _checked_devices(given: Any) -> list[Device]:
    is_several = isinstance(given, Iterable) and not isinstance(given, str)
    devices = list(given) if is_several else [given]
    for device in devices:
        if not isinstance(device, Device):
            raise TypeError(f"expected a Device, such as conn.device, not {type(device).__name__}")
        if not (len(devices) > 1 and domain_of(device).adapter.is_removed):
            domain_of(device).check_usable()
    devices = list(dict.fromkeys(devices))
    if not devices:
        raise ValueError("no device was given. Rails have none once closed, or with no NIC left.")
    if len(devices) > MAX_DEVICES:
        raise ValueError(f"a set is registered on 1 to {MAX_DEVICES} devices, not {len(devices)}")
    return devices


async def _register_on(
    devices: list[Device],
    spans: list[tuple[int, int, Any]],
    access: Access,
    readonly: bool,
    staging: bool,
    undo: ExitStack,
) -> list[RegionSet]:
    """A device whose NIC has been removed is left out, unless that leaves none."""
    regions: list[RegionSet] = []
    for device in devices:
        try:
            region = await register_spans(
                device, spans.copy(), access, readonly=readonly, staging=staging
            )
        except RdmaError:
            if not domain_of(device).adapter.is_removed or (device is devices[-1] and not regions):
                raise
        else:
            undo.callback(region.abort)
            if regions:  # the first stands for the set, so that a leak gives one warning
                ownership_of(region).give_to_library()
            regions.append(region)
    return regions


def _names_and_values(tensors: Any) -> tuple[list[str], list[Any]]:
    if isinstance(tensors, Mapping):
        names, values = list(map(str, tensors)), list(tensors.values())
    elif isinstance(tensors, Iterable) and not (
        hasattr(tensors, "shape") or isinstance(tensors, str | bytes | bytearray)
    ):
        values = list(tensors)
        names = list(map(str, range(len(values))))
        if values and all(type(one) is tuple and len(one) == 2 for one in values):
            # As from `named_parameters()`.
            names, values = [str(name) for name, _ in values], [value for _, value in values]
    else:
        raise TypeError(
            f"expected a mapping or a list of tensors, not {type(tensors).__name__}. "
            "Put a single tensor in a list; for a model, pass its state_dict()"
        )
    if len(names) > MAX_TENSORS:
        raise ValueError(f"a set has at most {MAX_TENSORS} tensors, not {len(names)}")
    if len(set(names)) < len(names) or b"\0" in "".join(names).encode():
        raise ValueError("the tensors' names must differ, and contain no NUL")
    return names, values


class _Found:
    """The tensors so far, in the columns of a `Layout`.

    Attributes:
        read_only: The name of the first that is.
    """

    def __init__(self) -> None:
        self.forms: list[Form] = []
        self.form_of: list[int] = []
        self.addrs: list[int] = []
        self.read_only: str | None = None
        self._views: list[memoryview] = []
        self._starts: list[int] = []
        self._numbers: dict[object, int] = {}  # of the forms
        self._extents: list[tuple[int, int]] = []  # each form's lowest offset, and its size

    def add(self, name: str, tensor: object) -> None:
        view = layout_view(tensor)
        key = dtype_of(tensor, view), view.itemsize, view.shape or (), view.strides or ()
        number = self._numbers.get(key)
        if number is None:
            number = self._numbers[key] = len(self.forms)
            self._add_form(*key)
        if view.readonly and view.nbytes and self.read_only is None:
            self.read_only = name
        self.form_of.append(number)
        self.addrs.append(addr := address_of(view) if view.nbytes else 0)
        self._starts.append(addr + self._extents[number][0])
        self._views.append(view)

    def _add_form(
        self, dtype: str, itemsize: int, shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> None:
        if not (itemsize and DTYPE.fullmatch(dtype)):
            raise TypeError(f"its dtype {dtype} cannot be described; pass a view of it as uint8")
        form = Form(dtype, itemsize, tuple(map(Axis, shape, strides)))
        reaches = [(axis.size - 1) * axis.stride for axis in form.axes]
        lowest, size = sum(min(one, 0) for one in reaches), sum(map(abs, reaches)) + itemsize
        self.forms.append(form)
        self._extents.append((lowest, size) if form.nbytes else (0, 0))

    async def spans(self, reactor: Reactor) -> tuple[list[tuple[int, int, Any]], list[int]]:
        """The memory to register, merged where tensors overlap or touch; and each one's span."""
        spans: list[tuple[int, int, Any]] = []
        span_of = [-1] * len(self.addrs)
        await next_turn(reactor)
        for done, place in enumerate(sorted(range(len(span_of)), key=self._starts.__getitem__)):
            if done % MERGES_PER_TURN == 0:
                await next_turn(reactor)
            start, size = self._starts[place], self._extents[self.form_of[place]][1]
            if not size:
                continue
            end = spans[-1][0] + spans[-1][1] if spans else -1
            if start < end or (start == end and may_join(spans[-1][2][-1], self._views[place])):
                first, length, views = spans[-1]
                spans[-1] = first, max(length, start + size - first), views
                views.append(self._views[place])
            else:
                spans.append((start, size, [self._views[place]]))
            span_of[place] = len(spans) - 1
        self._views.clear()
        return spans, span_of
