# Tensors of any library, as buffers. The structs and numbers are those of DLPack 1.1.

from cpython.buffer cimport PyBUF_STRIDES, PyBUF_WRITABLE
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from libc.stdint cimport int32_t, uint8_t, uint16_t

cdef struct DLTensor:
    void* data
    int32_t device_type
    int32_t device_id
    int32_t ndim
    uint8_t code
    uint8_t bits
    uint16_t lanes
    int64_t* shape
    int64_t* strides  # in elements; NULL for C order
    uint64_t byte_offset

cdef struct DLManagedTensorVersioned:
    uint32_t major
    uint32_t minor
    void* manager
    void* deleter
    uint64_t flags
    DLTensor tensor

cdef enum:
    DL_READ_ONLY = 1
    DL_IS_COPIED = 2
    MAX_DIMENSIONS = 64  # a memoryview's limit

cdef tuple HOST_DEVICES = (1, 3, 11)  # plain memory, and memory pinned by CUDA or by ROCm
cdef tuple CUDA_DEVICES = (2, 13)  # a GPU's own memory, and managed memory
cdef dict DEVICE_NAMES = {2: "CUDA", 8: "Metal", 10: "ROCm", 13: "CUDA managed", 14: "oneAPI"}

# By code, bits and lanes: the names that NumPy, ml_dtypes and torch share.
cdef dict DTYPE_NAMES = {
    **{(0, bits, 1): f"int{bits}" for bits in (8, 16, 32, 64)},
    **{(1, bits, 1): f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{(2, bits, 1): f"float{bits}" for bits in (16, 32, 64)},
    **{(5, bits, 1): f"complex{bits}" for bits in (32, 64, 128)},
    (4, 16, 1): "bfloat16",
    (6, 8, 1): "bool",
    (7, 8, 1): "float8_e3m4",
    (8, 8, 1): "float8_e4m3",
    (9, 8, 1): "float8_e4m3b11fnuz",
    (10, 8, 1): "float8_e4m3fn",
    (11, 8, 1): "float8_e4m3fnuz",
    (12, 8, 1): "float8_e5m2",
    (13, 8, 1): "float8_e5m2fnuz",
    (14, 8, 1): "float8_e8m0fnu",
    (17, 4, 2): "float4_e2m1fn_x2",
}
ITEM_SIZES = {name: bits * lanes // 8 for (_, bits, lanes), name in DTYPE_NAMES.items()}


@cython.final
cdef class ExportedTensor:
    """A tensor, with the buffer protocol.

    It holds the capsule without consuming it, so the producer's own destructor frees the tensor.
    """

    cdef object capsule
    cdef object on_gpu  # the library's tensor, if its memory is CUDA's and must not be read
    cdef readonly str dtype
    cdef bytes format
    cdef char* data
    cdef Py_ssize_t nbytes, itemsize
    cdef Py_ssize_t* shape  # followed by the strides, in bytes
    cdef int ndim
    cdef bint readonly

    def __init__(self, capsule, bint is_legacy_writable, bint is_copy, on_gpu):
        """A capsule from before DLPack 1.0 cannot say whether its memory may be written."""
        cdef DLManagedTensorVersioned* versioned
        self.capsule, self.on_gpu = capsule, on_gpu
        if PyCapsule_IsValid(capsule, "dltensor_versioned"):
            versioned = <DLManagedTensorVersioned*>PyCapsule_GetPointer(
                capsule, "dltensor_versioned"
            )
            if versioned.major != 1:
                raise TypeError(f"the tensor uses DLPack {versioned.major}, and aiordma knows 1")
            self.readonly = is_copy or versioned.flags & (DL_READ_ONLY | DL_IS_COPIED)
            self.describe(&versioned.tensor)
        elif PyCapsule_IsValid(capsule, "dltensor"):
            self.readonly = is_copy or not is_legacy_writable
            self.describe(<DLTensor*>PyCapsule_GetPointer(capsule, "dltensor"))
        else:
            raise TypeError("the tensor's __dlpack__ did not return an unused DLPack capsule")

    def __dealloc__(self):
        PyMem_Free(self.shape)

    cdef describe(self, DLTensor* tensor):
        cdef int i
        if self.on_gpu is None:
            check_on_host(tensor.device_type)
        self.dtype = DTYPE_NAMES.get((tensor.code, tensor.bits, tensor.lanes))
        if self.dtype is None:
            raise TypeError(
                f"the tensor's dtype (DLPack code {tensor.code}, {tensor.lanes} x {tensor.bits} "
                "bits) is not supported. Pass a view of it as uint8"
            )
        if not 0 <= tensor.ndim <= MAX_DIMENSIONS:
            raise ValueError(f"a tensor has at most {MAX_DIMENSIONS} dimensions, not {tensor.ndim}")
        self.ndim, self.itemsize = tensor.ndim, ITEM_SIZES[self.dtype]
        self.format = b"%ds" % self.itemsize
        self.shape = <Py_ssize_t*>allocate(2 * self.ndim + 1, sizeof(Py_ssize_t))
        nbytes = <object>self.itemsize  # a Python integer, as an expanded tensor can be any size
        for i in reversed(range(self.ndim)):
            self.shape[i] = tensor.shape[i]
            if tensor.strides == NULL or tensor.shape[i] <= 1:
                self.shape[self.ndim + i] = nbytes
            else:
                self.shape[self.ndim + i] = tensor.strides[i] * self.itemsize
            nbytes *= tensor.shape[i]
            if nbytes > sys.maxsize:
                raise ValueError(f"the tensor has more than {sys.maxsize} bytes")
        self.nbytes = nbytes
        if self.nbytes and tensor.data == NULL:
            raise ValueError(NO_MEMORY)
        self.data = <char*>tensor.data + tensor.byte_offset if self.nbytes else <char*>self.shape

    def __getbuffer__(self, Py_buffer* view, int flags):
        if flags & PyBUF_STRIDES != PyBUF_STRIDES or (flags & PyBUF_WRITABLE and self.readonly):
            raise BufferError("take a memoryview of the tensor")
        view.obj = self
        view.buf, view.len, view.readonly = self.data, self.nbytes, self.readonly
        view.format, view.itemsize = self.format, self.itemsize
        view.ndim, view.shape, view.strides = self.ndim, self.shape, self.shape + self.ndim
        view.suboffsets = view.internal = NULL


cdef str NO_MEMORY = (
    "the tensor has no memory of its own: it is on the meta device, its storage was freed, or it "
    "wraps other tensors. Pass the real one, such as a DTensor's to_local()"
)


cdef check_on_host(device_type):
    if device_type not in HOST_DEVICES:
        kind = DEVICE_NAMES.get(device_type, f"DLPack device type {int(device_type)}")
        takes = "this call takes only" if device_type in CUDA_DEVICES else "aiordma takes CUDA and"
        raise UnsupportedError(
            f"the tensor is in {kind} memory, and {takes} host memory. "
            "Copy it to the host first, as with tensor.cpu()."
        )


cdef inline bint is_torch_tensor(tensor) except -1:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(tensor, torch.Tensor)


cdef device_type_of(tensor, bint is_torch):
    if is_torch and tensor.is_cpu:
        return 1
    if is_torch and tensor.is_meta:
        raise ValueError(NO_MEMORY)
    return tensor.__dlpack_device__()[0]


cdef bint is_cuda_tensor(tensor) except -1:
    return device_type_of(tensor, is_torch_tensor(tensor)) in CUDA_DEVICES


cdef memoryview host_view(tensor, bint may_be_cuda):
    """None for a CUDA tensor, if it may be one."""
    cdef bint is_torch = is_torch_tensor(tensor)
    device_type = device_type_of(tensor, is_torch)  # first, as exporting may wait for the GPU
    if device_type != 1:
        if may_be_cuda and device_type in CUDA_DEVICES:
            return None
        check_on_host(device_type)
    return memoryview(export_tensor(tensor, is_torch, None))


def gpu_view(tensor, stream not None):
    """A view of a CUDA tensor that must not be read. `stream` waits for its library's stream."""
    return memoryview(export_tensor(tensor, is_torch_tensor(tensor), stream))


def producer_of(memoryview view not None):
    """The tensor under a `gpu_view`; None for any other view."""
    return (<ExportedTensor>view.obj).on_gpu if type(view.obj) is ExportedTensor else None


cdef ExportedTensor export_tensor(tensor, bint is_torch, stream):
    cdef bint is_copy = False
    try:
        if is_torch:
            # torch conjugates and negates lazily, so such a tensor's memory is not its values.
            is_copy = tensor.is_conj() or tensor.is_neg()
            # A GPU's is exported again later, by when a parameter may have been given other data.
            tensor = tensor.detach() if tensor.requires_grad or stream is not None else tensor
            tensor = tensor.resolve_conj().resolve_neg() if is_copy else tensor
        try:
            if stream is None:
                capsule = tensor.__dlpack__(max_version=(1, 1))
            else:
                capsule = tensor.__dlpack__(max_version=(1, 1), stream=stream)
        except TypeError:
            capsule = tensor.__dlpack__() if stream is None else tensor.__dlpack__(stream=stream)
    except (BufferError, RuntimeError) as error:
        raise TypeError(f"this {type(tensor).__name__} cannot be used in place: {error}") from None
    cdef ExportedTensor exported = ExportedTensor(
        capsule, is_torch, is_copy, None if stream is None else tensor
    )
    if is_torch and exported.nbytes and not tensor.untyped_storage().nbytes():
        raise ValueError(NO_MEMORY)  # a view of freed storage has an offset, so is not NULL
    return exported
