"""Tensors of a library that aiordma does not know, and that has nothing but DLPack."""

import ctypes

_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
# Where fields are in a DLManagedTensorVersioned.
FIELDS = {
    "major": (0, ctypes.c_uint32),
    "flags": (24, ctypes.c_uint64),
    "data": (32, ctypes.c_uint64),
    "device_type": (40, ctypes.c_int32),
    "code": (52, ctypes.c_uint8),
    "bits": (53, ctypes.c_uint8),
    "strides": (64, ctypes.c_uint64),
    "byte_offset": (72, ctypes.c_uint64),
}


class Foreign:
    """Exports a NumPy array, with any of the capsule's fields changed."""

    def __init__(self, array, device=1, **fields):
        self.array, self.device, self.fields = array, device, fields

    def __dlpack_device__(self):
        return self.device, 0

    def __dlpack__(self, *, max_version):
        capsule = self.array.__dlpack__(max_version=max_version)
        for name, value in self.fields.items():
            offset, kind = FIELDS[name]
            kind.from_address(_pointer(capsule, b"dltensor_versioned") + offset).value = value
        return capsule


class Legacy(Foreign):
    """From before DLPack 1.0."""

    def __dlpack__(self):
        return self.array.__dlpack__()
