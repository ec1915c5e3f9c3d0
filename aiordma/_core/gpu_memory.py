"""CUDA tensors: where their memory is, and when the kernels that use it have finished."""

import array
import functools
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from .._drivers import Fence, Gpu, open_gpu
from .._engine import OnGpu, address_of, gpu_view, producer_of, view_unless_cuda
from .._errors import UnsupportedError
from .._runtime import Job, Lane, Workers

Range = tuple[int, int, Gpu]  # its start and its end

_NO_ORDERING = -1
# The current streams of the thread for which the loop is making a call.
_callers_streams: ContextVar[list[Any]] = ContextVar("aiordma caller's streams")


def _is_torch(tensor: object) -> bool:
    return isinstance(tensor, getattr(sys.modules.get("torch"), "Tensor", ()))


def _gpu_of(tensor: Any) -> Gpu:
    return open_gpu(tensor.__dlpack_device__()[1])


def current_streams() -> list[Any]:
    """For `use_streams` on another thread: what makes this thread's CUDA streams current."""
    streams = []
    if (cuda := getattr(sys.modules.get("torch"), "cuda", None)) and cuda.is_initialized():
        streams.append(functools.partial(cuda.stream, cuda.current_stream()))
    return streams


def use_streams(streams: list[Any]) -> None:
    """Order this task's transfers by those streams, until the list is cleared."""
    _callers_streams.set(streams)


@contextmanager
def _as_the_caller(tensor: Any) -> Iterator[None]:
    with ExitStack() as stack:
        if _is_torch(tensor):
            for make_current in _callers_streams.get(()):
                stack.enter_context(make_current())
            # torch exports only from its current device.
            stack.enter_context(sys.modules["torch"].cuda.device(tensor.device))
        yield


def export(tensor: Any) -> memoryview:
    """A view of a CUDA tensor, for its address, shape and strides. The CPU must never read it."""
    gpu = _gpu_of(tensor)
    with _as_the_caller(tensor):
        return gpu_view(tensor, _NO_ORDERING if _is_torch(tensor) else gpu.unwatched.stream)


def layout_view(tensor: object) -> memoryview:
    """`plain_view`, or `export` for a CUDA tensor."""
    view = view_unless_cuda(tensor)
    return export(tensor) if view is None else view


def gpu_under(view: memoryview) -> Gpu | None:
    """The GPU that has the memory of a `layout_view`."""
    tensor = producer_of(view)
    return None if tensor is None else _gpu_of(tensor)


def may_join(before: memoryview, after: memoryview) -> bool:
    """Whether two `layout_view`s whose memory touches may share a registration.

    CUDA neither exports nor copies a range that crosses from one allocation into another.
    """
    gpu = gpu_under(before)
    if gpu is not gpu_under(after):
        return False
    return gpu is None or gpu.buffer_id(address_of(before)) == gpu.buffer_id(address_of(after))


class Order:
    """The work that is queued, now, on the streams of some tensors' libraries.

    The NIC may neither read nor write before that has finished: an allocator reuses a block while
    the kernels of its last owner are still queued.
    """

    def __init__(self, tensors: Iterable[Any]) -> None:
        fences: dict[Gpu, Fence] = {}
        torch_devices = set()
        try:
            for tensor in tensors:
                if _is_torch(tensor):  # it has one current stream for each device
                    if tensor.device in torch_devices:
                        continue
                    torch_devices.add(tensor.device)
                if (gpu := _gpu_of(tensor)) not in fences:
                    fences[gpu] = Fence(gpu)
                with _as_the_caller(tensor):  # the library makes our stream wait for its own
                    gpu_view(tensor, fences[gpu].stream)
        finally:
            for fence in fences.values():
                fence.record()
        self._fences = list(fences.values())

    async def wait(self, workers: Workers) -> None:
        """Cancelling ends it at once."""
        if not all(fence.is_done() for fence in self._fences):
            job = Job(workers.reactor, self.block)
            job.start(Lane.WAITING)
            await job.wait()
            job.result()

    def block(self) -> None:
        for fence in self._fences:
            fence.wait()


class RangeTable(NamedTuple):
    """Ranges of GPU memory, in order and apart, for the engine to search."""

    starts: "array.array[int]"
    ends: "array.array[int]"
    gpus: list[Gpu]

    @classmethod
    def of(cls, ranges: Iterable[Range]) -> "RangeTable":
        table = cls(array.array("Q"), array.array("Q"), [])
        for start, end, gpu in sorted(ranges, key=lambda one: one[0]):
            if table.gpus and start < table.ends[-1]:
                table.ends[-1] = max(end, table.ends[-1])
            else:
                table.starts.append(start)
                table.ends.append(end)
                table.gpus.append(gpu)
        return table


class GpuMemory(OnGpu):
    """The CUDA tensors of a region or a set. It keeps them alive.

    Attributes:
        why_staged: Why the NIC cannot reach them; None if it can.
    """

    def __init__(
        self, views: list[memoryview], ranges: list[Range], why_staged: str | None
    ) -> None:
        self.ranges = ranges
        self.why_staged = why_staged
        self.gpus = {gpu for _, _, gpu in ranges}
        self._views = views
        # Once all have been waited for, one tensor of a library and a GPU stands for the rest.
        tensors = map(producer_of, views)
        self.tensors = list({(type(one), one.__dlpack_device__()): one for one in tensors}.values())

    @functools.cached_property
    def table(self) -> RangeTable:
        return RangeTable.of(self.ranges)

    def order(self) -> Order:
        return Order(self.tensors)

    def check_reachable(self) -> None:
        if self.why_staged is not None:
            raise UnsupportedError(
                f"a peer cannot reach this GPU memory, as {self.why_staged}. Let the peer lend its "
                "memory, and pull or push from this end; or see `aiordma doctor`."
            )

    def flush(self) -> None:
        """Make the NIC's finished writes visible to kernels."""
        if self.why_staged is None:
            for gpu in self.gpus:
                gpu.flush()


class GpuBuffer(GpuMemory):
    """The bytes of one CUDA tensor that is not registered, in C order.

    It is always staged: registering a GPU's memory takes long, and address space that is scarce.

    Attributes:
        view: The tensor's `export`.
    """

    def __init__(self, tensor: Any, *, is_filled: bool, most: int = sys.maxsize) -> None:
        """A source of over `most` bytes is not made contiguous, as the caller will refuse it."""
        view = export(tensor)
        if not (view.c_contiguous or is_filled or view.nbytes > most):
            view = _contiguous_copy(producer_of(view))
        if is_filled:
            check_in_place(view)
            if view.readonly:
                raise ValueError(
                    "the tensor is read-only, so nothing can be received or read into it"
                )
        self.view, self.addr, self.gpu = view, address_of(view), _gpu_of(tensor)
        ranges = [(self.addr, self.addr + view.nbytes, self.gpu)]
        super().__init__([view], ranges, "it is not registered")

    def __len__(self) -> int:
        return self.view.nbytes


def check_in_place(view: memoryview) -> None:
    if view.nbytes and not view.c_contiguous:
        raise ValueError(
            "the tensor must be C-contiguous, and not transposed, strided or expanded; "
            "see Tensor.contiguous or cupy.ascontiguousarray"
        )


def _contiguous_copy(tensor: Any) -> memoryview:
    with _as_the_caller(tensor):
        if _is_torch(tensor):
            tensor = tensor.contiguous()
        elif hasattr(tensor, "copy"):
            tensor = tensor.copy()
    check_in_place(view := export(tensor))
    return view
