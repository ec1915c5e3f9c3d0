"""The part of `libcuda` that aiordma uses. A test compares these declarations with `cuda.h`."""

import ctypes
import enum
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

from ..._errors import RdmaError, UnsupportedError

NAME = "libcuda.so.1"

# Each returns a CUresult. A name without its `_v2` is an older call, with 32-bit sizes.
SIGNATURES: dict[str, list[Any]] = {
    "cuInit": [c_uint],
    "cuGetErrorName": [c_int, POINTER(c_char_p)],
    "cuDeviceGetCount": [POINTER(c_int)],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDeviceGetAttribute": [POINTER(c_int), c_int, c_int],
    "cuDeviceGetPCIBusId": [c_void_p, c_int, c_int],
    "cuDevicePrimaryCtxRetain": [POINTER(c_void_p), c_int],
    "cuDevicePrimaryCtxRelease_v2": [c_int],
    "cuCtxPushCurrent_v2": [c_void_p],
    "cuCtxPopCurrent_v2": [POINTER(c_void_p)],
    "cuPointerGetAttribute": [c_void_p, c_int, c_uint64],
    "cuStreamCreate": [POINTER(c_void_p), c_uint],
    "cuStreamDestroy_v2": [c_void_p],
    "cuEventCreate": [POINTER(c_void_p), c_uint],
    "cuEventRecord": [c_void_p, c_void_p],
    "cuEventQuery": [c_void_p],
    "cuEventSynchronize": [c_void_p],
    "cuEventDestroy_v2": [c_void_p],
    "cuMemAlloc_v2": [POINTER(c_uint64), c_size_t],
    "cuMemFree_v2": [c_uint64],
    "cuMemHostAlloc": [POINTER(c_void_p), c_size_t, c_uint],
    "cuMemFreeHost": [c_void_p],
    "cuMemcpyDtoHAsync_v2": [c_void_p, c_uint64, c_size_t, c_void_p],
    "cuMemcpyHtoDAsync_v2": [c_uint64, c_void_p, c_size_t, c_void_p],
    "cuFlushGPUDirectRDMAWrites": [c_int, c_int],
    "cuMemGetHandleForAddressRange": [c_void_p, c_uint64, c_size_t, c_int, c_uint64],
}
OPTIONAL = ("cuFlushGPUDirectRDMAWrites", "cuMemGetHandleForAddressRange")  # CUDA 11.3 and 11.7


class Cu(enum.IntEnum):
    """Constants, by their names in `cuda.h` less the `CU_`."""

    DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED = 116
    DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS = 117
    DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING = 118
    DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED = 124
    EVENT_BLOCKING_SYNC = 1
    EVENT_DISABLE_TIMING = 2
    FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST = 1
    FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX = 0
    FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER = 100
    GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER = 100
    MEMHOSTALLOC_PORTABLE = 1
    MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD = 1
    POINTER_ATTRIBUTE_BUFFER_ID = 7
    POINTER_ATTRIBUTE_IS_MANAGED = 8
    POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE = 15
    STREAM_NON_BLOCKING = 1


ERROR_NOT_READY = 600


def open_library() -> Any:
    return ctypes.CDLL(NAME)


class Library:
    """The initialized driver. Its calls release the GIL."""

    def __init__(self) -> None:
        try:
            library = open_library()
        except OSError as error:
            raise UnsupportedError(
                f"CUDA memory needs NVIDIA's driver, and {NAME} cannot be loaded ({error}). "
                "Install the driver, or give a container the GPU."
            ) from None
        self.functions: dict[str, Any] = {}
        for name, arguments in SIGNATURES.items():
            if (symbol := getattr(library, name, None)) is not None:
                self.functions[name] = ctypes.cast(symbol, ctypes.CFUNCTYPE(c_int, *arguments))
            elif name not in OPTIONAL:
                raise UnsupportedError(
                    f"{NAME} has no {name}. Install a driver for CUDA 11 or later."
                )
        self.call("cuInit", 0)

    def call(self, name: str, *arguments: object) -> None:
        self.check(name, self.functions[name](*arguments))

    def get(self, kind: Any, name: str, *arguments: object) -> int:
        """Make a call whose first argument takes its result."""
        result = kind()
        self.call(name, ctypes.byref(result), *arguments)
        return int(result.value)

    def address_of(self, name: str) -> int:
        return ctypes.cast(self.functions[name], c_void_p).value or 0

    def check(self, name: str, result: int) -> None:
        if result:
            text = c_char_p()
            self.functions["cuGetErrorName"](result, ctypes.byref(text))
            cause = text.value.decode() if text.value else f"CUDA error {result}"
            raise RdmaError(f"{name} failed ({cause})")
