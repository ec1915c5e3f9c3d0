"""Tensors as values: torch's, JAX's, any other with DLPack, and NumPy's with ml_dtypes' dtypes.

Nothing here imports one of those libraries until a tensor of its kind arrives.
"""

import importlib
import math
import sys
from typing import Any

from .._engine import ITEM_SIZES, dtype_of, flattened, plain_view

_LIBRARIES = {"torch": "Tensor", "jax": "Array", "numpy": "ndarray"}  # and the class of each
MAX_DIMENSIONS = 64


def library_of_type(kind: object) -> str | None:
    """The library whose array class this is."""
    for library, name in _LIBRARIES.items():
        if kind is getattr(sys.modules.get(library), name, _LIBRARIES):
            return library
    return None


def library_of(value: object) -> str | None:
    for library, name in _LIBRARIES.items():
        if isinstance(value, getattr(sys.modules.get(library), name, ())):
            return library
    return None


def is_tensor(value: object) -> bool:
    """Whether it has DLPack. NumPy's arrays and scalars are left to `_arrays`."""
    scalar = getattr(sys.modules.get("numpy"), "generic", ())  # has DLPack in NumPy 2.6
    return (
        hasattr(type(value), "__dlpack__")
        and library_of(value) != "numpy"
        and not isinstance(value, scalar)
    )


def has_tensor_dtype(array: Any) -> bool:
    """Whether a NumPy array has a dtype such as bfloat16, which the `.npy` format lacks."""
    return bool(array.dtype.isbuiltin == 2 and array.dtype.name in ITEM_SIZES)


def kind_of(tensor: Any, view: memoryview) -> tuple[str, str]:
    """The library whose tensor it will arrive as, and its dtype."""
    library, dtype = library_of(tensor) or "numpy", dtype_of(tensor, view)
    if dtype not in ITEM_SIZES:
        raise TypeError(f"a tensor of {dtype} cannot be sent; send a view of it as uint8")
    return library, dtype


def take_apart(tensor: Any, view: memoryview) -> tuple[str, str, memoryview]:
    """Its library, its dtype, and its bytes in C order. `view` is its `plain_view`."""
    library, dtype = kind_of(tensor, view)
    if library == "torch" and not view.c_contiguous:
        view = plain_view(tensor.detach().contiguous())  # far faster than a memoryview's copy
    return library, dtype, flattened(view, True)


def put_together(library: str, dtype: str, shape: list[int], data: memoryview) -> object:
    """A tensor of that library, or a NumPy array if the library is not installed."""
    if dtype not in ITEM_SIZES:
        raise ValueError("a tensor's dtype is unknown")
    if len(shape) > MAX_DIMENSIONS or min(shape, default=0) < 0:
        raise ValueError("a tensor's shape is malformed")
    if math.prod(shape) * ITEM_SIZES[dtype] != len(data):
        raise ValueError("a tensor's shape does not fit its bytes")
    if library == "torch" and (torch := _installed("torch")) and hasattr(torch, dtype):
        if not data:
            return torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
        return torch.frombuffer(data, dtype=getattr(torch, dtype)).reshape(shape)
    array = _numpy_array(dtype, data).reshape(shape)
    # Unless it is configured for them, JAX would round 64-bit numbers to 32 bits.
    jax = _installed("jax") if library == "jax" else None
    if jax and jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype:
        return jax.device_put(array, jax.devices("cpu")[0])
    return array


def convert(value: Any, library: str) -> object:
    """A tensor or array that has just arrived, as that library's. Any other value is unchanged."""
    if library_of(value) in (None, library):
        return value
    _, dtype, data = take_apart(value, plain_view(value))
    writable = memoryview(bytearray(data)) if data.readonly else data
    return put_together(library, dtype, list(value.shape), writable)


def _numpy_array(dtype: str, data: memoryview) -> Any:
    numpy = _installed("numpy")
    if numpy is None:
        raise ValueError("a tensor was sent, and neither its library nor NumPy is installed here")
    scalar = numpy.sctypeDict.get(dtype) or getattr(_installed("ml_dtypes"), dtype, None)
    if scalar is None:
        raise ValueError(
            f"a tensor of {dtype} was sent, and NumPy has no such dtype here. "
            "Install the tensor's library, or ml_dtypes"
        )
    return numpy.frombuffer(data, scalar)


def _installed(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        return None
