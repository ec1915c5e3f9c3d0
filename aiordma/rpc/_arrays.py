"""NumPy's arrays and scalars. Nothing here imports NumPy until an array needs it."""

import functools
import math
import sys
import typing
from typing import Any

from .._engine import byte_view


def is_array(value: object) -> bool:
    """Most subclasses do not count, as sending one would lose its mask or its unit."""
    numpy = sys.modules.get("numpy")
    return numpy is not None and type(value) in (numpy.ndarray, numpy.memmap)


def is_array_type(kind: object) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and (typing.get_origin(kind) or kind) is numpy.ndarray


def plain_scalar(value: Any) -> object:
    """The Python value of a NumPy number, boolean or string; otherwise None."""
    numpy = sys.modules.get("numpy")
    if numpy is not None and isinstance(value, numpy.generic) and value.dtype.kind in "biufSU":
        plain = value.item()
        return None if isinstance(plain, numpy.generic) else plain
    return None


def take_apart(array: Any) -> tuple[object, memoryview]:
    """Its dtype as the `.npy` format describes it, and its bytes in C order."""
    dtype = array.dtype
    if dtype.isbuiltin == 1 and dtype.kind in "biuf" and array.flags.c_contiguous:
        return _plain_description(dtype), byte_view(array, True)

    import numpy

    description = _description(dtype)
    if not array.nbytes:
        return description, memoryview(b"")
    if _has_gaps(description):  # in `records[["id"]]` they hold the other fields
        cleared = numpy.zeros(array.shape, dtype)
        _copy_fields(array, cleared)
        array = cleared
    return description, memoryview(numpy.ascontiguousarray(array).reshape(-1).view("u1").data)


def _description(dtype: Any) -> object:
    from numpy.lib.format import descr_to_dtype

    if dtype.hasobject:
        raise TypeError("an array of Python objects holds pointers, not data; send a list")
    try:
        description = dtype.str if dtype.names is None else dtype.descr
        is_described = descr_to_dtype(description) == dtype
    except ValueError:  # its fields overlap, are out of order or have metadata
        is_described = False
    if not is_described:
        raise TypeError(f"the dtype {dtype} cannot be sent; send a view of it as a standard one")
    return description


_plain_description = functools.cache(_description)


def _has_gaps(description: Any) -> bool:
    return isinstance(description, list) and any(
        name == "" or _has_gaps(kind) for name, kind, *_ in description
    )


def _copy_fields(source: Any, target: Any) -> None:
    if source.dtype.names is None:
        target[...] = source
    for name in source.dtype.names or ():
        _copy_fields(source[name], target[name])


def put_together(description: Any, shape: list[int], data: memoryview) -> object:
    try:
        import numpy
    except ImportError:
        raise ValueError("an array was sent, and NumPy is not installed here") from None

    if isinstance(description, str):
        dtype = numpy.dtype(description)
    else:
        dtype = numpy.lib.format.descr_to_dtype(_with_tuples(description))
    if dtype.hasobject or dtype.subdtype:
        raise ValueError("an array's dtype may hold no Python objects, and be no array itself")
    if len(shape) > 64 or min(shape, default=0) < 0:
        raise ValueError("an array's shape is malformed")
    if math.prod(shape) * dtype.itemsize != len(data) or not dtype.itemsize:
        raise ValueError("an array's shape does not fit its bytes")
    return numpy.frombuffer(data, dtype).reshape(shape)


def _with_tuples(description: Any) -> Any:
    """MessagePack has made lists of them, and NumPy tells the two apart."""
    if isinstance(description, str):
        return description
    return [
        (tuple(name) if isinstance(name, list) else name, _with_tuples(kind), *map(tuple, shape))
        for name, kind, *shape in description
    ]


def check_dtype(kind: object, array: Any) -> None:
    """Check an array against the scalar type in `NDArray[...]`."""
    for dtype in typing.get_args(kind)[1:]:
        for scalar in typing.get_args(dtype):
            choices = [typing.get_origin(one) or one for one in _members(scalar)]
            is_checkable = all(isinstance(one, type) and one is not Any for one in choices)
            if is_checkable and not any(_fits(array.dtype, one) for one in choices):
                wanted = " or ".join(one.__name__ for one in choices)
                raise TypeError(f"Expected an array of `{wanted}`, got `{array.dtype.name}`")


def _fits(dtype: Any, scalar: type) -> bool:
    """Two C types of one size, such as `long` and `long long`, are one on the wire."""
    import numpy

    is_concrete = scalar in numpy.sctypeDict.values()
    return issubclass(dtype.type, scalar) or (is_concrete and dtype == scalar)


def _members(kind: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(kind) in (typing.Union, type(int | str))
    return typing.get_args(kind) if is_union else (kind,)
