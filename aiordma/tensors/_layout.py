"""Where the elements of a set of tensors are, and views of that. No I/O.

A model has thousands of tensors but few distinct shapes. So tensors that differ only in their
address share a `Form`, a view changes each form once, and the rest is kept in columns.
"""

import functools
import math
import operator
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from .._engine import page_numbers

ADDRESS_MASK = (1 << 64) - 1


class Axis(NamedTuple):
    """One dimension. Index `i` is `i` strides along it, or with `pages`, `pages[i]` strides."""

    size: int
    stride: int  # in bytes
    pages: bytes | None = None  # native 64-bit numbers


class Form(NamedTuple):
    """A tensor's type and layout. Its first element is `offset` bytes from its address."""

    dtype: str
    itemsize: int
    axes: tuple[Axis, ...]
    offset: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple([axis.size for axis in self.axes])

    @property
    def nbytes(self) -> int:
        return self.itemsize * math.prod(self.shape)

    def with_axis(self, dim: int, axis: Axis, shift: int = 0) -> "Form":
        axes = (*self.axes[:dim], axis, *self.axes[dim + 1 :])
        return self._replace(axes=axes, offset=(self.offset + shift) & ADDRESS_MASK)


class Home(NamedTuple):
    """Where some tensors are, as a `Distance` to each of their set's devices."""

    is_gpu: bool
    distances: bytes


@dataclass(frozen=True, eq=False)
class Layout:
    """Each column has an entry for each name. Every form is used by some tensor.

    Attributes:
        form_of: Indices into `forms`.
        rkeys: A column for each device, one after another.
        lkeys: The same. Empty for a peer's tensors.
        devices: The `id_of` each device that they are registered on, if known.
        home_of: Indices into `homes`. Both are empty if no device is nearer than another.
    """

    names: Sequence[str]
    forms: Sequence[Form]
    form_of: Sequence[int]
    addrs: Sequence[int]
    rkeys: Sequence[int]
    lkeys: Sequence[int] = ()
    devices: Sequence[int] = ()
    homes: Sequence[Home] = ()
    home_of: Sequence[int] = ()

    @functools.cached_property
    def places(self) -> dict[str, int]:
        return dict(zip(self.names, range(len(self.names)), strict=True))

    def subset(self, names: Iterable[str | int]) -> "Layout":
        places = self._places_of(names)
        count = len(self.names)

        def pick(columns: Sequence[Any]) -> list[Any]:
            starts = range(0, len(columns), count or 1)
            return [columns[start + place] for start in starts for place in places]

        forms, form_of = _used(self.forms, pick(self.form_of))
        return replace(
            self,
            names=pick(self.names),
            forms=forms,
            form_of=form_of,
            addrs=pick(self.addrs),
            rkeys=pick(self.rkeys),
            lkeys=pick(self.lkeys),
            home_of=pick(self.home_of),
        )

    def pages(self, numbers: Any, dim: int) -> "Layout":
        pages, least, most = page_numbers(numbers)
        composed: dict[int, bytes] = {}

        def select(form: Form) -> Form:
            index, axis = _axis_of(form, dim)
            if least < 0 or most >= axis.size:
                raise ValueError(
                    f"page {least if least < 0 else most} is out of range for dimension {dim}, "
                    f"of size {axis.size}"
                )
            if axis.pages is not None and id(axis.pages) not in composed:
                chosen = map(memoryview(axis.pages).cast("q").__getitem__, array("q", pages))
                composed[id(axis.pages)] = array("q", chosen).tobytes()
            chosen_pages = pages if axis.pages is None else composed[id(axis.pages)]
            return form.with_axis(index, Axis(len(pages) // 8, axis.stride, chosen_pages))

        return _changed(self, select)

    def narrow(
        self, dim: int, start: int, length: int, names: Iterable[str | int] | None
    ) -> "Layout":
        start, length = operator.index(start), operator.index(length)
        cut_pages: dict[int, bytes] = {}

        def cut(form: Form) -> Form:
            index, axis = _axis_of(form, dim)
            first = start + axis.size if start < 0 else start
            if not 0 <= first <= first + length <= axis.size:
                raise ValueError(
                    f"start={start}, length={length} is out of range for dimension {dim}, "
                    f"of size {axis.size}"
                )
            if axis.pages is None:
                return form.with_axis(index, Axis(length, axis.stride), first * axis.stride)
            if id(axis.pages) not in cut_pages:
                cut_pages[id(axis.pages)] = axis.pages[8 * first : 8 * (first + length)]
            return form.with_axis(index, Axis(length, axis.stride, cut_pages[id(axis.pages)]))

        if names is None:
            return _changed(self, cut)
        places = self._places_of(names)
        cut_ones = _changed(self.subset([self.names[place] for place in places]), cut)
        form_of = list(self.form_of)
        for place, form in zip(places, cut_ones.form_of, strict=True):
            form_of[place] = len(self.forms) + form
        forms, form_of = _used([*self.forms, *cut_ones.forms], form_of)
        return replace(self, forms=forms, form_of=form_of)

    def _places_of(self, names: Iterable[str | int]) -> list[int]:
        if isinstance(names, str | bytes):
            raise TypeError("names must be a list of names, not one string")
        try:
            return list(map(self.places.__getitem__, dict.fromkeys(map(str, names))))
        except KeyError as error:
            raise ValueError(f"the set has no tensor named {quoted(error.args[0])}") from None


def quoted(name: str) -> str:
    """A name for an error. It may be a peer's text."""
    return repr(name[:200])


def _changed(layout: Layout, change: Callable[[Form], Form]) -> Layout:
    forms: list[Form] = []
    try:
        for form in layout.forms:
            forms.append(change(form))
    except ValueError as error:
        name = layout.names[layout.form_of.index(len(forms))]
        raise ValueError(f"in {quoted(name)}, {error}") from None
    return replace(layout, forms=forms)


def _axis_of(form: Form, dim: int) -> tuple[int, Axis]:
    dim = operator.index(dim)
    if not -len(form.axes) <= dim < len(form.axes):
        raise ValueError(f"the shape {form.shape} has no dimension {dim}")
    return dim % len(form.axes), form.axes[dim]


def _used(forms: Sequence[Form], form_of: list[int]) -> tuple[list[Form], list[int]]:
    """Drop the forms that no tensor has, and renumber the rest."""
    numbers = {old: new for new, old in enumerate(dict.fromkeys(form_of))}
    return [forms[old] for old in numbers], list(map(numbers.__getitem__, form_of))
