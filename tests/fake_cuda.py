"""A strict stand-in for `libcuda`, and for a tensor library on top of it.

The CPU faults on a device pointer. Kernels and copies run as late as CUDA allows: only when
something waits for them. A NIC's writes are hidden from kernels until a flush. Addresses are
reused. What the real driver would let pass, only to corrupt memory, is noted in `faults`.
"""

import collections
import ctypes
import dataclasses
import errno
import functools
import gc
import itertools
import mmap
import os
import tempfile
import threading
import traceback
import types
import weakref
from ctypes import c_int, c_size_t, c_uint, c_uint64, c_void_p

import numpy as np
from foreign import Foreign

from aiordma._drivers import view_of
from aiordma._drivers.cuda import gpu as gpu_module
from aiordma._drivers.cuda import library
from aiordma._drivers.soft import memory as soft_memory
from aiordma._drivers.soft.nic import SoftPd
from aiordma._drivers.soft.profiles import Profile
from aiordma._runtime import Lane, workers

INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED, NO_DEVICE, INVALID_CONTEXT = 1, 2, 3, 100, 201
INVALID_HANDLE, NOT_READY, ILLEGAL_ADDRESS, NOT_SUPPORTED = 400, 600, 700, 801
NAMES = {
    value: ctypes.create_string_buffer(f"CUDA_ERROR_{name}".encode())
    for name, value in dict(globals()).items()
    if name.isupper()
}
ARENA_BYTES = 256 << 20
PAGE = mmap.PAGESIZE
PROTOTYPES = {}


class CudaError(Exception):
    pass


def require(condition, code=INVALID_VALUE):
    if not condition:
        raise CudaError(code)


def call(*arguments, needs="context"):
    def declare(method):
        PROTOTYPES[method.__name__] = ctypes.CFUNCTYPE(c_int, *arguments), needs
        return method

    return declare


def store(kind, pointer, value):
    kind.from_address(pointer).value = value


@dataclasses.dataclass(eq=False)
class Allocation:
    addr: int
    gpu: int
    id: int
    nic: memoryview  # its bytes as a NIC sees them
    seen: memoryview  # and as kernels do
    is_managed: bool = False
    uses: int = 0  # registrations, and copies that have not landed

    def write(self, offset, data):
        self.nic[offset : offset + len(data)] = self.seen[offset : offset + len(data)] = data


@dataclasses.dataclass(eq=False)
class Step:
    """A kernel or a copy, with `run`; else a wait for an earlier step, or only a mark."""

    stream: "Stream"
    run: object = None
    after: "Step | None" = None
    is_held: bool = False
    is_done: bool = False


class Stream:
    def __init__(self, gpu):
        self.gpu, self.steps = gpu, collections.deque()

    def add(self, **fields):
        self.steps.append(step := Step(self, **fields))
        return step


class FakeCuda:
    """Set its attributes before aiordma first meets one of its tensors."""

    def __init__(self, *, cpu_can_read=False):
        self.gpus = 2
        self.attributes = {116: 1, 117: 1, 118: 0, 124: 1}
        self.missing = set()  # functions
        self.failing = {}  # for a function, its error
        self.peermem = self.nic_has_dmabuf = False  # or True; or "refuses", to fail when tried
        self.calls = collections.Counter()
        self.faults = []
        self.pageable_bytes = 0
        self.blocked = 0  # threads that wait for a held kernel
        self.current_streams = [Stream(0), Stream(1)]

        protection = mmap.PROT_READ | mmap.PROT_WRITE
        self._arena = mmap.mmap(-1, ARENA_BYTES, flags=mmap.MAP_PRIVATE, prot=protection)
        self._base = ctypes.addressof(ctypes.c_char.from_buffer(self._arena))
        self._cpu_can_read = cpu_can_read
        if not cpu_can_read:
            assert not ctypes.CDLL(None).mprotect(c_void_p(self._base), c_size_t(ARENA_BYTES), 0)
        self._changed = threading.Condition()
        self._thread = threading.local()
        self._numbers = itertools.count(0x1000)
        self._is_initialized = False
        self._retained = collections.Counter()
        self._held = []
        self._callbacks = {}
        self.allocations, self.streams, self.events, self.host, self.exports = {}, {}, {}, {}, {}

    # As a shared library.

    def symbols(self):
        for name, (prototype, needs) in PROTOTYPES.items():
            if name not in self.missing:
                self._callbacks[name] = prototype(functools.partial(self._enter, name, needs))
        return types.SimpleNamespace(**self._callbacks)

    def _enter(self, name, needs, *arguments):
        with self._changed:
            self.calls[name] += 1
            try:
                require(self._is_initialized or needs is None, NOT_INITIALIZED)
                require(self._contexts or needs != "context", INVALID_CONTEXT)
                require(name not in self.failing, self.failing.get(name))
                return getattr(self, name)(*arguments) or 0
            except CudaError as error:
                return error.args[0]
            except Exception:
                self.faults.append(traceback.format_exc())
                return 999

    @property
    def _contexts(self):
        return vars(self._thread).setdefault("contexts", [])

    @call(c_uint, needs=None)
    def cuInit(self, flags):
        require(not flags)
        require(self.gpus, NO_DEVICE)
        self._is_initialized = True

    @call(c_int, c_void_p, needs=None)
    def cuGetErrorName(self, error, result):
        require(error in NAMES)
        store(c_void_p, result, ctypes.addressof(NAMES[error]))

    @call(c_void_p, needs="init")
    def cuDeviceGetCount(self, result):
        store(c_int, result, self.gpus)

    @call(c_void_p, c_int, needs="init")
    def cuDeviceGet(self, result, ordinal):
        require(0 <= ordinal < self.gpus)
        store(c_int, result, 70 + ordinal)  # a handle, which is not its ordinal

    @call(c_void_p, c_int, c_int, needs="init")
    def cuDeviceGetAttribute(self, result, attribute, device):
        require(device in (70, 71) and attribute in self.attributes)
        store(c_int, result, self.attributes[attribute])

    @call(c_void_p, c_int, c_int, needs="init")
    def cuDeviceGetPCIBusId(self, result, size, device):
        require(size >= 13 and device in (70, 71))
        ctypes.memmove(result, b"0000:%dB:00.0\0" % (device - 67), 13)

    @call(c_void_p, c_int, needs="init")
    def cuDevicePrimaryCtxRetain(self, result, device):
        require(device in (70, 71))
        self._retained[device] += 1
        store(c_void_p, result, device << 40)

    @call(c_int, needs="init")
    def cuDevicePrimaryCtxRelease_v2(self, device):
        require(self._retained[device], INVALID_CONTEXT)
        self._retained[device] -= 1

    @call(c_void_p, needs="init")
    def cuCtxPushCurrent_v2(self, context):
        require(self._retained[context >> 40], INVALID_CONTEXT)
        self._contexts.append((context >> 40) - 70)

    @call(c_void_p)
    def cuCtxPopCurrent_v2(self, result):
        store(c_void_p, result, self._contexts.pop() + 70 << 40)

    @call(c_void_p, c_int, c_uint64)
    def cuPointerGetAttribute(self, result, attribute, addr):
        require(found := self.allocation_at(addr, 1))
        if attribute == 7:
            store(c_uint64, result, found.id)
        else:
            store(c_uint, result, {8: found.is_managed, 15: not found.is_managed}[attribute])

    @call(c_void_p, c_uint)
    def cuStreamCreate(self, result, flags):
        if flags != 1:
            self.faults.append("a blocking stream waits for all kernels on the default stream")
        self.streams[handle := next(self._numbers) << 32] = Stream(self._contexts[-1])
        store(c_void_p, result, handle)

    @call(c_void_p)
    def cuStreamDestroy_v2(self, stream):
        require(self.streams.pop(stream, None), INVALID_HANDLE)

    @call(c_void_p, c_uint)
    def cuEventCreate(self, result, flags):
        if not flags & 1:
            self.faults.append("waiting for an event without BLOCKING_SYNC spins")
        self.events[handle := next(self._numbers) << 32] = Step(None, is_done=True)
        store(c_void_p, result, handle)

    @call(c_void_p, c_void_p)
    def cuEventRecord(self, event, stream):
        require(event in self.events, INVALID_HANDLE)
        self.events[event] = self._own_stream(stream).add()

    @call(c_void_p)
    def cuEventQuery(self, event):
        require(event in self.events, INVALID_HANDLE)
        require(self._advance(self.events[event], may_run=False), NOT_READY)

    @call(c_void_p)
    def cuEventSynchronize(self, event):
        require(event in self.events, INVALID_HANDLE)
        step = self.events[event]
        while not self._advance(step, may_run=True):
            if threading.current_thread() is threading.main_thread():
                self.faults.append("the loop has waited for a kernel")
                self.release()
            else:
                self.blocked += 1
                self._changed.wait()
                self.blocked -= 1

    @call(c_void_p)
    def cuEventDestroy_v2(self, event):
        require(self.events.pop(event, None), INVALID_HANDLE)

    @call(c_void_p, c_size_t)
    def cuMemAlloc_v2(self, result, nbytes):
        store(c_uint64, result, self._allocate(nbytes, self._contexts[-1]).addr)

    @call(c_uint64)
    def cuMemFree_v2(self, addr):
        require(addr in self.allocations)
        self._free(addr)

    @call(c_void_p, c_size_t, c_uint)
    def cuMemHostAlloc(self, result, nbytes, flags):
        require(nbytes and flags == 1)
        pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
        self.host[addr := ctypes.addressof(ctypes.c_char.from_buffer(pages))] = pages
        store(c_void_p, result, addr)

    @call(c_void_p)
    def cuMemFreeHost(self, addr):
        require(addr in self.host)
        self.host.pop(addr).close()

    @call(c_void_p, c_uint64, c_size_t, c_void_p)
    def cuMemcpyDtoHAsync_v2(self, host, addr, nbytes, stream):
        def land(found, offset):
            view_of(host, nbytes)[:] = found.seen[offset : offset + nbytes]

        self._copy(addr, host, nbytes, stream, land)

    @call(c_uint64, c_void_p, c_size_t, c_void_p)
    def cuMemcpyHtoDAsync_v2(self, addr, host, nbytes, stream):
        def land(found, offset):
            found.write(offset, view_of(host, nbytes))

        self._copy(addr, host, nbytes, stream, land)

    @call(c_int, c_int)
    def cuFlushGPUDirectRDMAWrites(self, target, scope):
        require((target, scope) == (0, 100))
        require(self.attributes[117] & 1, NOT_SUPPORTED)
        for found in list(self.allocations.values()):
            if found.gpu == self._contexts[-1]:
                found.seen[:] = found.nic

    @call(c_void_p, c_uint64, c_size_t, c_int, c_uint64)
    def cuMemGetHandleForAddressRange(self, result, addr, nbytes, kind, flags):
        require(self.attributes[124], NOT_SUPPORTED)
        require((kind, flags) == (1, 0) and not addr % PAGE and not nbytes % PAGE)
        require((found := self.allocation_at(addr, nbytes)) and not found.is_managed)
        with tempfile.NamedTemporaryFile(prefix="dma-buf") as file:
            fd = os.dup(file.fileno())
        os.ftruncate(fd, nbytes)
        self.exports[os.fstat(fd).st_ino] = addr, nbytes
        store(c_int, result, fd)

    # Memory and streams.

    def allocation_at(self, addr, nbytes):
        for found in list(self.allocations.values()):
            if 0 <= addr - found.addr <= len(found.nic) - nbytes:
                return found
        return None

    def _allocate(self, nbytes, gpu):
        """At the lowest free address, with no gap after its neighbour."""
        size, addr = max(-(-nbytes // PAGE), 1) * PAGE, self._base
        for start, other in sorted(self.allocations.copy().items()):
            if addr + size <= start:
                break
            addr = start + len(other.nic)
        require(addr + size <= self._base + ARENA_BYTES, OUT_OF_MEMORY)
        nic = view_of(addr, size) if self._cpu_can_read else memoryview(bytearray(size))
        seen = nic if self.attributes.get(118, 0) >= 100 else memoryview(bytearray(size))
        found = self.allocations[addr] = Allocation(addr, gpu, next(self._numbers), nic, seen)
        return found

    def _free(self, addr):
        if self.allocations.pop(addr).uses:
            self.faults.append("GPU memory was freed while it was registered, or being copied")

    def _own_stream(self, handle):
        require(handle in self.streams, INVALID_HANDLE)
        require(self.streams[handle].gpu == self._contexts[-1], INVALID_CONTEXT)
        return self.streams[handle]

    def _copy(self, addr, host, nbytes, stream, land):
        def run():
            land(found, addr - found.addr)
            found.uses -= 1

        require((found := self.allocation_at(addr, nbytes)) and found.gpu == self._contexts[-1])
        require(not self._base <= host < self._base + ARENA_BYTES)
        self._own_stream(stream).add(run=run)
        found.uses += 1
        if not any(0 <= host - at <= len(pages) - nbytes for at, pages in self.host.items()):
            self.pageable_bytes += nbytes

    def _advance(self, goal, *, may_run):
        """Run the steps up to `goal`. False if a kernel or a copy is in the way."""
        while not goal.is_done:
            step = goal.stream.steps[0]
            if step.is_held or (step.run and not may_run):
                return False
            if step.after and not self._advance(step.after, may_run=may_run):
                return False
            if step.run:
                step.run()
            step.is_done, step.run, step.after = True, None, None
            goal.stream.steps.popleft()
        return True

    # For tests.

    def tensor(self, array, *, gpu=0, offset=512, managed=False, kind=None):
        """A copy of an array, that far into an allocation of its own."""
        array = np.ascontiguousarray(array) if np.ndim(array) else np.asarray(array)
        with self._changed:
            found = self._allocate(offset + array.nbytes, gpu)
        found.is_managed = managed
        found.write(offset, array.tobytes())
        owner = Owner(found)
        weakref.finalize(owner, self._free, found.addr)
        return (kind or Tensor)(
            self, owner, np.ndarray(array.shape, array.dtype, found.seen, offset)
        )

    def hold(self, gpu=0):
        """Queue a kernel on the current stream that runs until `release`."""
        with self._changed:
            self._held.append(self.current_streams[gpu].add(is_held=True))

    def release(self):
        with self._changed:
            while self._held:
                self._held.pop().is_held = False
            self._changed.notify_all()

    def synchronize(self, gpu=0):
        with self._changed:
            assert self._advance(self.current_streams[gpu].add(), may_run=True)

    def install(self, monkeypatch):
        """Become the process's `libcuda`, and let the soft NIC reach this memory as is set."""
        gpu_module.forget_gpus()
        monkeypatch.setattr(library, "open_library", self.symbols)
        monkeypatch.setattr(gpu_module, "PEERMEM_PATHS", _Paths(self))
        register, capabilities = SoftPd.register, Profile.capabilities.fget

        def nic_view(addr, nbytes):
            if (found := vars(self._thread).get("reachable")) is None:
                return view_of(addr, nbytes)
            return found.nic[addr - found.addr :][:nbytes]

        def reach(pd, found, addr, nbytes, access):
            self._thread.reachable = found
            try:
                mr = register(pd, addr, nbytes, access)
            finally:
                del self._thread.reachable

            def destroy(destroy=mr.destroy):
                found.uses -= 1
                destroy()

            found.uses, mr.destroy = found.uses + 1, destroy
            return mr

        def register_any(pd, addr, nbytes, access):
            if self.peermem is True and (found := self.allocation_at(addr, nbytes)):
                return reach(pd, found, addr, nbytes, access)
            return register(pd, addr, nbytes, access)

        def register_dmabuf(pd, fd, offset, addr, nbytes, access):
            start, size = self.exports[os.fstat(fd).st_ino]
            assert start + offset == addr
            assert offset + nbytes <= size
            if self.nic_has_dmabuf is not True:
                raise OSError(errno.EINVAL, "ibv_reg_dmabuf_mr: Invalid argument")
            return reach(pd, self.allocation_at(addr, nbytes), addr, nbytes, access)

        def with_dmabuf(profile):
            return dataclasses.replace(capabilities(profile), dmabuf=bool(self.nic_has_dmabuf))

        monkeypatch.setattr(soft_memory, "view_of", nic_view)
        monkeypatch.setattr(SoftPd, "register", register_any)
        monkeypatch.setattr(SoftPd, "register_dmabuf", register_dmabuf)
        monkeypatch.setattr(Profile, "capabilities", property(with_dmabuf))

    def leaks(self):
        self.failing.clear()
        for gpu in self._gpus:
            vars(gpu).pop("unwatched", None)
            gpu.trim(keep=False)
        left = {"streams": self.streams, "events": self.events, "host buffers": self.host}
        left["contexts on this thread"] = self._contexts
        left["dma-bufs"] = [fd for fd in os.listdir("/proc/self/fd") if _is_dmabuf(fd)]
        left["registrations"] = [one for one in self.allocations.copy().values() if one.uses]
        return {name: len(things) for name, things in left.items() if things}

    def close(self):
        """Fail if anything was misused, or has leaked."""
        self.release()
        self._gpus = gpu_module.forget_gpus()
        if self.leaks():
            _wait_for_workers()
            gc.collect()  # a traceback may hold a transfer's frames
        assert not self.faults, self.faults
        assert not self.leaks(), self.leaks()
        for gpu in self._gpus:
            gpu.destroy()
        assert not +self._retained


def _wait_for_workers():
    """A cancelled transfer leaves a worker waiting for the GPU."""
    executor = workers._executors[Lane.WAITING]
    workers._executors[Lane.WAITING] = type(executor)(executor._max_workers, "aiordma waiting")
    executor.shutdown()


def _is_dmabuf(fd):
    path = f"/proc/self/fd/{fd}"
    return os.path.lexists(path) and "dma-buf" in os.readlink(path)


class _Paths:
    """Has a path that exists if the module is loaded."""

    def __init__(self, cuda):
        self.cuda = cuda

    def __iter__(self):
        return iter(["/"] if self.cuda.peermem else [])


class Owner:
    """Its last reference frees the allocation."""

    def __init__(self, allocation):
        self.allocation = allocation


class Tensor:
    """As CuPy's arrays: it has DLPack and `copy`, and its kernels go on a current stream."""

    flags = 0

    def __init__(self, cuda, owner, array):
        self.cuda, self.owner, self.array = cuda, owner, array
        self.gpu = owner.allocation.gpu

    @property
    def addr(self):
        found = self.owner.allocation
        return found.addr + self.array.ctypes.data - np.frombuffer(found.seen, "u1").ctypes.data

    def view(self, function):
        return type(self)(self.cuda, self.owner, function(self.array))

    def __getitem__(self, index):
        return self.view(lambda array: array[index])

    def fill(self, values):
        """Queue a kernel that stores `values`, which may be a function that gives them."""
        found, array = self.owner.allocation, self.array
        offset = self.addr - found.addr

        def run():
            array[...] = values() if callable(values) else values
            np.ndarray(array.shape, array.dtype, found.nic, offset, array.strides)[...] = array

        with self.cuda._changed:
            self.cuda.current_streams[self.gpu].add(run=run)
        return self

    def copy(self):
        result = self.cuda.tensor(
            np.zeros_like(self.array, order="C"), gpu=self.gpu, kind=type(self)
        )
        return result.fill(lambda: self.array)

    def get(self):
        """Its values, as a kernel that is launched now sees them."""
        self.cuda.synchronize(self.gpu)
        return self.array.copy()

    def __dlpack_device__(self):
        return 13 if self.owner.allocation.is_managed else 2, self.gpu

    def __dlpack__(self, *, stream, max_version):
        if stream != -1:
            with self.cuda._changed:
                assert self.cuda.streams[stream].gpu == self.gpu
                self.cuda.streams[stream].add(after=self.cuda.current_streams[self.gpu].add())
        fields = {"data": self.addr, "device_type": self.__dlpack_device__()[0]}
        return Foreign(self.array, flags=self.flags, **fields).__dlpack__(max_version=max_version)
